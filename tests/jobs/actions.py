"""What a random job does next. Each action draws alike on all ranks, and is applied to both sides."""

from collections import defaultdict

import pytest
import torch

import gradslab
from tests.core.support import device
from tests.jobs.sides import slope


def _uses(job, may_skip=False):
    share = job.draw.choice([1, 1, 0.5])
    used = [[index for index in job.indices if job.draw.random() < share] for _ in range(job.size)]
    return [None if may_skip and job.chance(0.3) else each for each in used]


def _backward(job, used, **options):
    seed = job.next_number()
    for side in job.sides:
        side.backward(seed, used, **options)


def _clip(job, finite=True):
    limit, order = job.draw.choice([0.3, 1.0, 100.0]), job.draw.choice([2.0, 2.0, 1.0, float("inf")])
    if any(parameter.numel() == 0 for parameter in job.plain.module):
        order = 2.0  # torch has no largest element of nothing
    expected, *found = (float(side.clip(limit, order)) for side in job.sides)
    assert not finite or all(norm == pytest.approx(expected, rel=1e-4, abs=1e-6) for norm in found)


def _clear(job):
    way = job.draw.choice(["none", "none", "zero", "buffer"])
    for side in job.sides:
        if way == "buffer" and side is job.live:
            side.model.zero_grad_buffer()
        else:
            side.module.zero_grad(set_to_none=way != "zero")


def _assign_gradient(job):
    index, seed = job.draw.choice(job.indices), job.next_number()
    if job.plain.module[index].requires_grad:
        for side in job.sides:
            parameter = side.module[index]
            parameter.grad = slope(seed, 0, index, parameter.shape).to(parameter.dtype)


def _compare_gradients(job):
    if job.live is not None:
        if not job.live.stock:
            job.live.optimizer.gather_gradients()
        for found, expected in zip(job.live.module, job.plain.module, strict=True):
            assert (found.grad is None) == (expected.grad is None)
            if expected.grad is not None:
                torch.testing.assert_close(found.grad.float(), expected.grad, rtol=1e-4, atol=1e-4)


def step(job):
    for _ in range(job.draw.choice([0, 0, 1, 2])):
        _backward(job, _uses(job, may_skip=True), sync=False)
    _backward(job, _uses(job))
    unscaled = job.recipe.loss_scale is None
    may_assign = unscaled and job.ranks_may_differ
    for _ in range(job.draw.choice([0, 1, 1, 2, 3])):
        change = job.draw.choice(["clip", "clip", "scale", "backward", "local backward", "assign", "read"])
        if change == "clip":
            _clip(job)
        elif change == "scale":
            for side in job.sides:
                side.scale(0.75)
        elif change == "backward":
            _backward(job, _uses(job))
        elif change == "local backward" and job.distributed and job.ranks_may_differ:
            _backward(job, _uses(job, may_skip=True), sync=False)
            may_assign &= not job.strategy  # every backward reduces, so some ranks would assign before it
        elif change == "assign" and may_assign:
            _assign_gradient(job)
        elif change == "read" and unscaled:
            _compare_gradients(job)
    for side in job.sides:
        side.step()
    if unscaled and job.chance(0.15):
        _compare_gradients(job)
    if not (unscaled and job.chance(0.2)):
        _clear(job)


def skipped_step(job):
    trained = [index for group in job.plain.groups() for index in group]
    if not job.distributed or not any(p.numel() and p.requires_grad for p in job.plain.select(trained)):
        return
    culprit = job.draw.randrange(job.size)
    _backward(job, [job.indices] * job.size, poisoned=culprit)
    if job.chance(0.5):
        _clip(job, finite=False)
    if job.live is not None:
        job.live.optimizer.step()
        assert job.live.optimizer.last_step.skipped
    for side in job.sides:
        side.module.zero_grad()


def uneven_epoch(job):
    lengths = [job.draw.randint(1, 3) for _ in range(job.size)]
    batches = [
        (
            job.next_number(),
            [each if n < length else None for each, length in zip(_uses(job), lengths, strict=True)],
        )
        for n in range(max(lengths))
    ]
    clips = job.chance(0.5)

    def epoch(side, count):
        for seed, used in batches[:count]:
            side.module.zero_grad()
            side.backward(seed, used)
            if clips:
                side.clip(1.0, 2.0)
            side.step()

    epoch(job.plain, len(batches))
    if job.live is not None:
        with job.live.model.join():
            epoch(job.live, lengths[job.live.rank])
    for side in job.sides:
        side.module.zero_grad()


def edit_weight(job):
    index = job.draw.choice(job.indices)
    way = job.draw.choice(["in place", "through data", "new data", "kept data", "load", "rows"])
    if way == "rows" and job.reuses and index not in job.recipe.curved:
        way = "through data"  # the neighbours of an edited element would lose their low bits
    # Edits that leave a 16-bit weight as the last step left it are none. So trained values change sign,
    # and those of an earlier edit, which are multiples of 1/8, do not change it back.
    old = job.plain.module[index].detach()
    values = torch.where((old > 0) == (old * 8 == (old * 8).round()), 1.5, -1.5)
    values += slope(job.next_number(), 0, index, values.shape)
    for side in job.sides:
        parameter = side.module[index]
        new = torch.empty_like(parameter).copy_(values).detach()
        if way == "rows" and parameter.dim():
            parameter.data[::2] = new[::2]
        elif way == "through data":
            parameter.data.copy_(new)
        elif way in ("new data", "kept data"):
            job.kept += [(parameter.data, new)] * (way == "kept data")
            parameter.data = new
        elif way == "load":
            side.module.load_state_dict({str(index): new}, strict=False)
        else:
            with torch.no_grad():
                parameter.copy_(new)


def evaluate_alone_and_edit(job):
    """One rank falls behind, and must still see the weights from before the others' edit."""
    seed, slow = job.next_number(), job.draw.randrange(job.size)
    used = job.draw.sample(sorted(job.recipe.curved), len(job.recipe.curved))
    if job.live is not None and job.live.rank == slow:
        with torch.no_grad():
            found, expected = (side.module(seed, 0, used) for side in (job.live, job.plain))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)
    edit_weight(job)
    step(job)


def edit_settings(job):
    number = job.draw.randrange(len(job.plain.groups()))
    key, value = job.draw.choice(
        [("lr", 0.02), ("lr", 0.005), ("lr", 0.0), ("weight_decay", 0.2), ("maximize", True)]
    )
    for side in job.sides:
        if key in (group := side.optimizer.param_groups[number]):
            group[key] = value


def edit_groups(job):
    groups = job.plain.groups()
    held = [index for group in groups for index in group]
    spare = [index for index in job.indices if index not in held + job.recipe.second]
    way = job.draw.choice(["append", "add", "move", "reverse", "remove", "new list"])
    source, target = job.draw.randrange(len(groups)), job.draw.randrange(len(groups))
    for side in job.sides:
        optimizer, lists = side.optimizer, [group["params"] for group in side.optimizer.param_groups]
        if way == "append" and spare:
            lists[target].append(side.module[spare[0]].requires_grad_())
        elif way == "add" and spare:
            optimizer.add_param_group({"params": [side.module[spare[0]].requires_grad_()], "lr": 0.015})
        elif way == "move" and len(lists[source]) > 1:
            lists[target].append(lists[source].pop(0))
        elif way == "reverse":
            lists[source].reverse()
        elif way == "remove" and len(lists[source]) > 1 and groups[source][-1] in job.recipe.curved:
            optimizer.state.pop(lists[source].pop(), None)
        elif way == "new list":
            optimizer.param_groups = [dict(group) for group in reversed(optimizer.param_groups)]
    if job.plain.groups() != groups:
        job.saved.clear()  # those have other groups


def edit_state(job):
    index = job.draw.choice(job.draw.choice(job.plain.groups()))
    way = job.draw.choice(["rows", "halve", "assign", "delete", "clear", "new"])
    shape = job.plain.module[index].shape
    keys = [
        key
        for key, value in job.plain.optimizer.state.get(job.plain.module[index], {}).items()
        if key not in ("step", "mu_product") and torch.is_tensor(value) and value.shape == shape
    ]
    for side in job.sides:
        state, parameter = side.optimizer.state, side.module[index]
        if way == "rows" and keys and shape:
            state[parameter][keys[0]][::2] = 0
        elif way == "halve" and keys:
            state[parameter][keys[0]].mul_(0.5)
        elif way == "assign" and keys:
            state[parameter][keys[0]] = torch.full_like(parameter, 0.25, dtype=torch.float32).detach()
        elif way == "delete" and keys and index in job.recipe.curved:
            del state[parameter]
        elif way == "clear" and job.all_fp32:
            state.clear()
        elif way == "new" and job.all_fp32:
            side.optimizer.state = defaultdict(dict)


def reload_state(job):
    way = job.draw.choice(["own", "whole", "plain"])
    if (live := job.live) is not None:
        if way == "plain" and job.all_fp32:
            state = job.plain.snapshot()[1]
            for group, own in zip(state["param_groups"], live.optimizer.param_groups, strict=True):
                group["foreach"] = own["foreach"]
        else:
            state = live.whole_state() if way == "whole" else live.optimizer.state_dict()
        live.optimizer.load_state_dict(state)


def save(job):
    iteration, asynchronous, keep_last = job.next_number(), job.chance(0.3), job.draw.choice([None, None, 2])
    job.saved[iteration] = job.plain.snapshot()
    job.saved = dict(list(job.saved.items())[-(keep_last or 0) :])
    if job.live is not None:
        job.saving = job.live.save(job.folder, iteration, asynchronous=asynchronous, keep_last=keep_last)


def rewind(job):
    if job.saved:
        iteration = job.draw.choice(list(job.saved))
        job.plain.restore(job.saved[iteration])
        if job.live is not None:
            assert job.live.load(job.folder, iteration).iteration == iteration
        for side in job.sides:
            side.module.zero_grad()


def part_ways(job):
    """One rank alone changes something. Every rank must hear of it by the next save, which writes nothing."""
    way, culprit = job.draw.choice(["weight", "rate"]), job.draw.randrange(job.size)
    held = [index for index in job.plain.groups()[0] if job.plain.module[index].numel()]
    steps, seed = job.draw.choice([0, 1]) * (device() == "cpu"), job.next_number()
    if job.strategy == "optim_grads_params" and not steps:
        way = "rate"  # a lone edit of a sharded weight beside a save is a stall, which takes seconds to name
    if (live := job.live) is None or job.size == 1 or not held:
        return
    if live.rank == culprit and way == "weight":
        with torch.no_grad():
            live.module[held[0]].add_(1)
    elif live.rank == culprit:
        live.optimizer.param_groups[0]["lr"] += 0.5
    with pytest.raises(gradslab.ReplicaError, match=rf"\b{culprit}\b"):
        for _ in range(steps):  # on a device the ranks hear of it at different calls
            live.backward(seed, [job.indices] * job.size)
            live.step()
        live.save(job.folder, seed)
    assert not (job.folder / f"iter_{seed:07}").exists()


WEIGHTED = {
    step: 10,
    skipped_step: 1,
    uneven_epoch: 1.5,
    edit_weight: 2.5,
    evaluate_alone_and_edit: 1,
    edit_settings: 1,
    edit_groups: 2,
    edit_state: 2,
    reload_state: 1,
    save: 1,
    rewind: 1,
}
