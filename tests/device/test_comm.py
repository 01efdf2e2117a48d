"""The collectives on an accelerator. The simulated one also fails any job that launches from two threads."""

import math
import os
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from gradslab import DistributedOptimizer, predict_step, register_collective
from gradslab.comm import compressed
from gradslab.comm import control as control_module
from gradslab.comm.channel import Channel
from gradslab.comm.choose import choose_collective
from gradslab.comm.codecs import CODECS
from gradslab.comm.control import Control, control_for
from tests import simdev
from tests.core.support import Stack, batch, loss_of, rank, ranks, set_mean_gradients, wrap
from tests.ranks import device, run_ranks
from tests.simdev import backend

TIMEOUT = timedelta(seconds=60)


def pretend_hosts(hosts):
    control_module.host_key = lambda: str(hosts[rank()])


def open_channel(control=None):
    here = torch.device(device(), torch.accelerator.current_device_index())
    return Channel(control or control_for(dist.group.WORLD), here, TIMEOUT)


def build(name, compression=None):
    return choose_collective(name, compression, control_for(dist.group.WORLD), open_channel(), TIMEOUT)[0]


def values(r, length, dtype=torch.float32):
    return batch(r, shape=(length,)).to(dtype)


def mean_of(length, dtype=torch.float32):
    return sum(values(r, length, dtype).cpu().double() for r in range(ranks())) / ranks()


def check_compression(layouts):
    """Returns the results' bits, which must be the same on every rank."""
    compressed.CHUNK_ELEMENTS, channel, results = 512 * ranks(), open_channel(), []
    for hosts in layouts:
        pretend_hosts(hosts)
        control = Control(dist.group.WORLD)
        others = [("fp16", 0.004), ("bf16", 0.03)] if hosts is layouts[0] else []
        for name, error in [("int8", 0.03), *others]:
            collective = choose_collective("auto", name, control, channel, TIMEOUT)[0]
            cases = [(1, torch.float32), (77, torch.bfloat16), (600 * ranks(), torch.float16)]
            for length, dtype in [*cases, (3001, torch.float32)]:
                for gather in (True, False):
                    tensor = values(rank(), length, dtype)
                    residual = torch.zeros(length, device=device()) if collective.wants_residual else None
                    reduce = collective.all_reduce if gather else collective.reduce_scatter
                    reduce(tensor, 1 / ranks(), residual).wait()
                    if not gather:
                        collective.all_gather(tensor).wait()
                    assert (tensor.cpu() - mean_of(length, dtype)).abs().max() < error
                    results.append(tensor.cpu().view(torch.uint8).tolist())
            for bad in (math.nan, math.inf):
                tensor = values(rank(), 3001)
                tensor[5 + 600 * rank()] = bad
                collective.all_reduce(tensor, 1, residual).wait()
                assert not tensor[5::600][: ranks()].isfinite().any()
            if residual is not None:  # what one step drops, the next one sends, and no NaN stays behind
                tensors = [values(rank(), 3001) for _ in range(12)]
                for tensor in tensors:
                    collective.all_reduce(tensor, 1 / ranks(), residual).wait()
                errors = torch.stack(tensors).cpu() - mean_of(3001)
                assert errors.mean(0).abs().max() < errors[0].abs().max() / 4
        exact = values(rank(), 77, torch.float64)
        collective.all_reduce(exact, 1 / ranks()).wait()
        torch.testing.assert_close(exact.cpu(), mean_of(77, torch.float64), rtol=0, atol=1e-14)
    return results


def test_compression_on_any_hosts_is_close_identical_and_passes_nan_on(on_device):
    if os.environ.get("TEST_BACKEND") == "gloo":
        pytest.skip("gloo cannot compress on an accelerator")
    results = on_device(4, check_compression, [[0, 1, 2, 1], [0, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]])
    assert all(each == results[0] for each in results)


def bytes_that_leave_the_host(ranks_per_host):
    pretend_hosts([r // ranks_per_host for r in range(ranks())])
    transfer, crossed, found = backend.Group._transfer, [], {}

    def counted(group, sends, receives, **options):
        crossed.extend(t.nbytes for peer, t in sends if peer // ranks_per_host != rank() // ranks_per_host)
        return transfer(group, sends, receives, **options)

    backend.Group._transfer = counted
    for name in CODECS:
        collective = build("auto", name)
        for sharded in (False, True):
            tensor, before = torch.ones(1024 * ranks(), device=device()), collective.bytes_sent
            crossed.clear()
            with simdev.count() as counts:
                (collective.reduce_scatter if sharded else collective.all_reduce)(tensor).wait()
            assert all("all_to_all" in what for what in counts.operations if what.startswith("nccl:"))
            assert collective.bytes_sent - before == sum(crossed)
            found[name, sharded] = sum(crossed)
    return found


@pytest.mark.parametrize(("hosts", "ranks_per_host"), [(2, 4), (3, 2)])
def test_one_compressed_copy_leaves_a_host_as_the_scale_model_says(hosts, ranks_per_host):
    size = hosts * ranks_per_host
    found = run_ranks(size, bytes_that_leave_the_host, ranks_per_host, device="sim")
    for name in CODECS:
        job = 1024 * size, 4, 1, 1, 1, hosts, ranks_per_host, 1, 0, False, name
        predicted = predict_step(*job, accelerator=True).bytes_per_host
        for first in range(0, size, ranks_per_host):
            host = found[first : first + ranks_per_host]
            assert sum(each[name, False] for each in host) == predicted
            assert sum(each[name, True] for each in host) == predicted / 2


def check_streams():
    pretend_hosts([0, 0, 1])
    for name, compression in (("backend", None), ("ring", None), ("auto", "int8")):
        collective = build(name, compression)
        for operation, length in (("all_reduce", 3072), ("reduce_scatter", 3001), ("all_gather", 3001)):
            start, tensor = getattr(collective, operation), values(rank(), length)
            with simdev.count() as counts, simdev.lagging():
                (earlier := start(tensor)).wait()
            assert not counts.waits
            # A stream becomes part of a capture only by waiting for something in it.
            with simdev.capture():
                earlier.wait()
                origin, work = torch.accelerator.current_stream(), start(tensor)
                work.wait()
                with torch.Stream("sim") as other:
                    assert not torch.sim.is_current_stream_capturing()
                    work.wait()
                    assert torch.sim.is_current_stream_capturing()
                origin.wait_stream(other)
        # Nor does the caller's stream wait before it is asked to.
        with pytest.raises(RuntimeError, match="not joined"), simdev.capture():
            work = collective.all_reduce(tensor)
        work.wait()


def test_work_runs_beside_the_caller_and_any_stream_can_wait_for_it_even_in_a_capture():
    run_ranks(3, check_streams, device="sim")


def count_operations():
    pretend_hosts([0, 0, 1, 1])
    collective, totals = build("auto", "int8"), []
    for length in (1 << 12, 1 << 22):
        tensor, residual = torch.ones(2, length, device=device())
        with simdev.count() as counts:
            collective.all_reduce(tensor, 1, residual).wait()
        totals.append(counts.operations.total())
    buffers = [torch.full((3, 2), rank(), device=device()).t(), torch.tensor(rank() == 2, device=device())]
    channel = open_channel()
    with simdev.count() as counts:
        channel.broadcast(buffers, 2)
    assert not counts.waits and buffers[0].eq(2).all() and buffers[1]
    return totals


def test_int8_takes_a_fixed_number_of_operations_and_a_broadcast_no_wait():
    for small, large in run_ranks(4, count_operations, device="sim"):
        assert small == large <= 45


def check_training(compression, shard):
    pretend_hosts([0, 0, 1])
    model = wrap(Stack(), compression=compression, collective="auto" if compression else "ring")
    optimizer, reference = DistributedOptimizer(model, torch.optim.SGD, lr=0.5, shard=shard), Stack()
    plain = torch.optim.SGD(reference.parameters(), lr=0.5)

    def local_pass(module, r, step, inputs=None):
        order = [0, 1, 2] if (r, step) == (1, 4) else None  # so that one rank launches no bucket in backward
        loss_of(module(batch(r, step) if inputs is None else inputs, order)).backward()

    for step in range(6):
        inputs = batch(rank(), step)
        with simdev.count() as counts:
            optimizer.zero_grad()
            local_pass(model, rank(), step, inputs)
            optimizer.step()
        assert step not in (2, 3) or not counts.waits, counts.waits
        plain.zero_grad()
        set_mean_gradients(reference, partial(local_pass, step=step))
        plain.step()
    model.check_replicas()
    limit = 1e-3 if compression else 1e-6
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()), rtol=0, atol=limit)


def check_each_training():
    for compression in ("int8", None):
        for shard in (False, True):
            check_training(compression, shard)


def test_a_compressed_step_follows_one_process_and_never_waits():
    run_ranks(3, check_each_training, device="sim")


def check_torch_hook():
    pretend_hosts([0, 0, 1])
    expected = set_mean_gradients(Stack(), lambda m, r: loss_of(m(batch(r))).backward())
    for name, compression in (("auto", None), ("ring", None), ("auto", "int8")):
        model, inputs = torch.nn.parallel.DistributedDataParallel(Stack()), batch(rank())
        register_collective(model, name, compression)
        for _ in range(3):
            model.zero_grad()
            with simdev.count() as counts:
                loss_of(model(inputs)).backward()
        assert not counts.waits
        found, wanted = ([p.grad for p in each.parameters()] for each in (model, expected))
        torch.testing.assert_close(found, wanted, rtol=0, atol=2e-3 if compression else 1e-6)


def test_torchs_ddp_with_the_hook():
    run_ranks(3, check_torch_hook, device="sim")


def check_narrow_sums(card):
    if card == "says so" and rank() == 1:
        torch.sim.is_bf16_supported = lambda: False
    if card in ("refuses", "says so") and (card == "refuses" or rank() == 1):
        backend._REFUSED_TYPES["hccl"] += (torch.bfloat16,)
    allreduce, launched = backend.Group.allreduce, []

    def noted(group, tensors, options=None):
        launched.append(tensors[0].dtype)
        if card == "miscounts" and rank() == 1 and tensors[0].dtype == torch.bfloat16:
            tensors = [tensors[0].clone()]
        return allreduce(group, tensors, options)

    backend.Group.allreduce = noted
    collective = build("auto")
    launched.clear()
    for dtype in (torch.float16, torch.bfloat16):
        tensor = values(rank(), 77, dtype)
        collective.all_reduce(tensor, 1 / ranks()).wait()
        assert (tensor.cpu() - mean_of(77, dtype)).abs().max() < 0.02
    return launched


@pytest.mark.parametrize("card", ["sums", "says so", "refuses", "miscounts"])
def test_hccl_sums_16_bits_unless_any_rank_cannot(card):
    expected = [torch.float16, torch.bfloat16 if card == "sums" else torch.float32]
    assert run_ranks(3, check_narrow_sums, card, device="sim", rules="ascend") == [expected] * 3
