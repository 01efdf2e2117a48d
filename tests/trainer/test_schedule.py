import json
import random

import pytest

from gradslab.trainer.config.schedule import BatchSizes
from gradslab.trainer.loop.feed import requested_samples
from tests.trainer.harness import FIXTURES, column, command, resolved

GOLDEN = json.loads((FIXTURES / "lr.json").read_text())


def flags_of(case):
    size, warmup = GOLDEN["global_batch_size"], case["lr_warmup_steps"]
    yield f"--global-batch-size {size} --train-iters {GOLDEN['train_iters']}"
    yield f"--lr {case['max_lr']} --min-lr {case['min_lr']} --lr-warmup-init {case['init_lr']}"
    yield f"--lr-decay-style {case['lr_decay_style']} --lr-decay-iters {case['lr_decay_steps'] // size}"
    if warmup % size:
        yield f"--lr-warmup-fraction {GOLDEN['lr_warmup_fraction_case']}"
    else:
        yield f"--lr-warmup-iters {warmup // size}"
    if case["wsd_decay_steps"]:
        yield f"--lr-wsd-decay-iters {case['wsd_decay_steps'] // size}"
        yield f"--lr-wsd-decay-style {case['lr_wsd_decay_style']}"
    if case["wd_incr_style"] == "constant":
        yield f"--weight-decay {case['end_wd']}"
    else:
        yield f"--weight-decay-incr-style {case['wd_incr_style']}"
        yield f"--start-weight-decay {case['start_wd']} --end-weight-decay {case['end_wd']}"


@pytest.mark.parametrize("case", GOLDEN["cases"])
def test_megatrons_rates_from_the_command_line(case):
    schedule = resolved(*flags_of(case["params"])).schedule
    samples = [update * GOLDEN["global_batch_size"] for update in range(GOLDEN["train_iters"] + 1)]
    assert [schedule.rate(t) for t in samples] == pytest.approx(case["lr"], rel=1e-12, abs=0)
    assert [schedule.weight_decay(t) for t in samples] == pytest.approx(
        case["weight_decay"], rel=1e-12, abs=0
    )


def test_token_flags_read_the_lagging_clock():
    schedule = resolved("--lr 1 --seq-length 10 --lr-warmup-tokens 400 --lr-decay-tokens 1400").schedule
    assert [schedule.rate(999, lagged) for lagged in (0, 10, 40, 90, 141)] == [0, 0.25, 1, 0.5, 0]


def sizes_of_run(line):
    batch, consumed, sizes = resolved("--micro-batch-size 1", line).batch, 0, []
    for _ in range(batch.train_iters):
        sizes.append(batch.sizes.at(consumed))
        consumed += sizes[-1]
    return sizes


def test_ramp_up():
    line = "--rampup-batch-size 2 2 12 --global-batch-size 6 --train-samples 31"
    assert sizes_of_run(line) == [2, 2, 2, 4, 4, 6, 6]
    assert sizes_of_run(f"{line} --train-samples 7") == [2, 2, 2]


def test_sizes_by_token_thresholds():
    line = "--step-batch-size-schedule '0:2 0.5K:3 1K:8' --seq-length 100 --train-samples 21"
    assert sizes_of_run(line) == [2, 2, 2, 3, 3, 8, 8]


def test_sizes_by_token_thresholds_in_a_run_of_iterations():
    line = "--step-batch-size-schedule '0:2, 5e2:3, 1k:0.008K' --seq-length 100 --train-iters 6"
    assert sizes_of_run(line) == [2, 2, 2, 3, 3, 8]
    sizes = resolved(line).batch.sizes
    assert [sizes.samples(count) for count in range(8)] == [0, 2, 4, 6, 9, 12, 20, 28]
    assert sizes.samples(2, consumed=9) == 20


def test_under_a_step_schedule_lengths_and_evaluations_count_one_micro_batch_a_replica():
    line = "--step-batch-size-schedule '0:8 1K:16' --micro-batch-size 2 --train-iters 6 --eval-iters 5"
    notices = []
    config = resolved(line, "--lr-warmup-iters 1", ranks=2, notices=notices)
    assert (config.schedule.warmup_samples, config.schedule.decay_samples) == (4, 24)
    assert requested_samples(config.batch, head=True) == (24, 20, 20)
    assert "count 4 samples each" in notices[0]
    parallel = "--tensor-model-parallel-size 4 --data-parallel-only"
    config = resolved(line, parallel, ranks=4, notices=notices)
    assert (config.schedule.decay_samples, config.batch.eval_samples) == (12, 20)
    assert any("have 4 samples, not 2" in notice for notice in notices)


@pytest.mark.parametrize(("length", "reordered"), [(2000, False), (40, True)])
def test_a_step_schedule_keeps_megatrons_order_unless_that_runs_out(length, reordered, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("x" * length)
    line = f"--data-path {tmp_path}/a.txt --seq-length 4 --split 1 --micro-batch-size 1 --train-iters 3"
    line += f" --device cpu --num-layers 1 --step-batch-size-schedule '0:2 8:8' --run-dir {tmp_path}"
    assert command("pretrain", line) == 0
    assert column(tmp_path, "consumed_samples") == [2, 10, 18]
    assert ("their order differs" in "".join(capsys.readouterr())) == reordered


def test_a_ramp_has_the_iterations_that_stepping_through_it_counts():
    draw = random.Random(0).randint
    for _ in range(300):
        first, increment, length, samples = draw(1, 9), draw(1, 9), draw(1, 3000), draw(1, 5000)
        sizes = BatchSizes(first + increment * draw(0, 7), ramp=(first, increment, length))
        iterations = consumed = 0
        while consumed + sizes.at(consumed) <= samples:
            iterations, consumed = iterations + 1, consumed + sizes.at(consumed)
        assert sizes.iterations(samples) == iterations
    assert BatchSizes(2, ramp=(1, 1, 10**15)).iterations(10**15) == 10**15
