"""The trainer on the simulated accelerator, whose host runs ahead of the device."""

import re
import signal
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradslab import DistributedOptimizer
from gradslab.data import build_tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.loop import feed
from gradslab.trainer.loop.trainer import Trainer
from gradslab.trainer.model.loss import OutputLoss
from gradslab.trainer.record import Progress
from tests import simdev
from tests.ranks import Job, run_ranks
from tests.trainer.harness import (
    CPU,
    NO_DROPOUT,
    TINY,
    column,
    command,
    metrics,
    resolved,
    saved_model,
    train,
)

SIM = "--device sim"
QUIET = "--num-layers 1 --micro-batch-size 3 --log-interval 100 --eval-interval 100"


def run_ahead(line, around=None, catches_up=()):
    """The exit status of a run whose device does nothing until it is waited for, or `catches_up`."""
    iterate = Trainer._iterate

    def watched(trainer, *arguments):
        iteration = trainer.progress.iteration + 1
        if iteration in catches_up:
            simdev.catch_up()
        return (contextmanager(around)(iteration)(iterate) if around else iterate)(trainer, *arguments)

    with mock.patch.object(Trainer, "_iterate", watched), simdev.lagging():
        return command("pretrain", line, SIM)


def count_iterations(line):
    counted = {}

    def count(iteration):
        with simdev.count() as counted[iteration]:
            yield

    assert run_ahead(line, count) == 0
    return counted


def count_each(lines):
    return [count_iterations(line) for line in lines]


def test_nothing_waits_between_log_lines(tmp_path, documents):
    masks = f"{documents} --eod-mask-loss --reset-attention-mask"
    ways = [
        "--micro-batch-size 6 --log-params-norm --log-num-zeros-in-grad",
        f"--bf16 --family llama {masks} --reset-position-ids --calculate-per-token-loss",
        "--bf16 --reuse-fp32-param --no-check-for-nan-in-loss-and-grad",
        "--fp16 --initial-loss-scale 1024 --no-use-distributed-optimizer --optimizer sgd",
        f"--DDP-impl torch {masks} --calculate-per-token-loss",
        "--DDP-impl torch --fp16 --initial-loss-scale 1024",
    ]
    lines = [f"{QUIET} --train-iters 7 --log-interval 3 --lr-warmup-iters 6 {way}" for way in ways]
    on_device = [f"{TINY} {line} --run-dir {tmp_path}/sim{n}" for n, line in enumerate(lines)]
    for runs in run_ranks(2, count_each, on_device, device="sim"):
        for way, counted in zip(ways, runs, strict=True):
            for between in (counted[4], counted[5]):
                assert between.operations and not between.waits, way
            assert counted[5].exchanges.total() <= ("torch" not in way), way  # LocalDDP's own
            assert counted[6].waits, way
    train(*(f"{line} --run-dir {tmp_path}/cpu{n}" for n, line in enumerate(lines)), ranks=2)
    for n, way in enumerate(ways):
        error = 0.02 if "16" in way else 1e-4
        for name, kind in (("loss", "train"), ("loss", "valid"), ("grad_norm", "train")):
            expected = pytest.approx(column(tmp_path / f"cpu{n}", name, kind), abs=error, rel=error)
            assert column(tmp_path / f"sim{n}", name, kind) == expected, way
        assert column(tmp_path / f"sim{n}", "clock", "run") == ["device"]
        for step in metrics(tmp_path / f"sim{n}"):
            assert 0 < step["data_ms"] + step["optimizer_ms"] < step["step_ms"]


@pytest.mark.parametrize("impl", ["local", "torch"])
def test_bf16_trains_saves_resumes_and_follows_the_cpu(impl, tmp_path):
    cpu, whole, broken = (tmp_path / name for name in ("cpu", "whole", "broken"))
    line = f"--DDP-impl {impl} --bf16 {NO_DROPOUT} --micro-batch-size 6 --train-iters 10 --lr 5e-3"
    stopping = f"{line} {SIM} --save {broken} --load {broken} --exit-interval 7"
    train(f"{line} --run-dir {cpu}", ranks=2)
    lines = [f"{line} {SIM} --save {whole}", stopping, stopping]
    assert run_ranks(2, run_each_ahead, lines, device="sim") == [[0, 0, 0]] * 2
    assert column(broken, "start_iteration", "run") == [0, 7]
    assert column(cpu)[-1] < column(cpu)[0] - 1
    for kind in ("train", "valid", "test"):
        assert column(broken, kind=kind) == column(whole, kind=kind)
        assert column(whole, kind=kind) == pytest.approx(column(cpu, kind=kind), abs=0.02)
    assert column(whole, "lr") == column(cpu, "lr")


def run_each_ahead(lines):
    return [run_ahead(f"{TINY} {line}") for line in lines]


def settings_used(lines, folder):
    """For each line, each update's rates and decays: with late reads, and with immediate ones."""
    step, used, picked = DistributedOptimizer.step, [], []

    def spy(optimizer):
        rates = [group["lr"] for group in optimizer.param_groups]
        picked[-1] += torch.is_tensor(rates[0])
        values = [simdev.host(rate).item() if torch.is_tensor(rate) else rate for rate in rates]
        used[-1].append((values, [group["weight_decay"] for group in optimizer.param_groups]))
        step(optimizer)

    with mock.patch.object(DistributedOptimizer, "step", spy):
        for n, line in enumerate(lines):
            # The ranks hear of skips at different moments.
            for name, catches_up in (("late", [5] * dist.get_rank()), ("now", range(100))):
                used.append([])
                picked.append(0)
                assert run_ahead(f"{line} --save {folder}/{name}{n}", catches_up=catches_up) == 0
    return used[::2], used[1::2], picked[::2]


@pytest.mark.parametrize("rules", simdev.RULES)
def test_the_schedule_is_exact_though_skips_are_heard_of_late(rules, tmp_path):
    base = TINY.replace("--train-iters 6", "") + f" {QUIET} --micro-batch-size 6 --eval-iters 0"
    base += " --fp16 --initial-loss-scale 262144 --loss-scale-window 2 --hysteresis 1"
    ways = [
        "--train-samples 156 --micro-batch-size 2 --rampup-batch-size 4 4 40 --decoupled-lr 0.02",
        "--train-iters 12 --dialect ascendspeed-2023-08 --lr-warmup-tokens 900 --lr-decay-tokens 3000",
        "--train-iters 12 --start-weight-decay 0 --end-weight-decay 1 --weight-decay-incr-style linear",
    ]
    lines = [f"{base} {way}" for way in (ways if rules == "nccl" else ways[:1])]
    for late, now, picked in run_ranks(2, settings_used, lines, tmp_path, device="sim", rules=rules):
        assert late == now
        assert [count > 5 for count in picked] == ([True, True, False] if rules == "nccl" else [False])
    for n in range(len(lines)):
        folder, other = tmp_path / f"late{n}", tmp_path / f"now{n}"
        assert re.search("01+0+1", "".join(str(int(skipped)) for skipped in column(folder, "skipped")))
        assert [rates[0] for rates, _ in late[n][1:]] == pytest.approx(column(folder, "lr")[:-1], rel=1e-6)
        for name in ("loss", "lr", "loss_scale", "skipped"):
            assert column(folder, name) == column(other, name)
        one, two = (saved_model(each).state_dict() for each in (folder, other))
        torch.testing.assert_close(one, two, rtol=0, atol=0)
        (record,), (other_record,) = (each.glob("iter_*/gradslab.json") for each in (folder, other))
        rates = [re.findall(r'"lr": ?([^,]+)', each.read_text()) for each in (record, other_record)]
        assert rates[0] == rates[1] and all(float(rate) > 0 for rate in rates[0])


def run_with_a_nan(line, catches_up):
    """Rank 1's loss is NaN in iteration 3."""
    factors, real, ran = iter([1, 1, float("nan")] * dist.get_rank()), OutputLoss.__call__, []

    def note(iteration):
        ran.append(iteration)
        yield

    with mock.patch.object(OutputLoss, "__call__", lambda *arguments: real(*arguments) * next(factors, 1)):
        return run_ahead(line, note, catches_up[dist.get_rank()]), ran[-1]


@pytest.mark.parametrize(("catches_up", "last"), [([[], []], 9), ([[4], [6]], 7)])
def test_a_nan_that_is_heard_of_late_stops_the_run_under_its_own_iteration(catches_up, last, tmp_path):
    line = f"{TINY} {QUIET} --micro-batch-size 6 --train-iters 20 --eval-interval 9"
    with Job(
        2, run_with_a_nan, f"{line} --save {tmp_path} --save-interval 9", catches_up, device="sim"
    ) as job:
        assert job.wait(60) == [0, 0], job.output()
        assert [job.result(0), job.result(1)] == [(1, last)] * 2
        output = job.output()
    assert output.count("Iteration 3 is skipped on all ranks: the gradients are not finite on rank 1.") == 1
    assert [loss is None for loss in column(tmp_path)] == [False, False, True]
    assert not metrics(tmp_path, "valid") and not list(tmp_path.glob("iter_*"))


def run_until_interrupted(folder):
    """Rank 0 gets Ctrl-C in iteration 4. The others' devices finish that only by iterations 6 and 8."""
    rank, written, waited = dist.get_rank(), {}, []

    def interrupt(iteration):
        if (rank, iteration) == (0, 4):
            signal.raise_signal(signal.SIGINT)
        with simdev.count() as counts:
            yield
        waited.extend([iteration] * bool(counts.waits and iteration > 2))
        written[iteration] = len(metrics(folder)) if rank == 2 else None

    line = f"{TINY} {QUIET} --micro-batch-size 4 --train-iters 50 --save {folder}"
    return run_ahead(line, interrupt, [[], [6], [4, 8]][rank]), waited, written


def test_ranks_that_hear_of_a_stop_at_different_times_stop_together(tmp_path):
    statuses, waited, written = zip(*run_ranks(3, run_until_interrupted, tmp_path, device="sim"), strict=True)
    assert statuses == (0, 0, 0)
    assert waited == ([4, 5, 6, 7, 8, 9], [7, 8, 9], [9])
    assert written[2] == {1: 1, 2: 1, 3: 1, 4: 3, 5: 3, 6: 3, 7: 3, 8: 7, 9: 9}
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text().strip() == "9"


def compare_feeds(line):
    config, device, readers = resolved(TINY, line, ranks=2), torch.device("sim", dist.get_rank()), set()
    make = feed.make_batch

    def spy(*arguments):
        readers.add(threading.current_thread())
        return make(*arguments)

    def every_batch(device):
        source = feed.Feed(config, build_tokenizer(config.tokenizer), Progress(), dist.get_rank(), device, id)
        training, taken = source.micro_batches("train", 8), []
        with pytest.raises(UsageError, match="The data ran out"):
            while True:
                taken.append(next(training))
                if len(taken) == 3:
                    taken += [*source.micro_batches("valid", 4, 40), *source.whole_set("test")]
        return taken

    expected = every_batch(CPU)
    with mock.patch.object(feed, "make_batch", spy), simdev.lagging(), simdev.count() as counts:
        batches = every_batch(device)
    assert not counts.waits and readers and threading.current_thread() not in readers
    assert simdev.used_devices() == [device.index] and batches[0].tensors.tokens.device == device
    found = [batch.moved(lambda part: part.to(CPU)) for batch in batches]
    found, expected = (
        [(vars(tensors), vars(documents)) for tensors, documents in each] for each in (found, expected)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_prefetching_gives_the_cpus_batches_up_to_the_last(documents):
    run_ranks(2, compare_feeds, f"{documents} --eod-mask-loss --reset-attention-mask", device="sim")
