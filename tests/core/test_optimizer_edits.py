"""What scripts do to an optimizer between its steps, done to DistributedOptimizer and to a stock one."""

import copy
import io
import math
import random
import sys
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, RMSprop

from gradslab import DistributedOptimizer, GradslabError, ReplicaError, UsageError
from tests.core.support import Stack, device, rank, ranks, wrap
from tests.ranks import run_ranks


class Layers(Stack):
    """With three ranks, the large parameters are cut, and each small one is missing on two."""

    def __init__(self):
        super().__init__(depth=2, width=12)
        self.kernel = nn.Parameter(torch.randn(4, 3, 3, 3).to(device(), memory_format=torch.channels_last))
        self.gain = nn.Parameter(torch.tensor(0.5, device=device()))


class Pair:
    """Both get the same gradients. The stock one works on fp32 copies of the weights."""

    def __init__(self, kind, settings=(), dtype=torch.float32, wrapping=(), first=slice(None), **options):
        self.model = wrap(Layers().to(dtype), **{"bucket_cap_mb": 1} | dict(wrapping))
        self.mine = list(self.model.parameters())
        self.theirs = [nn.Parameter(p.detach().float().clone()) for p in self.mine]
        settings = {"lr": 0.01} | dict(settings)
        self.ours = DistributedOptimizer(self.model, kind, self.mine[first], **options, **settings)
        self.stock = kind(self.theirs[first], **settings)
        self.kept, self.count = ({}, {}), 0

    def both(self, edit):
        return [
            edit(optimizer, parameters, kept)
            for optimizer, parameters, kept in zip(
                (self.ours, self.stock), (self.mine, self.theirs), self.kept, strict=True
            )
        ]

    def backward(self, unused=(), times=1, source=0):
        """The gradients are multiples of 1/8, so that their mean is exact in 16 bits too."""
        self.count += 1
        generator, loss = torch.Generator().manual_seed(self.count), 0
        for number, (mine, theirs) in enumerate(zip(self.mine, self.theirs, strict=True)):
            mean = (torch.randint(1, 16, mine.shape, generator=generator) / 8).to(device())
            if number not in unused:
                loss = loss + (mine.float() * mean * (ranks() if rank() == source else 0)).sum()
                theirs.grad = torch.zeros_like(theirs).add_(
                    mean * times if theirs.grad is None else theirs.grad + mean * times
                )
        self.ours.scale_loss(loss * times).backward()

    def clear(self):
        for parameter in self.mine + self.theirs:
            parameter.grad = None

    def step(self, unused=()):
        self.clear()
        self.backward(unused)
        self.ours.step()
        self.stock.step()

    def check(self, label=""):
        def close(got, want):
            torch.testing.assert_close(
                got, want, rtol=1e-4, atol=1e-6, check_device=False, msg=lambda text: f"{label}: {text}"
            )

        whole = self.ours.full_state_dict()["state"]
        listed = [
            (p, q)
            for a, b in zip(self.ours.param_groups, self.stock.param_groups, strict=True)
            for p, q in zip(a["params"], b["params"], strict=True)
        ]
        for number, (mine, theirs) in enumerate(listed):
            state = dict(whole.get(number, {}))
            close(state.pop("master", mine.detach().float()), theirs.detach())
            close(state, dict(self.stock.state.get(theirs, {})))
        for mine, theirs in zip(self.mine, self.theirs, strict=True):
            torch.testing.assert_close(mine.detach(), theirs.detach().to(mine.dtype))


KERNEL, GAIN, WEIGHT, BIAS = range(4)


def move_to_a_new_group(o, ps, kept):
    moved = o.param_groups[0]["params"].pop(WEIGHT)
    o.param_groups.append(o.param_groups[0] | {"params": [moved], "lr": 0.1})


def reorder(o, ps, kept):
    o.param_groups = [group | {"params": group["params"][::-1]} for group in reversed(o.param_groups)]


def edit_by_index(o, ps, kept):
    average, kernel = o.state[ps[WEIGHT]]["exp_avg"], o.state[ps[KERNEL]]["exp_avg"]
    average[[1, 3, 11]] = 0
    average[:, 2] *= 0.5
    average[4:9].data[1:, ::2].add_(1)
    average[torch.arange(12) > 9] = torch.arange(12.0, device=device())
    average.view(-1)[100:103] = 2
    average.index_fill_(1, torch.tensor([7], device=device()), -1)
    average[average > 1.1] = 0.25
    average.T[5].neg_()
    kernel[1:3, 2] = kernel[1:3, 2] * 3
    kernel.mul_(ps[KERNEL].detach().sign().float())
    o.state[ps[BIAS]]["exp_avg"][3] = 1
    o.state[ps[GAIN]]["exp_avg"].fill_(2)


def assign_entries(o, ps, kept):
    state = o.state[ps[WEIGHT]]
    state["exp_avg"], state["exp_avg_sq"] = state["exp_avg_sq"] * 2, state["exp_avg"].square()
    o.state[ps[KERNEL]]["exp_avg"] = torch.arange(108.0, device=device()).view(4, 3, 3, 3)
    o.state[ps[BIAS]]["exp_avg"].data = torch.ones(12, device=device())
    o.state[ps[GAIN]] = {k: torch.ones_like(v) for k, v in o.state[ps[GAIN]].items() if k != "master"}


def reset_some_steps(o, ps, kept):
    o.state[ps[WEIGHT]]["step"].zero_()
    o.state[ps[BIAS]]["step"].data.fill_(7)
    o.state[ps[KERNEL]]["step"] = torch.tensor(3.0)


def zero_everything(o, ps, kept):
    for state in o.state.values():
        for value in state.values():
            value.zero_()


def to_the_host_and_back(o, ps, kept):
    for place in ("cpu", device()):
        for state in o.state.values():
            state.update({key: value.to(place) for key, value in state.items() if key != "step"})
            state["exp_avg"].data = state["exp_avg"].data.to(place)


def keep_references(o, ps, kept):
    kept.update(entry=o.state[ps[BIAS]], tensor=o.state[ps[WEIGHT]]["exp_avg"], step=o.state[ps[4]]["step"])


def use_references(o, ps, kept):
    kept["entry"]["exp_avg"] = kept["entry"]["exp_avg"] * float(kept["entry"]["step"])
    kept["tensor"][2:7] = 0
    kept["step"].add_(2)


def swap_in_the_old_state(o, ps, kept):
    o.state = kept.pop("all")
    for state in o.state.values():
        state.pop("master", None)


def turn_on_amsgrad(o, ps, kept):
    o.param_groups[0]["amsgrad"] = True
    for state in o.state.values():
        state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()


EDITS = [
    lambda o, ps, kept: o.param_groups[0]["params"].extend(ps[4:]),
    edit_by_index,
    assign_entries,
    reset_some_steps,
    keep_references,
    move_to_a_new_group,
    use_references,
    reorder,
    use_references,
    lambda o, ps, kept: kept.update(group=o.param_groups.pop(0)),
    lambda o, ps, kept: o.param_groups[0].update(maximize=True, betas=(0.5, 0.6)),
    lambda o, ps, kept: o.add_param_group(kept.pop("group")),
    to_the_host_and_back,
    lambda o, ps, kept: kept.update(entry=o.state.pop(ps[WEIGHT])),
    lambda o, ps, kept: o.state[ps[WEIGHT]].update(exp_avg=kept["entry"]["exp_avg"]),
    lambda o, ps, kept: (kept.update(all=o.state), setattr(o, "state", defaultdict(dict))),
    swap_in_the_old_state,
    zero_everything,
    lambda o, ps, kept: o.state.clear(),
    turn_on_amsgrad,
    lambda o, ps, kept: o.param_groups[1].update(foreach=True, fused=None),
]

SETUPS = [
    {},
    {"shard": False},
    {
        "dtype": torch.bfloat16,
        "wrapping": {"accumulate_allreduce_grads_in_fp32": True, "bucket_cap_mb": 5e-4},
    },
    {"dtype": torch.bfloat16, "shard": False, "reuse_fp32_param": True},
]


def check_edits():
    for setup in SETUPS:
        pair = Pair(AdamW, first=slice(4), **setup)
        pair.step()
        for number, edit in enumerate(EDITS):
            pair.both(edit)
            pair.step(unused=[BIAS] * (number == 5))
            pair.check(f"{setup}, edit {number}")
        steps = pair.both(lambda o, ps, kept: [float(o.state[p]["step"]) for p in ps])
        assert steps[0] == steps[1]

    pair = Pair(SGD, first=slice(3))
    for edit in (
        lambda o, ps, kept: o.param_groups[0].update(momentum=0.9),
        lambda o, ps, kept: o.param_groups[0].update(params=iter(ps), nesterov=True),
        lambda o, ps, kept: o.state[ps[WEIGHT]].update(momentum_buffer=None),
    ):
        pair.step()
        pair.both(edit)
        pair.stock.param_groups[0]["params"] = list(pair.stock.param_groups[0]["params"])
        pair.step()
        pair.check()


def check_flat_reads():
    pair = Pair(AdamW)
    pair.step()
    held = [state["exp_avg"] for state in pair.ours.state.values()]
    assert [t.numel() for t in held] == [extent.length for extent in pair.ours.extents().values()]
    total = torch.cat([t.flatten() for t in held]).square().sum()
    torch.distributed.all_reduce(total)
    want = sum(state["exp_avg"].square().sum() for state in pair.stock.state.values())
    torch.testing.assert_close(total, want)
    assert max(float(t.abs().max()) for t in held) > 0
    flat, before = torch.tensor(held[WEIGHT].tolist()).to(device()), copy.deepcopy(pair.ours.state)
    held[WEIGHT].zero_().copy_(flat)
    torch.save(pair.ours.state[pair.mine[WEIGHT]], file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["exp_avg"], flat)
    assert all(torch.equal(t, old["exp_avg"]) for t, old in zip(held, before.values(), strict=True))


def check_refusals():
    pair = Pair(AdamW)
    pair.step()
    optimizer, ps = pair.ours, pair.mine
    for number in (WEIGHT, BIAS):
        average = optimizer.state[ps[number]]["exp_avg"]
        for edit in (
            lambda t: t.__setitem__(0, t[11]),
            lambda t: t.div_(t.norm()),
            lambda t: t[:2].sum(),
            lambda t: t.normal_(),
            lambda t: t.copy_(optimizer.state[ps[number + 2]]["exp_avg"]),  # noqa: B023
            lambda t: ps[number].data.add_(t),  # noqa: B023
        ):
            with pytest.raises(UsageError, match=r"exp_avg of layers\.0\..* is sharded"):
                edit(average)

    def refused(says):
        pair.clear()
        pair.backward()
        with pytest.raises(GradslabError, match=says):
            optimizer.step()

    group, stranger = optimizer.param_groups[0], nn.Parameter(torch.ones(3, device=device()))
    for extra, says in ((stranger, "not in the wrapped model"), (ps[0], "kernel is in .* twice")):
        group["params"] += [extra] * (rank() == 1 or device() != "cpu")  # there rank 0 would not wait
        refused(says)
        del group["params"][len(ps) :]
    state = optimizer.state[ps[BIAS]]
    good, state["exp_avg"] = state["exp_avg"], torch.zeros(5)
    refused(r"shape \(5,\) as exp_avg of layers\.0\.bias")
    del state["exp_avg"]
    refused(r"cannot step layers\.0\.bias.*exp_avg")
    state["exp_avg"], group["amsgrad"] = good, True
    refused("cannot step kernel.*max_exp_avg_sq")
    group["amsgrad"] = False
    pair.step()
    pair.check()

    pair = Pair(RMSprop)
    optimizer = pair.ours
    pair.step()
    optimizer.param_groups[0]["momentum"] = 0.9
    refused("cannot step kernel.*momentum_buffer")


def check_join():
    pair = Pair(AdamW, first=slice(4))
    with pair.model.join():
        for step in range(3 if rank() == 0 else 1):
            if step == 1:
                pair.both(lambda o, ps, kept: o.add_param_group({"params": ps[4:], "lr": 0.1}))
            pair.step()
    pair.model.check_replicas()
    assert len(pair.ours.param_groups) == 2
    for mine, theirs in zip(pair.mine, pair.theirs, strict=True) if rank() == 0 else ():
        torch.testing.assert_close(mine, theirs)
    with pytest.raises(ReplicaError, match="after some ranks had joined"), pair.model.join():
        if rank() == 0:
            pair.ours.state.clear()
            pair.step()


def check_gradients_keep_their_factors():
    for setup in SETUPS[:3]:
        for scale in (None, 64):
            pair = Pair(SGD, loss_scale=scale, **setup)
            options = {"shard": setup.get("shard", True), "loss_scale": scale, "lr": 0.02}
            second = DistributedOptimizer(pair.model, SGD, pair.mine[1:4], **options)
            stock_second = SGD(pair.theirs[1:4], lr=0.02)
            second.scale_loss(torch.ones(()))
            pair.backward()
            pair.ours.scale_gradients(0.5)
            torch._foreach_mul_([p.grad for p in pair.theirs], 0.5)
            pair.ours.step(), pair.stock.step()
            if "dtype" not in setup:  # two optimizers have two masters
                second.step(), stock_second.step()
                second.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(pair.theirs[1:4], 0.5)
            pair.ours.step(), pair.stock.step()
            pair.ours.gather_gradients()
            pair.backward()
            pair.ours.step(), pair.stock.step()
            want = nn.utils.clip_grad_norm_(pair.theirs, 1)
            torch.testing.assert_close(pair.ours.clip_grad_norm_(1), want)
            for parameter, factor in ((pair.mine[WEIGHT], scale or 1), (pair.theirs[WEIGHT], 1)):
                parameter.grad = torch.full_like(parameter, factor)
            pair.ours.step(), pair.stock.step()
            pair.check(f"{setup}, {scale}")


def check_a_further_backward_on_one_rank():
    for setup in SETUPS[:3]:
        pair = Pair(SGD, loss_scale=8, **setup)
        for stepped in (False, True):
            pair.clear()
            pair.backward()
            pair.ours.clip_grad_norm_(2), nn.utils.clip_grad_norm_(pair.theirs, 2)
            if stepped:
                pair.ours.step(), pair.stock.step()
            if rank() == 0:
                pair.ours.scale_loss(pair.mine[WEIGHT].float().sum() * ranks()).backward()
            pair.theirs[WEIGHT].grad += 1
            pair.ours.step(), pair.stock.step()
            pair.check(f"{setup}, {stepped}")


def check_extreme_gradients():
    for shard in (True, False):
        for size in (2.0**100, 2.0**-90):
            pair = Pair(SGD, {"lr": 0.01 / size}, shard=shard)
            pair.backward(times=size)
            exact = math.hypot(*(value for p in pair.theirs for value in p.grad.flatten().tolist()))
            norms = [float(pair.ours.clip_grad_norm_(math.inf, order)) for order in (2, 40)]
            assert device() != "cpu" or (
                norms[0] == pytest.approx(exact, 1e-5, 0) and 1 < norms[1] / size < 3
            )
            pair.ours.step(), pair.stock.step()
            assert not pair.ours.last_step.skipped
            pair.check()


def check_edited_weights_lose_their_low_bits():
    for reuse in (False, True):
        pair = Pair(SGD, {"lr": 1e-4}, torch.bfloat16, reuse_fp32_param=reuse)
        pair.step()
        for parameters in (pair.mine, pair.theirs):
            parameters[WEIGHT].data[2:4] = 3.0
            parameters[4].data = torch.full_like(parameters[4], 2)
        pair.check()
        held = pair.mine[BIAS].detach().clone()
        pair.mine[BIAS].data.zero_()
        assert pair.ours.state_dict()  # reading the masters meanwhile forgets nothing
        pair.mine[BIAS].data.copy_(held)
        pair.step()
        pair.check()


def calls_in_steps(count):
    module = nn.ParameterList(nn.Parameter(torch.ones(4, device=device())) for _ in range(count))
    model, parameters, calls = wrap(module, bucket_cap_mb=1), list(module), []
    optimizer = DistributedOptimizer(model, AdamW)
    for step in range(3):
        torch.cat(random.Random(step).sample(parameters, count // 2 if step else count)).sum().backward()
        sys.setprofile(lambda *event: calls.append(None))
        optimizer.step()
        assert all(optimizer.state[parameter] for parameter in parameters)
        sys.setprofile(None)
        optimizer.zero_grad()
    return len(calls)


def check_all():
    assert device() != "cpu" or calls_in_steps(160) < 4.5 * calls_in_steps(40)
    check_edits()
    check_gradients_keep_their_factors()
    check_extreme_gradients()
    if device() == "cpu":  # on a device, the others would not wait for it
        check_a_further_backward_on_one_rank()
    check_edited_weights_lose_their_low_bits()
    if ranks() > 1:
        check_flat_reads()
        check_refusals()
        check_join()


@pytest.mark.parametrize(("size", "where"), [(1, "cpu"), (3, "cpu"), (2, "sim")])
def test_edits_work_as_on_a_stock_optimizer_or_are_refused_on_all_ranks(size, where):
    run_ranks(size, check_all, device=where)
