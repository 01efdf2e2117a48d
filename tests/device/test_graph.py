"""A whole step in a CUDA graph, against plain PyTorch. The simulated device captures each step anew."""

import os

import pytest
import torch
from torch import nn

from gradslab import DistributedOptimizer
from tests import simdev
from tests.core.support import Stack, batch, device, loss_of, rank, ranks, wrap
from tests.ranks import run_ranks

WARM_UP, STEPS, CLIP = 3, 8, 0.01
ADAMW = {"lr": 0.01, "eps": 1e-3}
"""With so large an eps, a clip factor that the graph had frozen would show."""


def replayer(step, stream):
    if device() == "sim":
        return simdev.capture(stream)(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def check_replay(dtype):
    def batch_of(number, owners):
        return torch.cat([batch(each, number, (5, 384)) for each in owners]) * (
            torch.nan if number == STEPS - 2 else 1 + number
        )

    def step():
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        optimizer.clip_grad_norm_(CLIP)
        optimizer.step()

    # As for torch's DDP, the wrapper is built and warmed up on a side stream.
    stream = torch.get_device_module(device()).Stream()
    with stream:
        x, model = (
            batch_of(0, [rank()]),
            wrap(Stack(width=384).to(dtype), accumulate_allreduce_grads_in_fp32=True),
        )
        optimizer = DistributedOptimizer(
            model, torch.optim.AdamW, capturable=True, overlap_param_gather=True, **ADAMW
        )
        for number in range(WARM_UP):
            x.copy_(batch_of(number, [rank()]))
            step()
        optimizer.synchronize()
    torch.accelerator.synchronize()
    replay = replayer(step, stream)
    for number in range(WARM_UP, STEPS):
        x.copy_(batch_of(number, [rank()]))
        replay()
        assert optimizer.last_step.skipped == (number == STEPS - 2)

    expected = Stack(width=384).to(dtype).float()
    start, stock = (
        nn.utils.parameters_to_vector(expected.parameters()),
        torch.optim.AdamW(expected.parameters(), **ADAMW),
    )
    for number in (*range(STEPS - 2), STEPS - 1):
        stock.zero_grad()
        loss_of(expected(batch_of(number, range(ranks())))).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), CLIP)
        stock.step()
    states = optimizer.full_state_dict()["state"].values()
    got = torch.cat(
        [s.get("master", p).flatten().to(start) for s, p in zip(states, model.parameters(), strict=True)]
    )
    want = nn.utils.parameters_to_vector(expected.parameters())
    assert (got - want).norm() / (want - start).norm() < (1e-3 if dtype == torch.float32 else 5e-2)


def check_replays():
    for dtype in (torch.float32, torch.bfloat16):
        check_replay(dtype)


@pytest.mark.parametrize("size", [1, 2])
def test_on_the_simulated_device(size):
    run_ranks(size, check_replays, device="sim")


@pytest.mark.device
@pytest.mark.parametrize("size", [1, 2])
def test_on_a_gpu(accelerator, size):
    if accelerator not in ("cuda", "sim"):
        pytest.skip("needs CUDA")
    if size > 1 and os.environ.get("TEST_BACKEND") == "gloo":
        pytest.skip("gloo cannot be captured")
    run_ranks(size, check_replays, device=accelerator)
