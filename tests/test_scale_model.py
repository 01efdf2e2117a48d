import pytest

from gradslab import UsageError, predict_step

JOB = {
    "parameters": 10**8,
    "gradient_bytes_per_parameter": 4,
    "forward_s": 0.1,
    "backward_s": 0.2,
    "optimizer_s": 0.04,
    "hosts": 2,
    "ranks_per_host": 1,
    "bandwidth_gbit": 1,
    "latency_ms": 0,
    "sharded": False,
}


def test_a_slow_link_takes_the_time_of_its_bytes_and_a_fast_one_hides():
    slow, fast = predict_step(**JOB), predict_step(**JOB | {"bandwidth_gbit": 1e4})
    assert slow.bytes_per_host == 4 * 10**8
    assert slow.step_s == pytest.approx(0.14 + 3.2 * 1514 / 1448, rel=0.01)
    assert fast.step_s == pytest.approx(0.34, rel=0.01)


@pytest.mark.parametrize(("sharded", "saved"), [(False, 10**8), (True, 5 * 10**7)])
def test_unused_rows_save_bytes_of_gradients_and_not_of_weights(sharded, saved):
    job = JOB | {"sharded": sharded, "edge_share": 0.25}
    assert predict_step(**job, edge_density=0).bytes_per_host == 4 * 10**8 - saved


def test_a_link_of_no_speed_is_refused():
    with pytest.raises(UsageError, match="positive bandwidth"):
        predict_step(**JOB | {"bandwidth_gbit": 0})
