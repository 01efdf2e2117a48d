"""The simulated device computes what the CPU does, and each of its checks can fail."""

import subprocess
import sys
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from gradslab import _torch
from gradslab.comm.control import control_for
from gradslab.device import Readback, Timestamp
from tests import simdev
from tests.ranks import run_ranks
from tests.simdev import Violation


def ones(*shape, **options):
    return torch.ones(shape, device="sim", **options)


def cost(call):
    with simdev.count() as counts:
        call()
    return counts.operations.total(), counts.waits.total()


def returns_soon(call):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(0.5)
    return not thread.is_alive()


def check_numbers():
    def losses(device, dropout):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 9)]).to(device)
        optimizer = torch.optim.AdamW(layers.parameters(), fused=True)
        tokens = torch.arange(8, device=device).view(2, 4)
        torch.manual_seed(1)
        for _ in range(3):
            x = F.dropout(layers[1](layers[0](tokens)), dropout)[:, None]
            x = F.scaled_dot_product_attention(x, x, x, dropout_p=dropout, is_causal=True)
            loss = F.cross_entropy(layers[2](x).flatten(0, 2), tokens.flatten())
            loss.backward()
            optimizer.step()
            yield loss.item()

    for dropout in (0.0, 0.5):
        assert list(losses("sim", dropout)) == pytest.approx(list(losses("cpu", dropout)), abs=1e-6)
    state, on_cpu, first = torch.sim.get_rng_state(), torch.get_rng_state(), F.dropout(ones(99))
    assert not torch.equal(F.dropout(ones(99)), first) and torch.equal(on_cpu, torch.get_rng_state())
    torch.sim.set_rng_state(state)
    assert torch.equal(F.dropout(ones(99)), first)
    with torch.autocast("sim", torch.bfloat16):
        product = F.linear(ones(2, 2), ones(2, 2))
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    total = ones(2, 2)
    assert cost(lambda: torch.addmm(total, product, product, out_dtype=torch.float32, out=total)) == (1, 0)
    assert total.tolist() == [[9, 9], [9, 9]]
    assert torch.empty(3, device="sim").isnan().all()
    assert torch.tensor([1j]).to("sim").conj().tolist() == [-1j]
    layer = nn.Linear(1, 1)
    weight = layer.weight
    assert layer.to("sim").weight is weight and layer.cpu().weight is weight
    for elsewhere in ("cpu", "sim:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones(2) + torch.ones(2, device=elsewhere)
    assert simdev.used_devices() == [0, 1]


def check_counts():
    x, mask, pinned = ones(4), ones(4, dtype=torch.bool), torch.ones(4).pin_memory()
    event = torch.accelerator.current_stream().record_event()
    for call in (
        x[0].item,
        x.tolist,
        x.cpu,
        x.nonzero,
        x.unique,
        event.synchronize,
        torch.accelerator.synchronize,
        torch.accelerator.current_stream().synchronize,
        lambda: x[mask],
        lambda: x.masked_select(mask),
        lambda: torch.equal(x, x),
        lambda: torch.tensor(1.0, device="sim"),
        lambda: x.copy_(pinned),
        lambda: x.copy_(torch.ones(4), non_blocking=True),
        lambda: torch.ones(4).copy_(x, non_blocking=True),
    ):
        assert cost(call)[1] == 1, call
        torch.sim.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            call()
        torch.sim.set_sync_debug_mode("default")
    assert cost(lambda: x.view(2, 2).t()[0]) == (0, 0)
    assert cost(lambda: x.to("cpu", non_blocking=True)) == cost(lambda: x.copy_(pinned, True)) == (1, 0)
    wide, narrow = ([ones(4, dtype=dtype) for _ in range(9)] for dtype in (torch.float32, torch.bfloat16))
    assert cost(lambda: torch._foreach_copy_(narrow, wide)) == cost(lambda: torch.cat(wide)) == (1, 0)
    assert (
        cost(lambda: torch._foreach_norm(narrow)) == cost(lambda: torch._foreach_mul_(wide, x[0])) == (1, 0)
    )
    assert cost(lambda: torch._foreach_zero_(wide * 20)) == (2, 0)
    assert cost(lambda: torch._foreach_add_(wide, narrow)) == (9, 0)
    assert cost(lambda: torch._foreach_mul_(narrow, x[0])) == (9, 0)
    assert cost(lambda: torch._foreach_zero_([tensor[::2] for tensor in wide])) == (9, 0)


def check_lag():
    device, pinned = torch.device("sim"), torch.ones(2).pin_memory()
    with simdev.lagging():
        start, late, early = Timestamp(device), Readback(ones(2)), ones(2).to("cpu", non_blocking=True)
        end = Timestamp(device)
        assert not late.ready() and early.isnan().all()
        with simdev.count() as counts:
            assert late.get() == [1, 1]
        assert [place.partition(":")[0] for place in counts.waits] == ["event.synchronize at device.py"]
        assert start.ready() and not end.ready()
        simdev.catch_up()
        assert end.ready() and end.ms_since(start) > 0 and early.tolist() == [1, 1]
        pinned.to(device, non_blocking=True)
        pinned.zero_()
        with pytest.raises(RuntimeError, match="pinned memory was written"):
            torch.accelerator.synchronize()


def check_capture():
    x, side, current = ones(2), torch.Stream("sim"), torch.accelerator.current_stream
    outside = current().record_event()

    def fork():
        side.wait_stream(current())
        with side:
            x.add_(1)

    with simdev.capture():
        assert torch.sim.is_current_stream_capturing()
        fork()
        current().wait_stream(side)
        dist.all_reduce(x)
    assert not torch.sim.is_current_stream_capturing()
    for call in (
        x.tolist,
        outside.query,
        outside.wait,
        lambda: current().wait_stream(side),
        fork,
        dist.all_reduce(ones(2), async_op=True).wait,
        lambda: dist.all_reduce(x, async_op=True),
    ):
        with pytest.raises(RuntimeError, match=r"not permitted|not joined"), simdev.capture():
            call()


def check_ascend():
    def step(kind, **options):
        weight = nn.Parameter(ones(2))
        weight.grad, optimizer = ones(2), kind([weight], fused=True, **options)
        optimizer.grad_scale, optimizer.found_inf = 2 * ones(), ones()
        waits = cost(optimizer.step)[1]
        return waits, weight.tolist() == [1, 1]

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert has_kernel("aten::mm", "PrivateUse1") and has_kernel("aten::_fused_adamw_", "PrivateUse1")
    ascend = dist.get_backend() == "hccl"
    assert has_kernel("aten::_fused_adam_", "PrivateUse1") != ascend
    assert step(torch.optim.AdamW) == (0, not ascend)
    assert step(torch.optim.Adam) == step(torch.optim.SGD, momentum=0.9) == (ascend, True)
    index = ones(1, dtype=torch.long)
    assert cost(lambda: ones(2).index_fill_(0, index, 0))[1] == ascend
    dist.all_reduce(narrow := ones(2, 2, dtype=torch.bfloat16))
    for call in (
        lambda: dist.all_reduce(ones(2, dtype=torch.float64)),
        lambda: dist.all_reduce(ones(2), dist.ReduceOp.AVG),
        lambda: torch.mm(narrow, narrow, out_dtype=torch.float32),
        dist.group.WORLD._get_sequence_number_for_group,
    ):
        with pytest.raises((Violation, RuntimeError)) if ascend else nullcontext():
            call()


@pytest.mark.parametrize("check", [check_numbers, check_counts, check_lag, check_capture])
def test_the_device(check):
    run_ranks(1, check, device="sim")


@pytest.mark.parametrize("rules", simdev.RULES)
def test_what_differs_on_ascend(rules):
    run_ranks(1, check_ascend, device="sim", rules=rules)


def has_the_device():
    return hasattr(torch, "sim")


def test_other_tests_have_no_device():
    assert run_ranks(1, has_the_device, device="sim") == [True]
    assert run_ranks(1, has_the_device) == [False] and not has_the_device()


def check_collectives():
    rank, world = dist.get_rank(), dist.group.WORLD
    control, pair = control_for(world), dist.new_group([0, 2])
    before = world._get_sequence_number_for_group()
    if rank:
        control.gather_json(None)
    work = dist.all_reduce(x := ones(3), async_op=True)
    if not rank:
        control.gather_json(None)  # so rank 0's launch returned before the others began theirs
    assert simdev.host(x).tolist() == [1] * 3
    work.wait()
    assert x.tolist() == [3] * 3 and world._get_sequence_number_for_group() == before + 1

    whole = torch.arange(3.0, device="sim")
    _torch.reduce_scatter(whole[rank : rank + 1], whole, world)
    _torch.all_gather(whole, whole[rank : rank + 1], world).wait()
    assert whole.tolist() == [0, 3, 6]
    dist.all_to_all_single(x, whole + rank)
    assert x.tolist() == [3 * rank, 3 * rank + 1, 3 * rank + 2]
    ring = [dist.P2POp(dist.isend, rank * ones(3), (rank + 1) % 3), dist.P2POp(dist.irecv, x, (rank - 1) % 3)]
    dist.batch_isend_irecv(ring)[0].wait()
    assert x.tolist() == [(rank - 1) % 3] * 3
    if rank != 1:
        dist.broadcast(x, src=2, group=pair)
        assert x.tolist() == [1] * 3

    for elsewhere in ("cpu", f"sim:{rank + 1}"):
        with pytest.raises(Violation, match="this rank's device"):
            dist.all_reduce(torch.ones(1, device=elsewhere))
    work = dist.all_reduce(x, async_op=True)
    x.add_(1)
    with pytest.raises(Violation, match="in flight"):
        work.wait()
    with simdev.count() as counts:
        control.post_row([1], control.timeout)
        control.reduce_row([1], control.timeout)
    assert (counts.exchanges, counts.posts) == ({"reduce_row": 1}, {"post_row": 1})


def test_the_back_end():
    run_ranks(3, check_collectives, device="sim")


def launch_in_two_orders():
    groups = [dist.group.WORLD, dist.new_group()][:: 1 if dist.get_rank() else -1]
    for work in [dist.all_reduce(ones(1), group=group, async_op=True) for group in groups]:
        work.wait()


def launch_in_backward():
    x = ones(1, requires_grad=True)
    x.register_hook(lambda gradient: dist.all_reduce(gradient.clone()))
    dist.all_reduce(ones(1))
    x.sum().backward()


def launch_from_two_threads():
    launch_in_backward()
    thread = threading.Thread(target=dist.all_reduce, args=(ones(1),))
    thread.start()
    thread.join()


def test_launches_need_one_order_and_one_thread():
    run_ranks(2, launch_in_backward, device="sim")
    for function, message in (
        (launch_in_two_orders, "different orders"),
        (launch_from_two_threads, "threads"),
    ):
        with pytest.raises(Violation, match=message):
            run_ranks(2, function, device="sim")
        run_ranks(2, function, device="sim", check_launches=False)


def check_ending():
    destroyed, aborted = dist.new_group(), dist.new_group()
    for group in (destroyed, aborted):
        dist.all_reduce(ones(1), group=group)
    if dist.get_rank() == 0:
        assert not returns_soon(destroyed.shutdown)
        work = dist.all_reduce(ones(1), group=aborted, async_op=True)
        aborted.abort()
        with pytest.raises(RuntimeError, match="aborted"):
            work.wait()
    dist.barrier()
    if dist.get_rank() == 1:
        destroyed.shutdown()


def test_destroying_needs_the_hosts_other_ranks_and_aborting_does_not():
    run_ranks(2, check_ending, device="sim", check_launches=False)


def check_stuck():
    before = torch.accelerator.current_stream().record_event()
    if dist.get_rank() == 1:
        simdev.stick()
    dist.all_reduce(x := ones(1))
    assert before.query() and not torch.accelerator.current_stream().record_event().query()
    assert not returns_soon(x.item)


def test_a_stuck_device_holds_up_its_peers_while_the_hosts_run_ahead():
    run_ranks(2, check_stuck, device="sim")


def test_a_command_and_its_children_get_the_device(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import gradslab\n"
        "world = gradslab.init()\n"
        "print(world.all_gather_json(f'{world.device} {world.backend}'))\n"
        "world.close()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "tests.simdev", "--rules", "ascend", *torchrun, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert "['sim:0 hccl', 'sim:1 hccl']" in done.stdout
