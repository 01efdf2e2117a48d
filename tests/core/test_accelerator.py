"""CUDA and NPU. Skipped without the devices: two for the native back end, one for ranks that share it."""

import os

import pytest
import torch

import gradslab
from tests.core.support import Stack, assert_same_weights, batch, loss_of, set_mean_gradients, wrap
from tests.ranks import run_ranks

DEVICES = torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def check_training(shared_device):
    if shared_device:
        os.environ["LOCAL_RANK"] = "0"
    world = gradslab.init(backend="gloo" if shared_device else None)
    cases = [({}, True), ({}, False), ({"use_contiguous_buffers": False}, False)]
    if not shared_device:
        cases += [({"collective": "ring"}, True), ({"compression": "fp16"}, False)]

    def backward(model, rank, step):
        x = batch(rank, step, (5, 384)).to(world.device)
        loss_of(model(x, [0, 1, 2, 3] if rank else [0, 2])).backward()

    for options, shard in cases:
        model, expected = (
            wrap(Stack(width=384).to(world.device), **options),
            Stack(width=384).to(world.device),
        )
        optimizer = gradslab.DistributedOptimizer(model, torch.optim.SGD, shard=shard, lr=0.5, momentum=0.9)
        stock = torch.optim.SGD(expected.parameters(), lr=0.5, momentum=0.9)
        for step in range(5):
            optimizer.zero_grad()
            backward(model, world.rank, step)
            optimizer.clip_grad_norm_(0.01)
            optimizer.step()
            set_mean_gradients(expected, lambda module, rank, step=step: backward(module, rank, step))
            torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.01)
            stock.step()
        assert_same_weights(model, expected)
        model.check_replicas()
    world.close()


@pytest.mark.parametrize(("size", "shared_device"), [(1, False), (2, True), (2, False), (3, False)])
def test_training_equals_one_process(size, shared_device):
    needed = 1 if shared_device else size
    if needed > DEVICES:
        pytest.skip(f"needs {needed} accelerator(s)")
    run_ranks(size, check_training, shared_device, start_group=False)
