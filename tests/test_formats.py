"""Files that a release stored must open in every later one. Never regenerate those under stored/."""

from pathlib import Path

import pytest
import torch

from gradslab import DistributedOptimizer, LossScale, load_checkpoint
from gradslab.cli import main
from gradslab.report.runs import read_run
from tests.core.support import Stack, assert_same_weights, batch, loss_of, rank, wrap
from tests.faults.test_checkpoint_meshes import Run
from tests.ranks import run_ranks
from tests.trainer.harness import NO_DROPOUT, column
from tests.trainer.harness import train as train_gpt

STORED = Path(__file__).parent / "stored"
TRAINER_FLAGS = (
    "--num-layers 1 --hidden-size 4 --num-attention-heads 2 --mock-data --vocab-size 16"
    f" --make-vocab-size-divisible-by 1 --train-iters 4 {NO_DROPOUT}"
)


def build():
    model = wrap(Stack(depth=2, width=7).half(), accumulate_allreduce_grads_in_fp32=True)
    return model, DistributedOptimizer(model, torch.optim.AdamW, lr=0.01, loss_scale=LossScale(16, window=2))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.scale_loss(loss_of(model(batch(rank(), step, (5, 7))))).backward()
        optimizer.step()


def check_optimizer_state(name):
    """The files hold `build()` after three steps of `train` on two ranks."""
    folder = STORED / "optimizer_1"
    unbroken, resumed = build(), build()
    train(*unbroken, range(6))
    resumed[0].load_state_dict(torch.load(folder / "weights.pt", weights_only=True))
    resumed[1].load_state_dict(torch.load(folder / name.format(rank()), weights_only=True))
    train(*resumed, range(3, 6))
    assert resumed[1].loss_scale == 128
    assert_same_weights(resumed[0], unbroken[0], rtol=0, atol=1e-3)
    states = [optimizer.full_state_dict()["state"] for _, optimizer in (resumed, unbroken)]
    torch.testing.assert_close(*states, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("name", ["rank_{}.pt", "whole.pt"])
def test_optimizer_state_version_1(name):
    run_ranks(2, check_optimizer_state, name)


def test_checkpoint_version_3():
    """The folder holds `Run` after two steps, sharded on a mesh of 2 by 2."""
    run = Run()
    assert load_checkpoint(STORED / "checkpoint_3", *run.pair).world_size == 4
    run.goes_on()


def test_a_trainers_run_version_1_resumes(tmp_path):
    """The folder holds TRAINER_FLAGS after two iterations on two ranks."""
    train_gpt(f"{TRAINER_FLAGS} --load {STORED / 'trainer_1'} --run-dir {tmp_path}")
    assert column(tmp_path) == pytest.approx([2.75111, 2.73708], abs=1e-4)


def test_metrics_version_1(tmp_path):
    run = read_run(STORED / "metrics_1")
    assert (run.name, run.unreadable_lines, run.settings["collective"]) == ("first", 0, "shm")
    assert run.series("train", "iteration")[0] == [1, 2, 3, 4]
    assert main(["report", str(run.folder), "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 5 and "4 of 4" in page and ">5.8824<" in page and ">5.9207<" in page
