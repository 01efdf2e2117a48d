"""Each collective and codec on its own, and the fallback from shared memory."""

import math
import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from gradslab import DistributedOptimizer
from gradslab.comm import algorithms
from gradslab.comm import control as control_module
from gradslab.comm.channel import Channel
from gradslab.comm.choose import bucket_mb_for_link, choose_collective
from gradslab.comm.codecs import CODECS
from gradslab.comm.control import control_for
from gradslab.comm.shm import collective as shm
from gradslab.comm.shm import sockets
from tests.core.support import (
    Stack,
    assert_same_gradients,
    batch,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks

CPU, TIMEOUT = torch.device("cpu"), timedelta(seconds=30)


def pretend_hosts(hosts):
    control_module.host_key = lambda: str(hosts[rank()])


def build(name, compression=None):
    control = control_for(dist.group.WORLD)
    collective, _ = choose_collective(name, compression, control, Channel(control, CPU, TIMEOUT), TIMEOUT)
    return collective


def values(rank, length, dtype=torch.float32):
    return batch(rank, shape=(length,)).to(dtype)


def assert_identical_everywhere(tensor):
    copies = [torch.empty_like(tensor) for _ in range(ranks())]
    dist.all_gather(copies, tensor)
    torch.testing.assert_close(copies, [tensor] * ranks(), rtol=0, atol=0, equal_nan=True)


def check_operations(names, hosts=None):
    if hosts:
        pretend_hosts(hosts)
    algorithms.CHUNK_ELEMENTS, shm._CHUNK_BYTES, shm._STAGING_BYTES = 100, 400, 1024
    for name in names:
        collective = build(name)
        assert collective.name == (name if name != "auto" else "hierarchical")
        for length, dtype in [(n, torch.float32) for n in (1, 2, 96, 1009)] + [
            (77, torch.float64),
            (77, torch.float16),
        ]:
            mean = (sum(values(r, length, dtype).double() for r in range(ranks())) / ranks()).to(dtype)
            limits = {"rtol": 2e-3, "atol": 2e-3} if dtype == torch.float16 else {}
            for tensor in (torch.empty(length, dtype=dtype), collective.allocate(length + 3, dtype, CPU)[3:]):
                collective.all_reduce(tensor.copy_(values(rank(), length, dtype)), 1 / ranks()).wait()
                torch.testing.assert_close(tensor, mean, **limits)
                assert_identical_everywhere(tensor)
                collective.reduce_scatter(tensor.copy_(values(rank(), length, dtype)), 1 / ranks()).wait()
                collective.all_gather(tensor).wait()
                torch.testing.assert_close(tensor, mean, **limits)
        large = torch.full((32,), 60000, dtype=torch.float16)
        collective.all_reduce(large, 1 / ranks()).wait()
        torch.testing.assert_close(large, torch.full_like(large, 60000), rtol=2e-3, atol=0)


@pytest.mark.parametrize("size", [2, 3])
def test_any_length_and_type(size):
    run_ranks(size, check_operations, ["backend", "ring", "shm", "hierarchical"])


def wait_for_different_collectives():
    """Each rank starts one before its peer has, and so still owes its share of that when it waits."""
    collectives = [build("shm"), build("shm")]
    tensors, works = [each.allocate(8, torch.float32, CPU).fill_(1) for each in collectives], {}
    for index in (rank(), 1 - rank()):
        works[index] = collectives[index].all_reduce(tensors[index])
        dist.barrier()
    for index in (1 - rank(), rank()):
        works[index].wait()
    assert torch.cat(tensors).eq(2).all()


def test_ranks_may_wait_for_two_collectives_in_either_order():
    run_ranks(2, wait_for_different_collectives, deadline=30)


@pytest.mark.parametrize("hosts", [[0, 0, 1], [0, 1, 2, 1]])
def test_hosts_with_unequal_and_interleaved_ranks(hosts):
    run_ranks(len(hosts), check_operations, ["auto"], hosts)


def check_ring_bytes():
    ring, tensor = build("ring"), torch.ones(3000)
    ring.reduce_scatter(tensor).wait()
    assert ring.bytes_sent == 8000
    ring.all_reduce(tensor).wait()
    assert ring.bytes_sent == 8000 + 16000


def test_the_rings_reduce_scatter_sends_half_an_all_reduce():
    run_ranks(3, check_ring_bytes)


@pytest.mark.parametrize(("name", "error"), [("bf16", 2**-8), ("fp16", 2**-11), ("int8", 1 / 254)])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_codecs_at_any_magnitude(name, error, size):
    codec, exact = CODECS[name], values(0, 1001) * size
    exact[256:512] = 0
    message = codec.encode(exact, None)
    assert message.numel() == codec.size(1001)
    assert (codec.decode(message, 1001) - exact).abs().max() <= 1.001 * error * exact.abs().max()
    assert not codec.decode(message, 1001)[256:512].any()


def check_compression(hosts):
    pretend_hosts(hosts)
    algorithms.CHUNK_ELEMENTS = 256
    mean = sum(values(r, 3001) for r in range(ranks())) / ranks()
    for name in CODECS:
        collective, total = build("auto", name), 0
        residual = torch.zeros(3001) if collective.wants_residual else None
        for bad in (math.nan, math.inf):
            tensor = values(rank(), 3001)
            tensor[5 + 1400 * rank()] = bad
            collective.all_reduce(tensor, 1, residual).wait()
            assert not tensor[5::1400][: ranks()].isfinite().any()
        for _ in range(20):
            tensor = values(rank(), 3001)
            collective.all_reduce(tensor, 1 / ranks(), residual).wait()
            assert 0 < (tensor - mean).abs().max() < 0.05
            total = total + tensor
        assert_identical_everywhere(tensor)
        assert collective.bytes_sent < 22 * 3001 * 4 * (4 / 3) * (0.3 if name == "int8" else 0.6)
        if name == "int8":  # what one step drops, the next one sends
            assert (total / 20 - mean).abs().max() < 0.003


@pytest.mark.parametrize("hosts", [[0, 1, 2], [0, 1, 1], [0, 1]])
def test_compression_is_identical_on_all_ranks_and_passes_nan_on(hosts):
    run_ranks(len(hosts), check_compression, hosts)


def check_compressed_resume():
    def start(shard):
        model = wrap(Stack(), compression="int8")
        return model, DistributedOptimizer(model, torch.optim.AdamW, shard=shard)

    def train(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            loss_of(model(batch(rank(), step))).backward()
            optimizer.step()
        model.check_replicas()

    for shard in (True, False):
        (model, optimizer), (resumed, resumed_optimizer) = start(shard), start(shard)
        train(model, optimizer, range(3))
        resumed.load_state_dict(model.state_dict())
        resumed.load_rank_state(model.rank_state())
        resumed_optimizer.load_state_dict(optimizer.state_dict())
        assert any(residual.any() for name, residual in model.rank_state().items() if "residual" in name)
        train(model, optimizer, range(3, 6))
        train(resumed, resumed_optimizer, range(3, 6))
        torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_error_feedback_resumes_bit_for_bit():
    run_ranks(3, check_compressed_resume)


def check_fallback():
    if rank() == 1:
        del os.memfd_create
    with pytest.warns(UserWarning, match="fall back to the ring.*rank 1.*memfd_create"):
        model = wrap(Stack())
    assert model.describe().startswith("ring (no shared memory: On rank 1")
    loss_of(model(batch(rank()))).backward()
    assert_same_gradients(model, set_mean_gradients(Stack(), lambda m, r: loss_of(m(batch(r))).backward()))


def test_all_ranks_fall_back_when_one_has_no_shared_memory():
    run_ranks(3, check_fallback)


def check_stranger():
    control, strangers = control_for(dist.group.WORLD), []
    connect = sockets.LocalSockets._connect

    def connect_after_a_stranger(self, cards):
        if rank() == 1:
            strangers.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            strangers[0].connect(cards[0]["name"])
            strangers[0].send(sockets._GREETING.pack(b"a wrong secret..", 1))
        connect(self, cards)

    sockets.LocalSockets._connect = connect_after_a_stranger
    assert control.new_sockets(TIMEOUT).all_gather(bytes([rank()])) == [b"\0", b"\1"]
    assert [stranger.recv(10) for stranger in strangers] == [b""] * rank()


def test_a_process_without_the_secret_is_turned_away():
    run_ranks(2, check_stranger)


def check_measured_bucket_size():
    pretend_hosts([0, 1])
    return wrap(torch.nn.Linear(1500, 1000), bucket_cap_mb=None).bucket_cap_mb


def test_the_ranks_agree_on_a_measured_bucket_size():
    first, second = run_ranks(2, check_measured_bucket_size)
    assert first == second
    assert [bucket_mb_for_link(latency, 125e6, 110e6) for latency in (1e-5, 1e-3, 0.05)] == [1, 4, 32]
