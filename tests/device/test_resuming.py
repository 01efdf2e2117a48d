"""Checkpoints and the trainer on a device: exact resumption, other rank counts, and the CPU's losses."""

import os

import pytest
import torch
from torch import nn

from gradslab import DistributedOptimizer, LossScale, load_checkpoint, save_checkpoint
from tests.core.support import Stack, available, batch, device, loss_of, rank, ranks, wrap
from tests.ranks import run_ranks
from tests.trainer.harness import NO_DROPOUT, column, pretrain_each

SETUPS = {
    "fp32": (torch.float32, {}, {}),
    "unsharded": (torch.bfloat16, {}, {"shard": False}),
    "bf16": (torch.bfloat16, {}, {}),
    "reuse": (torch.bfloat16, {}, {"reuse_fp32_param": True}),
    "fp16": (torch.float16, {}, {"loss_scale": LossScale(2**22, window=2, hysteresis=1)}),
    "int8": (torch.float32, {"collective": "ring", "compression": "int8"}, {}),
}


def build(name, seed=0, dropout=0.0):
    dtype, wrapping, options = SETUPS[name]
    module = nn.Sequential(Stack(width=13, seed=seed), nn.Dropout(dropout)).to(dtype)
    torch.manual_seed(seed + rank())
    model = wrap(module, accumulate_allreduce_grads_in_fp32=True, **wrapping)
    return model, DistributedOptimizer(model, torch.optim.AdamW, lr=0.01, **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.scale_loss(loss_of(model(batch(0, step, (6, 13))[rank() :: ranks()]))).backward()
        optimizer.clip_grad_norm_(0.05)
        optimizer.step()


def state_of(model, optimizer):
    tensors = dict(model.state_dict())
    for index, state in optimizer.full_state_dict()["state"].items():
        tensors |= {f"{index}:{key}": torch.as_tensor(value) for key, value in state.items()}
    return {name: tensor.cpu().clone() for name, tensor in tensors.items()}


def resume_each(folder):
    for number, name in enumerate(name for name in SETUPS if available([SETUPS[name][1]])):
        unbroken = build(name, dropout=0.3)
        train(*unbroken, range(4))
        save_checkpoint(folder / name, *unbroken, iteration=4, asynchronous=number % 2 == 0)
        train(*unbroken, range(4, 8))
        resumed = build(name, seed=5, dropout=0.3)
        load_checkpoint(folder / name, *resumed)
        train(*resumed, range(4, 8))
        torch.testing.assert_close(state_of(*resumed), state_of(*unbroken), rtol=0, atol=0)
        assert resumed[1].loss_scale == unbroken[1].loss_scale


def test_resuming_is_bit_exact_with_dropout(on_device, tmp_path):
    on_device(2, resume_each, tmp_path)


def save_or_load(folder, saves):
    states = []
    for name in ("fp32", "bf16", "reuse"):
        pair = build(name, seed=saves)
        if saves:
            train(*pair, range(3))
            save_checkpoint(folder / name, *pair, iteration=3)
        else:
            load_checkpoint(folder / name, *pair)
        states.append(state_of(*pair))
    return states


def test_a_checkpoint_loads_on_another_rank_count_and_on_the_cpu(on_device, tmp_path):
    saved, _ = on_device(2, save_or_load, tmp_path, True)
    for loaded in (
        *on_device(3, save_or_load, tmp_path, False),
        *run_ranks(1, save_or_load, tmp_path, False),
    ):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def pretrain_here(*lines):
    assert pretrain_each(*(f"--device {device()} {line}" for line in lines)) == [0] * len(lines)


RUNS = {
    "": 1e-4,
    "--bf16 --DDP-impl local --use-distributed-optimizer": 2e-2,
    "--bf16 --DDP-impl torch": 2e-2,
    "--fp16 --initial-loss-scale 1024": 2e-2,
    **({} if os.environ.get("TEST_BACKEND") == "gloo" else {"--grad-compression int8": 2e-2}),
}
"""Flags, and how far their losses may be from those of fp32 on the CPU."""


def test_the_trainer_follows_the_cpu(on_device, tmp_path):
    common = f"{NO_DROPOUT} --log-interval 1 --save {tmp_path}"
    run_ranks(2, pretrain_here, f"{common}/cpu")
    on_device(2, pretrain_here, *(f"{common}/{number} {flags}" for number, flags in enumerate(RUNS)))
    expected = column(tmp_path / "cpu")
    assert len(expected) == 6
    for number, (flags, limit) in enumerate(RUNS.items()):
        assert column(tmp_path / str(number)) == pytest.approx(expected, abs=limit), flags


def test_the_trainer_resumes_with_dropout(on_device, tmp_path):
    common = "--bf16 --log-interval 1 --save-interval 3"
    broken = f"{common} --save {tmp_path}/broken --load {tmp_path}/broken"
    on_device(2, pretrain_here, f"{common} --save {tmp_path}/whole", f"{broken} --exit-interval 3", broken)
    # Attention's backward on a GPU adds in no fixed order. Other dropout masks would differ by 1e-2.
    assert column(tmp_path / "broken") == pytest.approx(column(tmp_path / "whole"), abs=1e-3)
