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


@pytest.mark.parametrize(
    ("compression", "accelerator", "bytes_a_parameter"),
    [(None, False, 7), (None, True, 7.875), ("int8", False, 1.777), ("int8", True, 1.777)],
)
def test_only_the_back_ends_ring_sends_more_for_more_ranks_a_host(
    compression, accelerator, bytes_a_parameter
):
    job = JOB | {"hosts": 8, "ranks_per_host": 8, "compression": compression, "accelerator": accelerator}
    assert predict_step(**job).bytes_per_host / 10**8 == pytest.approx(bytes_a_parameter, abs=1e-3)


@pytest.mark.parametrize(("accelerator", "hops"), [(False, 4 * 7), (True, 7 + 2 * 127)])
def test_control_messages_cost_their_hops_between_hosts(accelerator, hops):
    job = JOB | {"parameters": 1, "hosts": 128, "ranks_per_host": 8, "latency_ms": 1}
    ring = 2 * 127
    assert predict_step(**job, accelerator=accelerator).exposed_s == pytest.approx((ring + hops) / 1e3)
