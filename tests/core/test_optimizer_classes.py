"""Optimizer classes that gradslab does not know, their methods and hooks, and the ways state is saved."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, AdamW

import gradslab
from gradslab import DistributedOptimizer, GradslabError, LossScale, ReplicaError, UsageError
from gradslab.shards import TORN
from tests.core.loops import plain
from tests.core.support import Stack, assert_same_weights, device, rank, ranks, set_mean_gradients, wrap
from tests.core.test_optimizer_edits import SETUPS, Pair
from tests.ranks import run_ranks


class Averaging(torch.optim.Optimizer):
    """Like a schedule-free one: it counts in its groups, and `eval()` shows the mean of the iterates."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0, "training": False})
        self.label = "averaging"

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            if not group["training"]:
                raise RuntimeError("call train() first")
            group["count"] += 1
            for p in (p for p in group["params"] if p.requires_grad and p.grad is not None):
                p.data = p.data - group["lr"] * p.grad
                self.state[p].setdefault("other", p.clone()).lerp_(p, 1 / group["count"])

    @torch.no_grad()
    def train(self, mode=True):
        for group in (group for group in self.param_groups if group["training"] != mode):
            group["training"] = mode
            for p, state in self.state.items():
                state["other"], p.data = p.clone(), state["other"]

    def eval(self):
        self.train(False)

    def ascend(self):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p.data.add_(p.grad)

    def normalize(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            p.data.div_(p.data.norm())


class Rule(torch.optim.Optimizer):
    """Gradient descent along `rule(p, group, step)`."""

    def __init__(self, params, rule, **settings):
        super().__init__(params, settings)
        self.rule = rule

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                self.state[p]["step"] = self.state[p].get("step", 0) + 1
                p.sub_(self.rule(p, group, self.state[p]["step"]), alpha=group["lr"])


class Counting(SGD):
    """Keeps a count of its own, and saves it."""

    calls = 0

    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["lr"] = 0.01 / self.calls
        super().step()

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.calls = state_dict["calls"]


class OwnList(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.mine = list(self.param_groups[0]["params"])

    def step(self, closure=None):
        for p in (p for p in self.mine if p.grad is not None):
            p.data.sub_(p.grad)


def unit(p):
    return p.grad / p.grad.norm()


def check_methods():
    for setup in SETUPS:
        pair = Pair(Averaging, **setup)
        for method in ("train", "train", "eval"):
            pair.both(lambda o, ps, kept, method=method: getattr(o, method)())
            if method == "train":
                pair.step()
                pair.step(unused=[0, 2])
            pair.check(f"{setup}, {method}")
        assert pair.ours.param_groups[0]["count"] == 4
        pair.ours.train(), pair.stock.train()
        pair.check()
        with pytest.raises(UsageError, match=r"Averaging\.ascend\(\) uses the gradients"):
            pair.ours.ascend()
    pair.ours.label = "mine"
    assert pair.ours.label == "mine" and "label" not in vars(pair.ours)
    assert not any(hasattr(Pair(AdamW).ours, name) for name in ("train", "eval", "grad_scale"))
    with pytest.raises(UsageError, match=r"normalize\(\) .* not elementwise"):
        Pair(Averaging).ours.normalize()
    if ranks() > 1:
        pair = Pair(Averaging)
        with torch.no_grad():
            pair.mine[2].add_(rank())
        with pytest.raises(ReplicaError, match=r"layers\.0\.weight"):
            pair.ours.train()


def check_proof():
    model = wrap(Stack())
    next(model.parameters()).slow = True
    rules = [
        lambda p, group, step: p.grad + 1e-4 * p * (p.ndim > 1),
        lambda p, group, step: p.grad / max(1, p.grad.norm() / 1e4),
        lambda p, group, step: p.grad / max(1, p.grad.norm() / 1e12),
        lambda p, group, step: p.grad / p.shape[-1],
        lambda p, group, step: p.grad * (0.5 if hasattr(p, "slow") else 1),
    ]
    by_setting = partial(Rule, rule=lambda p, group, step: unit(p) if group["unit"] else p.grad, unit=False)
    for kind in (Adafactor, Counting, by_setting, *(partial(Rule, rule=rule) for rule in rules)):
        optimizer = DistributedOptimizer(model, kind, [{"params": model.parameters(), "unit": True}], lr=0.0)
        assert ("whole parameters" in optimizer.describe()) == (ranks() > 1)
    with pytest.raises(UsageError, match=r"moved no weight.*shard=False"):
        DistributedOptimizer(model, partial(Rule, rule=lambda p, group, step: p.grad * 0), lr=0.0)
    with pytest.raises(UsageError, match="OwnList keeps its own list"):
        DistributedOptimizer(model, OwnList, shard=False, lr=0.1)

    later = partial(Rule, rule=lambda p, group, step: unit(p) if step > 1000 else p.grad)
    for kind, edit in (
        (by_setting, lambda o: o.param_groups[0].update(unit=True)),
        (later, lambda o: [state.update(step=1000) for state in o.state.values()]),
    ):
        pair, drawn = Pair(kind), torch.get_rng_state()
        pair.step()
        edit(pair.ours)
        with pytest.raises(UsageError, match="not elementwise"):
            pair.step()
        assert torch.equal(drawn, torch.get_rng_state())
        for mine, theirs in zip(pair.mine, pair.theirs, strict=True):
            torch.testing.assert_close(mine, theirs)


def check_own_state():
    first, second = (Pair(Counting, dtype=torch.bfloat16, shard=False, reuse_fp32_param=True) for _ in "ab")
    for _ in range(3):
        first.step()
    first.check()
    second.ours.load_state_dict(first.ours.state_dict())
    assert second.ours.calls == 3


def check_hooks(folder):
    pair, calls = Pair(AdamW), []
    optimizer = pair.ours
    optimizer.register_step_pre_hook(lambda o, args, kwargs: calls.append("before step"))
    optimizer.register_step_post_hook(lambda o, args, kwargs: calls.append("after step"))
    optimizer.register_state_dict_pre_hook(lambda o: calls.append("before save"))
    optimizer.register_state_dict_post_hook(lambda o, saved: saved | {"epoch": 7})
    optimizer.register_load_state_dict_pre_hook(lambda o, saved: calls.append(saved.pop("epoch")))
    optimizer.register_load_state_dict_post_hook(lambda o: calls.append("after load"))
    pair.step()
    assert calls == ["before step", "after step"]
    for take in (optimizer.state_dict, optimizer.full_state_dict):
        calls.clear()
        optimizer.load_state_dict(saved := take())
        assert calls == ["before save", 7, "after load"] and saved["epoch"] == 7
    gradslab.save_checkpoint(folder, pair.model, optimizer, iteration=1)
    optimizer.state.clear()
    calls.clear()
    gradslab.load_checkpoint(folder, pair.model, optimizer)
    assert [call for call in calls if call != "before save"] == [7, "after load"], calls
    pair.step()
    pair.check()


def check_failed_loads():
    for shard in (True, False):
        pair = Pair(AdamW, shard=shard, loss_scale=LossScale(4))
        pair.step()
        old = copy.deepcopy(pair.ours.full_state_dict())
        old["param_groups"][0]["lr"] = 5
        pair.step()
        for damage in (
            lambda saved: saved.pop("state"),
            lambda saved: saved["param_groups"][0]["params"].pop(),
            lambda saved: saved["state"][5].update(exp_avg=torch.zeros(5)),
            lambda saved: saved["state"][5].update(exp_avg=torch.zeros(12, device="meta")),
            lambda saved: saved["state"].update({5: 0}),
            lambda saved: saved["gradslab"].pop("clean_steps"),
        ):
            damage(saved := copy.deepcopy(old))
            with pytest.raises(UsageError):
                pair.ours.load_state_dict(saved)
        pair.step()
        pair.check()


def check_saving_from_one_rank():
    pair = Pair(AdamW)
    pair.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        pair.ours.consolidate_state_dict(to=1)
        if rank() == 1:
            whole, want = pair.ours.state_dict()["state"], pair.stock.state_dict()["state"]
            torch.testing.assert_close(whole, want, check_device=False)
        pair.step()
        assert pair.ours.state_dict()["gradslab"]["extents"]
        pair.step()
    if rank() == 0:
        pair.ours.state_dict()
    with pytest.warns(UserWarning, match="consolidate_state_dict"):
        pair.step()
    with pytest.raises(UsageError, match="Name the same rank"):
        pair.ours.consolidate_state_dict(to=rank())


def check_local_steps():
    model, expected = wrap(Stack()), Stack()
    optimizer = DistributedOptimizer(model, AdamW, shard=False, lr=0.01)
    stock = AdamW(expected.parameters(), lr=0.01)
    for step in range(2 + rank()):
        with model.no_sync():
            plain(model, rank(), step), plain(expected, rank(), step)
            optimizer.clip_grad_norm_(0.01), nn.utils.clip_grad_norm_(expected.parameters(), 0.01)
            for each in (optimizer, stock):
                each.step()
                each.zero_grad()
    assert_same_weights(model, expected)
    for options, says in (({}, "for local steps"), ({"shard": False, "loss_scale": LossScale()}, "fixed")):
        model = wrap(Stack())
        optimizer = DistributedOptimizer(model, AdamW, **options)
        with model.no_sync(), pytest.raises(GradslabError, match=f"no_sync.*{says}"):
            plain(model, rank(), 0)
            optimizer.step()


def check_built_before_wrapping():
    module, expected, wrappers = Stack(), Stack(), []
    optimizer = DistributedOptimizer(module.layers[1:], AdamW, shard=False, lr=0.01)
    stock = AdamW(expected.layers[1:].parameters(), lr=0.01)
    for step in range(3):
        if step == 0:
            plain(module, 0, 0), plain(expected, 0, 0)
        else:
            wrappers += [wrap(module, sync="manual")] if step == 1 else []
            plain(wrappers[0], rank(), step)
            set_mean_gradients(expected, lambda m, r, step=step: plain(m, r, step))
        optimizer.step(), stock.step()
        module.zero_grad(), expected.zero_grad()
    assert_same_weights(module, expected)


def check_edits_on_one_rank():
    for edit, says in (
        (lambda o, saved: o.param_groups[0].update(lr=1), "lr for"),
        (lambda o, saved: o.load_state_dict(saved), r"optimizer\.state for.*rank 0: 'edited or loaded'"),
        (lambda o, saved: o.state[o.param_groups[0]["params"][2]]["exp_avg"].zero_(), r"optimizer\.state"),
    ):
        pair = Pair(AdamW)
        saved = pair.ours.full_state_dict()
        pair.step()
        if rank() == 0:
            edit(pair.ours, saved)
        with pytest.raises(ReplicaError, match=says):
            for _ in range(1 if device() == "cpu" else 2):  # a step on a device does not wait for the others
                pair.step()


def check_interrupted_step():
    def rule(p, group, step):
        if group["fails"] and p.is_leaf and p.shape == (12, 12) and p.abs().max() < 1:
            raise KeyboardInterrupt
        return p.grad

    pair = Pair(partial(Rule, rule=rule, fails=True), shard=False)
    with pytest.raises(KeyboardInterrupt):
        pair.step()
    assert pair.ours.named_state().shared[TORN]
    with pytest.warns(UserWarning, match="halfway"):
        pair.ours.state_dict()


def check_all(folder):
    check_methods()
    check_proof()
    check_own_state()
    check_hooks(folder)
    check_failed_loads()
    check_built_before_wrapping()
    check_interrupted_step()
    if ranks() > 1:
        check_saving_from_one_rank()
        check_local_steps()
        check_edits_on_one_rank()


@pytest.mark.parametrize(("size", "where"), [(1, "cpu"), (3, "cpu"), (2, "sim")])
def test_classes_methods_hooks_and_saving(size, where, tmp_path):
    run_ranks(size, check_all, tmp_path, device=where)
