"""Classes that need whole parameters, groups with classes of their own, and optimizers that are built."""

import copy
import io
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, Adam, AdamW, Muon
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR

import gradslab
from gradslab import DistributedOptimizer, GradslabError, ReplicaError, UsageError
from gradslab.optim import wholes
from gradslab.trainer.loop import muon
from tests import simdev
from tests.core.support import SHARDED, Stack, available, device, rank, ranks, wrap
from tests.core.test_optimizer_classes import Averaging, Counting, OwnList, Rule
from tests.core.test_optimizer_edits import BIAS, GAIN, KERNEL, WEIGHT, Layers, Pair
from tests.ranks import run_ranks

WIDE = bool(os.environ.get("GRADSLAB_OPTIMIZERS"))
"""Every collective under every strategy, and shard groups."""
STRATEGIES = [None, "optim_grads", "optim_grads_params"]
BF16 = {"dtype": torch.bfloat16, "reuse_fp32_param": True}
OTHER_WEIGHT = 4


class Quantised(torch.Tensor):
    """Only wraps its codes, as torchao's state does."""

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes):
        self.codes = codes

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, context, shape, strides):
        return cls(tensors["codes"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is torch.ops.aten._to_copy.default:
            return cls(args[0].codes.to(kwargs.get("device"), copy=True))
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(operator(args[0].codes))
        return operator(*(a.codes.float() if isinstance(a, cls) else a for a in args), **kwargs or {})

    __torch_function__ = torch._C._disabled_torch_function_impl


class Lamb(torch.optim.Optimizer):
    """With a count, a number, a list and 8-bit blocks in its state."""

    keep = staticmethod(lambda codes: codes)

    def __init__(self, params, lr, weight_decay=None):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                mean = p.grad + (0.5 * state["codes"] * state["scales"][0] if state else 0)
                scale = mean.abs().amax(-1, keepdim=True) / 100 + 1e-9
                state.update(codes=self.keep((mean / scale).round().to(torch.int8)), scales=[scale])
                state.update(step=state.get("step", 0) + 1, trust=p.norm() / mean.norm())
                p.sub_(mean * state["trust"], alpha=group["lr"] / state["step"])


class WrappingLamb(Lamb):
    keep = Quantised


class Nesting:
    """Saves its state in another form than it keeps, as bitsandbytes does."""

    def state_dict(self):
        saved = super().state_dict()
        return saved | {"state": {key: {"nested": dict(state)} for key, state in saved["state"].items()}}

    def load_state_dict(self, saved):
        super().load_state_dict(saved | {"state": {}})
        listed = [p for group in self.param_groups for p in group["params"]]
        self.state.update({listed[key]: dict(state["nested"]) for key, state in saved["state"].items()})


class NestingLamb(Nesting, Lamb):
    pass


class NestingAdamW(Nesting, AdamW):
    pass


class ByDimensions(Lamb):
    """Like Shampoo, which has a factor for each dimension, it treats a scalar unlike a vector of one."""

    def step(self, closure=None):
        super().step()
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p.data.mul_(1 - p.dim() / 100)


class Prodigy(torch.optim.Optimizer):
    """Its rate depends on a sum over all parameters."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        used = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        total = sum(p.grad.abs().sum() for p in used)
        for p in used:
            p.sub_(p.grad / total)


class NormalAveraging(Averaging):
    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p.grad = p.grad / p.grad.norm()
        super().step()


class Several:
    """One stock optimizer for each group."""

    def __init__(self, optimizers):
        self.optimizers = optimizers

    @property
    def param_groups(self):
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self):
        return {p: state for each in self.optimizers for p, state in each.state.items()}

    def step(self):
        for each in self.optimizers:
            each.step()


class Mixed(Pair):
    """Muon for one matrix, Adafactor for the other and the kernel, and AdamW for the rest."""

    GROUPS = (
        (Muon, [WEIGHT], {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"}),
        (Adafactor, [KERNEL, OTHER_WEIGHT], {}),
        (AdamW, [GAIN, BIAS, 5], {}),
    )

    def __init__(self, dtype=torch.float32, wrapping=(), groups=GROUPS, **options):
        self.model = wrap(Layers().to(dtype), **{"bucket_cap_mb": 1e-3} | dict(wrapping))
        self.mine = list(self.model.parameters())
        self.theirs = [nn.Parameter(p.detach().float().clone()) for p in Layers().to(dtype).parameters()]
        named = [
            {"params": [self.mine[i] for i in some]} | more | ({} if kind is AdamW else {"optimizer": kind})
            for kind, some, more in groups
        ]
        shared = {"lr": 0.01, "weight_decay": 0.05}
        self.ours = DistributedOptimizer(self.model, AdamW, named, eps=1e-6, **shared, **options)
        self.stock = Several(
            [
                kind(
                    [self.theirs[i] for i in some], **shared | more | ({"eps": 1e-6} if kind is AdamW else {})
                )
                for kind, some, more in groups
            ]
        )
        self.kept, self.count = ({}, {}), 0


def setups():
    for strategy in STRATEGIES:
        collectives = available(SHARDED) if WIDE or not strategy else available(SHARDED)[:1]
        for number, collective in enumerate(collectives):
            wrapping = collective | {"sharding_strategy": strategy}
            wrapping |= {"shard_group_size": 2} if strategy and ranks() == 4 else {}
            for narrow in (False, True) if WIDE else (number % 2 == (strategy is None),):
                more = {"accumulate_allreduce_grads_in_fp32": True} if narrow else {}
                yield {"wrapping": wrapping | more} | (BF16 if narrow else {})


def check_one_clip_and_one_skip(setup):
    pair = Mixed(loss_scale=8, **setup)
    for step in range(5):
        pair.clear()
        with torch.no_grad():
            for parameters in (pair.mine, pair.theirs) if step == 1 and "dtype" not in setup else ():
                parameters[WEIGHT][::2] = 0.5
        pair.backward(unused=[OTHER_WEIGHT] * (step in (0, 3)))
        if step == 2:
            (pair.mine[BIAS].sum() * (float("nan") if rank() == 0 else 0)).backward()
        else:
            norm = pair.ours.clip_grad_norm_(1e9 if step else 16)
            torch.testing.assert_close(norm, torch.nn.utils.get_total_norm(gradients(pair)))
            nn.utils.clip_grad_norm_(pair.theirs, 1e9 if step else 16)
            pair.stock.step()
        pair.ours.step()
        assert pair.ours.last_step.skipped == (step == 2)
    pair.check(str(setup))


def gradients(pair):
    return [p.grad for p in pair.theirs if p.grad is not None]


def check_classes():
    for kind in (Lamb, Counting, NormalAveraging, ByDimensions):
        pair = Pair(kind, **BF16 if kind is Lamb else {})
        for method in ("train", "eval", "train"):
            if kind is NormalAveraging:
                pair.both(lambda o, ps, kept, method=method: getattr(o, method)())
            if method == "train":
                pair.step(unused=[KERNEL])
                pair.step()
        pair.check(kind.__name__)
    model = wrap(Stack())
    with pytest.raises(UsageError, match=r"Prodigy cannot be sharded.*sum over all"):
        DistributedOptimizer(model, AdamW, [{"params": model.parameters(), "optimizer": Prodigy}], lr=1)
    with pytest.warns(UserWarning, match="only a note"):
        DistributedOptimizer(model, AdamW, [{"params": model.parameters(), "optimizer": "muon"}])


def check_what_a_group_inherits():
    for named in (partial(Adafactor, lr=0.5, weight_decay=0), lambda params: Adafactor(params, lr=0.5)):
        pair = Mixed(groups=[(AdamW, [GAIN, BIAS, 5], {})])
        pair.ours.add_param_group({"params": pair.mine[WEIGHT], "optimizer": named})
        pair.stock.optimizers.append(named([pair.theirs[WEIGHT]]))
        pair.step()
        pair.check("a function's own settings")
    assert "Adafactor" in pair.ours.describe()


def check_cycled_momentum():
    """Schedulers write one key to all groups, which only some classes would read."""
    model = wrap(Layers())
    weight, *rest = model.parameters()
    for default, named in ((AdamW, SGD), (SGD, AdamW)):
        ours = DistributedOptimizer(model, default, [{"params": weight, "optimizer": named}], lr=0.1)
        with pytest.raises(ValueError, match="cycle_momentum"):
            OneCycleLR(ours, 0.1, total_steps=9)
        ours.add_param_group({"params": rest})
        assert ours.param_groups[1].keys() >= default(rest).defaults.keys()
    ours = DistributedOptimizer(model, AdamW, [{"params": weight, "optimizer": Adam}, {"params": rest}])
    OneCycleLR(ours, 0.1, total_steps=9)
    assert [group["betas"][0] for group in ours.param_groups] == [0.95] * 2


def check_a_stock_optimizers_nested_state(folder):
    for kind, shard in ((NestingLamb, True), (NestingAdamW, True), (NestingLamb, False)):
        pair, plain = Pair(partial(kind), shard=shard), Layers()
        for parameter, theirs in zip(plain.parameters(), pair.theirs, strict=True):
            parameter.data = theirs.data
        pair.step()
        saver = kind(plain.parameters(), lr=0.01)
        saver.load_state_dict(copy.deepcopy(pair.stock.state_dict()))
        gradslab.save_checkpoint(
            place := folder / f"{ranks()}{kind.__name__}{shard}", plain, saver, iteration=1
        )
        gradslab.load_checkpoint(place, pair.model, pair.ours)
        pair.step()
        pair.ours.load_state_dict(pair.stock.state_dict())
        pair.step()
        pair.check(kind.__name__)


def edit_state(o, ps, kept):
    o.state[ps[WEIGHT]]["momentum_buffer"][2:5] = 0
    factored = o.state[ps[OTHER_WEIGHT]]
    factored["row_var"][3] = 2
    factored["col_var"] = factored["col_var"] * 2
    assert float(factored["step"]) == 3
    factored["step"].fill_(10)
    o.state[ps[KERNEL]]["row_var"] = torch.ones(4, 3, 3, 1, device=device())


def check_edits():
    pair = Mixed(**BF16, wrapping={"accumulate_allreduce_grads_in_fp32": True})
    for _ in range(3):
        pair.step()
    pair.both(edit_state)
    pair.step()
    pair.check("edited")
    assert float(pair.ours.state[pair.mine[OTHER_WEIGHT]]["step"]) == 11
    if ranks() > 1:
        with pytest.raises(UsageError, match=r"row_var of layers\.1\.weight is sharded"):
            (factor := pair.ours.state[pair.mine[OTHER_WEIGHT]]["row_var"]).div_(factor.norm())

    # To another class, which starts afresh from the master; and to a new group of the same.
    muon, adafactor, adamw = pair.stock.optimizers
    groups = pair.ours.param_groups
    groups[2]["params"].append(groups[0]["params"].pop())
    adamw.param_groups[0]["params"].append(muon.param_groups[0]["params"].pop())
    pair.ours.add_param_group({"params": groups[1]["params"].pop(), "optimizer": Adafactor, "lr": 0.1})
    moved = adafactor.param_groups[0]["params"].pop()
    pair.stock.optimizers.append(Adafactor([moved], lr=0.1, weight_decay=0.05))
    pair.stock.optimizers[-1].state[moved] = adafactor.state.pop(moved)
    muon.state.clear()
    pair.step()
    pair.check("moved")

    del pair.ours.state[pair.mine[KERNEL]]["row_var"]
    with pytest.raises(GradslabError if ranks() > 1 else AssertionError, match="row_var"):
        pair.step()


def check_state_dicts():
    pair = Mixed(**BF16, wrapping={"accumulate_allreduce_grads_in_fp32": True})
    pair.step()
    for take in (pair.ours.state_dict, pair.ours.full_state_dict):
        torch.save(take(), file := io.BytesIO())
        pair.ours.state.clear()
        pair.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        pair.both(lambda o, ps, kept: o.state[ps[KERNEL]]["row_var"][1].mul_(2))
        pair.step()
        pair.check(take.__name__)
    whole = pair.ours.full_state_dict()
    pair.ours.consolidate_state_dict(to=ranks() - 1)
    if rank() == ranks() - 1:
        torch.testing.assert_close(pair.ours.state_dict()["state"], whole["state"])
    whole["param_groups"][0]["optimizer_class"] = "Lion"
    with pytest.raises(UsageError, match="group 0 is Lion's"):
        pair.ours.load_state_dict(whole)


def check_built():
    for kind in (AdamW, Adafactor, Counting):
        pair = Pair(kind)
        pair.model = wrap(Layers())
        pair.mine = list(pair.model.parameters())
        built = kind([{"params": pair.mine[:3]}, {"params": pair.mine[3:], "lr": 0.1}], lr=0.01)
        pair.stock = kind([{"params": pair.theirs[:3]}, {"params": pair.theirs[3:], "lr": 0.1}], lr=0.01)
        schedulers, calls = [ExponentialLR(each, 0.5) for each in (built, pair.stock)], []
        with pair.model.no_sync():
            for optimizer, parameters in ((built, pair.mine), (pair.stock, pair.theirs)):
                for parameter in parameters:
                    parameter.grad = parameter.detach().cos()
                optimizer.step()
        built.register_step_post_hook(lambda *ignored, calls=calls: calls.append(None))
        pair.clear()
        pair.ours = DistributedOptimizer(pair.model, built)
        for _ in range(2):
            pair.step()
            for scheduler in schedulers:
                scheduler.step()
        pair.check(kind.__name__)
        assert len(calls) == 2 and not built.state
        for use in (built.state_dict, partial(DistributedOptimizer, pair.model, built)):
            with pytest.raises(UsageError, match="has taken over"):
                use()
    with pytest.raises(UsageError, match="Leave out lr"):
        DistributedOptimizer(pair.model, SGD(pair.mine), lr=1)
    with pytest.raises(UsageError, match="own list of the parameters"):
        DistributedOptimizer(pair.model, OwnList(pair.mine, lr=1))
    with pytest.raises(UsageError, match="filled the group with its own settings"):
        DistributedOptimizer(pair.model, AdamW([{"params": pair.mine, "optimizer": Adafactor}]))
    wrapper = object.__new__(Lamb)
    wrapper.param_groups = SGD(pair.mine).param_groups
    with pytest.raises(UsageError, match="has not run Optimizer"):
        DistributedOptimizer(pair.model, wrapper)


def check_join():
    pair = Mixed(groups=[(Adafactor, [KERNEL, WEIGHT], {}), (AdamW, [GAIN, BIAS, 5], {})])
    with pair.model.join():
        for step in range(3 if rank() == 1 else 1):
            if step == 1:
                pair.ours.add_param_group({"params": pair.mine[OTHER_WEIGHT], "optimizer": Adafactor})
                pair.stock.optimizers.append(Adafactor([pair.theirs[OTHER_WEIGHT]], 0.01, weight_decay=0.05))
            pair.clear()
            pair.backward(source=1)
            pair.ours.step(), pair.stock.step()
    pair.model.check_replicas()
    for mine, theirs in zip(pair.mine, pair.theirs, strict=True) if rank() == 1 else ():
        torch.testing.assert_close(mine, theirs)
    with pytest.raises(ReplicaError, match="new class"), pair.model.join():
        if rank() == 0:
            pair.ours.param_groups[0]["optimizer"] = partial(Rule, rule=lambda p, group, step: p.grad, lr=1)
            pair.step()


def check_balance():
    model = wrap(nn.Sequential(nn.Embedding(500, 8), Stack(depth=2 * ranks())).to(device()))
    matrices = [layer.weight for layer in model.module[1].layers]
    groups = [{"params": matrices, "optimizer": Muon}, {"params": model.module[0].weight}]
    lengths = [extent.length for extent in DistributedOptimizer(model, AdamW, groups).extents().values()]
    assert sorted(lengths[:-1]) == [0] * (len(matrices) - 2) + [64, 64]


def check_checkpoints(folder, saved_before):
    """Goes on from the checkpoint of another rank count, and leaves its own."""
    groups = [(Muon, [WEIGHT], {}), (Adafactor, [KERNEL], {}), (WrappingLamb, [OTHER_WEIGHT], {})]
    groups += [(AdamW, [GAIN, BIAS, 5], {})]
    wrapping = {
        "accumulate_allreduce_grads_in_fp32": True,
        "sharding_strategy": STRATEGIES[-1 - saved_before % len(STRATEGIES)],
    }
    pair = Mixed(groups=groups, **BF16, wrapping=wrapping)
    for _ in range(saved_before):
        pair.clear()
        pair.backward()
        pair.stock.step()
    if saved_before:
        gradslab.load_checkpoint(folder, pair.model, pair.ours)
        pair.check("loaded")
        assert pair.ours.state[pair.mine[OTHER_WEIGHT]]["step"] == saved_before
    pair.step()
    pair.check("resumed")
    gradslab.save_checkpoint(folder, pair.model, pair.ours, iteration=saved_before + 1)
    other = Mixed(groups=[(Adafactor, [WEIGHT], {}), *groups[1:]], **BF16, wrapping=wrapping)
    with pytest.raises(UsageError, match="state of Muon for group 0, not Adafactor"):
        gradslab.load_checkpoint(folder, other.model, other.ours)


def check_no_waits():
    """The first step has no state to restore, and so must know whether it is skipped."""
    cases = [(strategy, True) for strategy in STRATEGIES] + [(None, False)]
    for number, (strategy, shard) in enumerate(cases):
        groups = [
            ((muon.Muon, Muon)[number % 2], [WEIGHT, OTHER_WEIGHT], {}),
            (AdamW, [KERNEL, GAIN, BIAS, 5], {}),
        ]
        pair = Mixed(groups=groups, wrapping={"sharding_strategy": strategy}, shard=shard)
        for step in range(4):
            pair.clear()
            pair.backward(times=float("inf") if step == 2 else 1)
            with simdev.lagging(), simdev.count() as counts:
                pair.ours.clip_grad_norm_(1e9)
                pair.ours.step()
            assert step == 1 or bool(counts.waits) == (step == 0), counts.waits
            if step != 2:
                pair.stock.step()
        pair.check(f"{strategy}, {shard}")


def check_all(folder, saved_before):
    torch.serialization.add_safe_globals([Quantised])
    wholes._CPU_ROUND = wholes.DEVICE_BATCH = 100
    check_checkpoints(folder, saved_before)
    for setup in setups() if ranks() > 1 else [{}]:
        check_one_clip_and_one_skip(setup)
    check_classes()
    check_edits()
    check_state_dicts()
    check_built()
    check_what_a_group_inherits()
    check_cycled_momentum()
    check_a_stock_optimizers_nested_state(folder)
    if ranks() > 1:
        check_join()
        check_balance()
    if device() == "sim":
        check_no_waits()


def test_any_optimizer_gives_the_plain_result(tmp_path):
    for number, (size, where) in enumerate([(3, "cpu"), (2, "sim"), (1, "cpu"), *[(4, "cpu")] * WIDE]):
        run_ranks(size, check_all, tmp_path, number, device=where)
