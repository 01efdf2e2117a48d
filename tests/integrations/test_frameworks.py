"""A changed import and the hook for torch's DDP, against one plain process."""

import importlib
import sys

import pytest
import torch
from torch import nn

import gradslab
from tests.core.support import Stack, assert_same_weights, batch, loss_of, rank, set_mean_gradients
from tests.ranks import run_ranks

STEPS = 4


def train(model, steps=STEPS):
    """An ordinary script's loop, in nanoGPT's manner."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        for micro in range(2):
            model.require_backward_grad_sync = micro == 1
            loss_of(model(batch(rank(), 2 * step + micro))).backward()
        optimizer.step()
    return model


def check_torch():
    expected = Stack()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.5)
    for step in range(STEPS):
        set_mean_gradients(
            expected, lambda m, r, s=step: [loss_of(m(batch(r, 2 * s + k))).backward() for k in (0, 1)]
        )
        optimizer.step()
    keywords = {"device_ids": None, "output_device": None, "find_unused_parameters": True}
    keywords |= {"static_graph": False, "gradient_as_bucket_view": True, "broadcast_buffers": False}
    model = train(gradslab.DistributedDataParallel(Stack(), **keywords))
    assert_same_weights(model, expected)
    assert model.reducer._reducer.queue.nonfinite.reductions == STEPS
    for collective, compression, limit in (
        ("auto", None, 1e-6),
        ("ring", None, 1e-6),
        ("auto", "int8", 2e-3),
    ):
        model = nn.parallel.DistributedDataParallel(Stack(), bucket_cap_mb=3e-4)
        state = gradslab.register_collective(model, collective, compression)
        assert_same_weights(train(model), expected, rtol=0, atol=limit)
        assert state.describe() == {"auto": "ring, int8 on the wire" if compression else "shm"}.get(
            collective, "ring"
        )
        assert compression or state.collective.bytes_sent == STEPS * 4 * 72 * 4


def test_a_changed_import_and_the_hook_for_torch_ddp():
    run_ranks(2, check_torch)


def test_a_missing_framework_gets_the_install_command(monkeypatch):
    for package in ("lightning", "lightning.pytorch.strategies", "pytorch_lightning", "lightning_fabric"):
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "gradslab.integrations.lightning", raising=False)
    with pytest.raises(ImportError, match="pip install lightning"):
        importlib.import_module("gradslab.integrations.lightning")
