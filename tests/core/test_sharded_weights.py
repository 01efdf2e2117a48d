"""sharding_strategy="optim_grads_params" against one plain process."""

import copy
import gc
import io
import os
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradslab
from gradslab import DistributedOptimizer, LocalDDP, ReplicaError, UsageError
from gradslab.ddp.sharded.units import find_units
from tests import simdev
from tests.core.support import SHARDED, assert_same_weights, available, rank, ranks, set_mean_gradients
from tests.ranks import Job, device, run_ranks

WIDTH, IDS = 8, 12


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, depth=8, width=WIDTH, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.shift = nn.Embedding(IDS, width), nn.Parameter(torch.randn(4, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, IDS, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.to(device())

    def forward(self, ids, order=None, call=lambda block, x: block(x), logits=True):
        x = self.embed(ids) + self.shift[: len(ids)]
        for index in range(len(self.blocks)) if order is None else order:
            x = call(self.blocks[index], x)
        return self.head(x) if logits else x

    @torch.no_grad()
    def generate(self, ids, count):
        return [ids := self(ids).argmax(-1) for _ in range(count)]


def ids_of(rank, step=0):
    return torch.randint(IDS, (3,), generator=torch.Generator().manual_seed(10 * step + rank)).to(device())


def plain(net, rank, step, **options):
    net(ids_of(rank, step), **options).float().square().mean().backward()


class Pair:
    """A sharded model and the plain one that it must equal."""

    def __init__(self, net=None, **options):
        self.net = Net() if net is None else net
        self.expected, self.steps = copy.deepcopy(self.net), 0
        self.model = LocalDDP(self.net, sharding_strategy="optim_grads_params", timeout=30, **options)
        self.optimizer = DistributedOptimizer(self.model, torch.optim.SGD, lr=0.02, momentum=0.5)
        self.stock = torch.optim.SGD(self.expected.parameters(), lr=0.02, momentum=0.5)

    def train(self, local_pass=plain, steps=3, **tolerances):
        for step in range(self.steps, self.steps + steps):
            local_pass(self.net, rank(), step)
            self.optimizer.step()
            self.optimizer.zero_grad()
            set_mean_gradients(self.expected, lambda net, each, step=step: local_pass(net, each, step))
            self.stock.step()
            self.stock.zero_grad()
        self.steps += steps
        assert_same_weights(self.net, self.expected, **tolerances)
        return self

    def both(self, action):
        return [action(self.net), action(self.expected)]


def whole(net):
    """The names of the parameters that have their values on this rank."""
    with torch._C.DisableTorchFunctionSubclass():
        return [name for name, p in net.named_parameters() if any(p.stride())]


def own_layers(net, rank, step):
    generator = torch.Generator().manual_seed(7 * step + rank)
    plain(net, rank, step, order=torch.randint(8, (rank + step % 3,), generator=generator).tolist())


def loss_after_forward(net, rank, step):
    logits = functional.linear(net(ids_of(rank, step), logits=False), net.head.weight)
    (logits.square().mean() + 0.01 * sum((p * p).sum() for p in net.blocks[2].parameters())).backward()


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ weight.t()).square().mean()

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        logits = (x @ weight.t()) * (2 * upstream / (len(x) * len(weight)))
        return logits @ weight, logits.t() @ x


def fused_loss(net, rank, step):
    FusedLoss.apply(net(ids_of(rank, step), logits=False), net.head.weight).backward()


def read_in_forward(net, rank, step):
    plain(net, rank, step, call=lambda block, x: block(x) + 0.1 * x @ net.blocks[rank].up.weight)


def checkpointed(net, rank, step):
    def call(block, x):
        def segment(x):
            return block(x) + 0.1 * x @ net.blocks[0].down.weight

        if step % 2:
            return checkpoint(segment, x, use_reentrant=True)
        kept = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(segment, x, use_reentrant=False, context_fn=kept)

    plain(net, rank, step, call=call, order=range(rank, 8))


def with_hooks_of_the_user(net, rank, step):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        plain(net, rank, step)


def gradient_penalty(net, rank, step):
    x = torch.full((2, WIDTH), 0.1 * rank, device=device()).cumsum(1).requires_grad_()
    out = net(ids_of(rank, step)[:2], call=lambda block, hidden: block(hidden + x)).square().mean()
    (slope,) = torch.autograd.grad(out, x, create_graph=True)
    (out + 0.01 * slope.square().sum()).backward()


def uneven_passes(net, rank, step):
    with torch.inference_mode():
        for _ in range(rank):
            net(ids_of(rank))
    with getattr(net, "no_sync", nullcontext)():
        plain(net, rank, step + 50)
    plain(net, rank, step)


LOOPS = [plain, own_layers, loss_after_forward, fused_loss, read_in_forward, checkpointed]
LOOPS += [with_hooks_of_the_user, gradient_penalty, uneven_passes]


def check_loops():
    pair = Pair(Net(tied=True), collective="backend" if device() != "cpu" else "ring")
    pair.model.reducer.lend_no_sync()
    for loop in LOOPS if device() == "cpu" else (own_layers, checkpointed, uneven_passes):
        pair.train(loop, steps=2 if loop in (plain, own_layers, checkpointed) else 1)
    pair.model.check_replicas()
    for options in available(SHARDED):
        Pair(bucket_cap_mb=200 / 2**20, **options).train(own_layers, steps=2)

    frozen = Net(depth=4).requires_grad_(False)
    for block in frozen.blocks:
        block.down.requires_grad_(True)
    pair = Pair(frozen).train(steps=2)
    pair.both(lambda net: net.blocks[3].up.weight.requires_grad_(True))
    pair.train(steps=2)

    def in_autocast(net, rank, step):
        with torch.autocast(device(), torch.bfloat16):
            loss = net(ids_of(rank, step)).float().square().mean()
        loss.backward()

    Pair(Net(depth=3)).train(in_autocast, steps=1, rtol=1e-3, atol=1e-4)
    wide = Net(depth=2, width=384)  # its Linear layers write their gradients directly
    wide.embed.weight.data.mul_(0.1)
    Pair(wide).train(steps=1).train(in_autocast, steps=1, rtol=1e-2, atol=1e-3)
    Pair(Net(depth=3).bfloat16(), accumulate_allreduce_grads_in_fp32=True).train(steps=2)


@pytest.mark.parametrize(
    ("size", "where"), [(3, {}), (2, {"device": "sim", "rules": "ascend"})], ids=["cpu", "sim"]
)
def test_loops_match_one_process(size, where):
    run_ranks(size, check_loops, **where)


class Quantised(nn.Linear):
    """Straight-through quantisers and a codebook's update, which all go through `.data`."""

    def forward(self, x, way):
        weight, kept = self.weight, self.weight.data
        if way == "a copy":
            weight = weight.double()
            weight.data = weight.data.sign() * 0.2
            return functional.linear(x.double(), weight).float()
        if way == "afterwards":
            y, weight.data = super().forward(x), kept * 0.5
            return y
        weight.data = kept.sign() * 0.25
        y, weight.data = super().forward(x), kept
        return y


def check_backward_sees_what_forward_saved():
    for way in ("a copy", "afterwards", "for one call"):
        net = Net(depth=0)
        net.blocks.extend(Quantised(WIDTH, WIDTH) for _ in range(10))
        pair = Pair(net)
        for each in (net, pair.expected):
            with torch.autocast("cpu", enabled=way == "for one call"):
                loss = each(ids_of(0), call=lambda block, x, way=way: block(x, way)).float().square().mean()
            (100 * loss).backward()
        pair.optimizer.gather_gradients()
        torch.testing.assert_close(*pair.both(lambda each: each.blocks[5].weight.grad), rtol=1e-4, atol=0)


def test_backward_sees_what_forward_saved():
    run_ranks(2, check_backward_sees_what_forward_saved)


def check_only_a_few_units_are_whole():
    pair, seen, buffers = Pair().train(steps=2), [], []

    def look(block, x):
        x = block(x)
        seen.append(len(whole(pair.net)))
        buffers.append(weakref.ref(block.up.weight.untyped_storage()))
        return x

    loss = pair.net(ids_of(rank()), call=look).sum()
    assert max(seen) <= 15 and not any(buffer() for buffer in buffers[:-2]), "the graph holds weights"
    loss.backward()
    pair.optimizer.step()
    assert not whole(pair.net)
    assert "blocks.3: " in pair.model.describe() and "sharded" in repr(pair.net.shift)


def check_reads_and_edits():
    pair = Pair().train(steps=1)
    net, expected = pair.net, pair.expected
    state = pair.model.state_dict()
    torch.testing.assert_close(state, expected.state_dict())
    row = net.blocks[0].up.weight.data[1]
    pair.train(steps=1)
    torch.testing.assert_close(state, expected.state_dict())  # as in plain PyTorch, views follow the training
    start = copy.deepcopy(state)
    del state
    row.zero_()
    expected.blocks[0].up.weight.data[1].zero_()
    pair.train(steps=1).optimizer.step()
    assert whole(net) == ["blocks.0.up.weight"] and "blocks.0.up.weight" in pair.model.describe()
    del row

    pair.both(lambda each: each.load_state_dict(start))
    pair.both(lambda each: [p.data.mul_(0.9) for p in each.parameters()] and None)
    pair.train(steps=1)

    def evaluate_with_others(each):
        kept = [p.data for p in each.parameters()]
        for p in each.parameters():
            p.data = torch.full_like(p, 0.1)
        with torch.no_grad():
            out = each(ids_of(rank()))
        for p, data in zip(each.parameters(), kept, strict=True):
            p.data = data
        return out

    torch.testing.assert_close(*pair.both(evaluate_with_others))
    torch.testing.assert_close(*pair.both(lambda each: each.generate(ids_of(rank()), 1 + 2 * rank())))
    dist.barrier()
    hooks = pair.both(lambda each: each.blocks[1].register_forward_pre_hook(clamp))
    pair.both(lambda each: each(ids_of(rank())))
    for hook in hooks:
        hook.remove()
    pair.train(steps=1)
    if rank() == 0:  # the others serve this from their next forward
        torch.testing.assert_close(net.state_dict(), expected.state_dict())
    pair.train(steps=1)

    torch.save(net, file := io.BytesIO())
    file.seek(0)
    copies = [copy.deepcopy(net), torch.load(file, weights_only=False)]
    for each in (*copies, pair.model.detach()):
        assert {type(p) for p in each.parameters()} == {nn.Parameter} and set(vars(each.shift)) <= {
            "main_grad"
        }
        assert_same_weights(each, expected)
        if rank() == 0:
            torch.testing.assert_close(each.generate(ids_of(0), 2), expected.generate(ids_of(0), 2))


def clamp(block, inputs):
    block.up.weight.data.clamp_(-0.2, 0.2)


def check_refusals():
    pair = Pair().train(steps=1)
    net = pair.net
    net.blocks[5].down.weight.data.add_(rank())
    plain(net, rank(), 0)
    with pytest.raises(ReplicaError, match=r"weights differ.*blocks\.5\.down\.weight"):
        pair.optimizer.step()
        pair.model.check_replicas()
    pair.model.zero_grad_buffer()

    loss = net(ids_of(0)).sum()
    with torch.no_grad():
        net.blocks[7].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    pair.model.zero_grad_buffer()

    def interrupt(block, x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        net(ids_of(0), call=interrupt)
    with pytest.raises(IndexError):
        net(ids_of(0), order=[0, 1, 9 * rank() + 9])
    with pytest.raises(UsageError, match="transforms"):
        torch.func.grad(lambda x: net.blocks[0](x).sum())(torch.ones(WIDTH, device=device()))
    if device() == "sim":
        with pytest.raises(UsageError, match="captured"), simdev.capture():
            net(torch.zeros(1, dtype=torch.long, device="sim"))
    else:
        if not (child := os.fork()):
            with pytest.raises(UsageError, match="forked") as caught:
                net(ids_of(0))
            os._exit(7 * bool(caught))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    pair.expected.load_state_dict(net.state_dict())
    pair.optimizer.state.clear()
    pair.stock.state.clear()
    pair.train(steps=2)

    def fail(gradient):
        raise ValueError

    def failing(block, x):
        if block is net.blocks[3 + rank()]:
            x.register_hook(fail)
        return block(x)

    with pytest.raises(ValueError):
        plain(net, rank(), 0, call=failing)
    pair.optimizer.zero_grad()
    pair.train(steps=1)

    frozen = LocalDDP(Net().requires_grad_(False), sharding_strategy="optim_grads_params")
    torch.testing.assert_close(frozen(ids_of(rank())), Net()(ids_of(rank())))
    shard, frozen = weakref.ref(frozen.reducer.weight_shard(frozen.module.shift)), None
    expected, pair = pair.expected, None
    gc.collect()
    assert shard() is None
    assert_same_weights(net, expected)  # the wrapper is gone, and the weights are not
    gradslab.detach(net)
    assert len(whole(net)) == len(list(net.parameters()))


def check_join():
    pair = Pair(Net(depth=3))
    with pair.model.join():
        for step in range(1 + rank()):
            for _ in range(rank()):
                pair.net(ids_of(0))
            loss_after_forward(pair.net, rank(), step)
            pair.optimizer.step()
            pair.optimizer.zero_grad()
    for step in range(ranks()):
        set_mean_gradients(pair.expected, lambda net, r, s=step: r < s or loss_after_forward(net, r, s))
        pair.stock.step()
        pair.stock.zero_grad()
    pair.train(steps=1)


def check_weights_outside_passes():
    check_join()
    check_only_a_few_units_are_whole()
    check_reads_and_edits()
    check_refusals()


@pytest.mark.parametrize("where", ["cpu", "sim"])
def test_weights_behave_as_whole_ones(where):
    run_ranks(2, check_weights_outside_passes, device=where)


def check_no_waits():
    pair = Pair()
    optimizer = DistributedOptimizer(pair.model, torch.optim.AdamW)
    average, batches = copy.deepcopy(pair.net), [ids_of(rank(), step) for step in range(5)]
    for step, ids in enumerate(batches):
        with simdev.count() as counts, simdev.lagging():
            pair.model(ids, order=range(rank(), 8)).square().mean().backward()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
            for mean, parameter in zip(average.parameters(), pair.net.parameters(), strict=True):
                mean.detach().lerp_(parameter.detach(), 0.1)
        assert step < 2 or not counts.waits, counts.waits


def test_a_step_does_not_wait_for_the_device():
    run_ranks(2, check_no_waits, device="sim")


def check_compiled():
    net = Net(depth=3)
    for block in net.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    pair = Pair(net).train(steps=2)
    pair.optimizer.step()
    assert not whole(pair.net)


def test_compiled_blocks_match_one_process():
    run_ranks(2, check_compiled)


def check_groups():
    pair = Pair(Net(depth=2), shard_group_size=2, replica_check_interval=2).train()
    pair.optimizer.step()
    if rank() == 3:
        pair.model.reducer.weight_shard(pair.net.head.weight).data.add_(1)
    with pytest.raises(ReplicaError, match=r"weights differ.*head\.weight"):
        for step in range(4):
            plain(pair.net, rank(), step)
            pair.optimizer.step()


def test_shards_are_compared_across_groups():
    run_ranks(4, check_groups)


def forward_alone():
    pair = Pair().train(steps=1)
    if rank() == 0:
        pair.model(ids_of(0))
    dist.barrier()


def test_a_forward_on_one_rank_beside_a_barrier_is_named():
    with Job(2, forward_alone) as job:
        assert job.wait(60) == [1, 1]
        assert "no rank may run a forward" in job.stderr(0) and "rank 0: forward()" in job.stderr(1)


def test_units_follow_the_blocks_and_keep_small_layers_with_their_parent():
    with torch.device("meta"):
        net = nn.ModuleDict(
            {
                "embed": nn.Embedding(1000, 64),
                "blocks": nn.ModuleList(Block(64) for _ in range(20)),
                "norm": nn.LayerNorm(64),
                "head": nn.Linear(64, 1000, bias=False),
            }
        )
    net.head.weight = net.embed.weight
    root = nn.Module()
    for name, child in net.items():
        root.add_module(name, child)
    division = find_units(root, list(root.parameters()), bucket_bytes=70_000)
    blocks = [f"blocks.{index} to blocks.{index + 1}" for index in range(0, 20, 2)]
    assert [unit.name for unit in division.units] == ["embed", *blocks, "the rest of the model"]
    assert division.needs[net.head] == [0] and division.needs[root] == [11]
    split = find_units(root, list(root.parameters()), bucket_bytes=20_000, split_blocks=True)
    assert max(unit.nbytes for unit in split.units[1:]) <= 20_000
