"""Between hosts, the rows of an embedding that no rank has used stay off the wire."""

import itertools
import math

import pytest
import torch
from torch import nn

from gradslab import DistributedOptimizer
from gradslab.comm import algorithms
from gradslab.ddp import structure
from tests.core.support import assert_same_gradients, loss_of, rank, ranks, set_mean_gradients, wrap
from tests.core.test_collectives import assert_identical_everywhere, build, pretend_hosts, values
from tests.ranks import run_ranks

HOSTS = [[0], [0, 1], [0, 1, 2], [0, 1, 1]]


def scattered(length, share, dtype=torch.float32):
    """Runs of values that differ between the ranks, and zeros between them."""
    keep = torch.rand(length // 100 + 1, generator=torch.Generator().manual_seed(rank())) < share
    return values(rank(), length).where(keep.repeat_interleave(100)[:length], 0).to(dtype)


def check_same_bits_as_dense(hosts):
    pretend_hosts(hosts)
    algorithms.CHUNK_ELEMENTS = 1024
    for name in (None, "bf16", "fp16"):
        collective = build("auto", name)
        shapes = itertools.product((1, 255, 20011), (0, 0.02, 1), (torch.float32, torch.float16))
        for (length, share, dtype), gather in itertools.product(shapes, (True, False)):
            dense, sparse = scattered(length, share, dtype), scattered(length, share, dtype)
            if rank() == 1 and share == 0:
                dense[length // 2] = sparse[length // 2] = math.nan
                dense[length // 9] = sparse[length // 9] = -0.0
            (collective.all_reduce if gather else collective.reduce_scatter)(dense, 1 / ranks()).wait()
            collective.reduce_sparse(sparse, 1 / ranks(), None, gather).wait()
            defined = [t if gather else t.tensor_split(ranks())[rank()] for t in (sparse, dense)]
            torch.testing.assert_close(*defined, rtol=0, atol=0, equal_nan=True)
            assert torch.equal(*(t.nan_to_num().signbit() for t in defined))


@pytest.mark.parametrize("hosts", HOSTS[1:])
def test_leaving_out_zeros_changes_no_bit(hosts):
    run_ranks(len(hosts), check_same_bits_as_dense, hosts)


def check_error_feedback(hosts):
    pretend_hosts(hosts)
    collective, residual, total = build("auto", "int8"), torch.zeros(20011), 0
    mean = scattered(20011, 0.02) / ranks()
    torch.distributed.all_reduce(mean)
    for _ in range(20):
        tensor = scattered(20011, 0.02)
        collective.reduce_sparse(tensor, 1 / ranks(), residual, True).wait()
        total = total + tensor
    assert_identical_everywhere(tensor)
    assert (total / 20 - mean).abs().max() < (tensor - mean).abs().max() / 5
    assert collective.bytes_sent < 20 * 20011 / 2


@pytest.mark.parametrize("hosts", HOSTS[2:])
def test_error_feedback_covers_the_blocks_that_travel(hosts):
    run_ranks(len(hosts), check_error_feedback, hosts)


class Lookup(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(997, 60), nn.Linear(60, 997 if tied else 3)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, rank):
        return loss_of(self.head(self.table(torch.tensor([0, 996, 300 * rank + 7]))))


def check_a_model(hosts):
    pretend_hosts(hosts)
    structure.SMALLEST_TABLE = 1000
    for tied, (buffers, shard) in itertools.product(
        (False, True), ((True, True), (True, False), (False, False))
    ):
        expected = set_mean_gradients(Lookup(tied), lambda m, r: (m(r) + m(r + 1)).backward())
        model = wrap(Lookup(tied), use_contiguous_buffers=buffers)
        optimizer = DistributedOptimizer(model, torch.optim.SGD, shard=shard)
        for offset in range(2):
            model(rank() + offset).backward()
        if rank() == 0 and ranks() > 1:
            assert (model.stats().bytes_sent < model.module.table.weight.nbytes / 10) == (not tied)
        optimizer.gather_gradients()
        assert_same_gradients(model, expected)


@pytest.mark.parametrize("hosts", HOSTS)
def test_an_embedding_sends_few_bytes_and_has_the_gradients_of_one_process(hosts):
    run_ranks(len(hosts), check_a_model, hosts)
