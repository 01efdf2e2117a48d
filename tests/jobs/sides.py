"""The two sides that a random job runs on: the ranks, and one plain process that plays them all."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

import gradslab
from tests.core.support import batch, device, wrap


def slope(seed, rank, index, shape):
    """Small multiples of 1/8, which every type holds and sums exactly."""
    return (batch(rank, 100 * seed + index, shape) * 4).round().clamp(-8, 8) / 8


class Bowl(nn.ParameterList):
    """Only `curved` weights affect their gradients, so that rounding the others changes nothing later."""

    __call__ = nn.Module.__call__

    def __init__(self, weights, curved):
        super().__init__(weight.clone() for weight in weights)
        self.curved = curved

    def forward(self, seed, rank, used):
        total = torch.zeros((), device=device(), requires_grad=True)
        for index in used:
            weight = self[index].float()
            total = total + (weight * slope(seed, rank, index, weight.shape)).sum()
            if index in self.curved:
                total = total + weight.square().sum() / 8
        return total * 1


@dataclass
class Recipe:
    """What stays the same for a job's whole life."""

    weights: list
    kind: type
    settings: dict
    second: list
    """The parameters of a second optimizer, which has no state."""
    loss_scale: object

    @property
    def curved(self):
        return {index for index, weight in enumerate(self.weights) if weight.dtype == torch.float32}


class Side:
    def select(self, indices):
        return [self.module[index] for index in indices]

    def groups(self):
        index_of = {id(parameter): index for index, parameter in enumerate(self.module)}
        return [[index_of[id(p)] for p in group["params"]] for group in self.optimizer.param_groups]

    def build(self, recipe, groups, make):
        lists = [{"params": self.select(group), "lr": 0.01 * (1 + n % 3)} for n, group in enumerate(groups)]
        self.optimizer = make(recipe.kind, lists, **recipe.settings)
        self.optimizers, self.clipper = [self.optimizer], self.optimizer
        if recipe.second:
            self.optimizers.append(make(torch.optim.SGD, self.select(recipe.second), lr=0.02))
            self.clipper = make(torch.optim.SGD, list(self.module), lr=0.02)

    def clipped(self):
        return [parameter for group in self.clipper.param_groups for parameter in group["params"]]

    def clip(self, limit, order):
        return nn.utils.clip_grad_norm_(self.clipped(), limit, order)

    def scale(self, factor):
        for parameter in self.clipped():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class Plain(Side):
    """In fp32, which stands for the masters of 16-bit weights."""

    def __init__(self, recipe, groups):
        self.module = Bowl([weight.float() for weight in recipe.weights], recipe.curved)
        self.build(recipe, groups, lambda kind, params, **more: kind(params, foreach=False, **more))
        self.size = None

    def backward(self, seed, used, sync=True, poisoned=None):
        """`used` has each rank's parameters, or None where it makes no pass."""
        for rank, indices in enumerate(used):
            if indices is not None:
                (self.module(seed, rank, indices) / self.size).backward()

    def snapshot(self):
        return copy.deepcopy((self.module.state_dict(), self.optimizer.state_dict()))

    def restore(self, snapshot):
        weights, state = copy.deepcopy(snapshot)
        self.module.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


class Live(Side):
    """One rank, for one life of the job."""

    def __init__(self, recipe, groups, trainable, group, rank, wrapping, distributing):
        self.module, self.group, self.rank = Bowl(recipe.weights, recipe.curved), group, rank
        for parameter, trains in zip(self.module, trainable, strict=True):
            parameter.requires_grad_(trains)
        self.model = wrap(self.module, process_group=group, **wrapping)
        self.stock = distributing is None

        def make(kind, params, **settings):
            if self.stock:
                return kind(params, **settings)
            options = distributing | {"loss_scale": recipe.loss_scale}
            if options.pop("built"):
                return gradslab.DistributedOptimizer(self.model, kind(params, **settings), **options)
            return gradslab.DistributedOptimizer(self.model, kind, params, **options, **settings)

        self.build(recipe, groups, make)

    def backward(self, seed, used, sync=True, poisoned=None):
        if used[self.rank] is not None:
            with nullcontext() if sync else self.model.no_sync():
                loss = self.model(seed, self.rank, used[self.rank]) * (
                    torch.nan if poisoned == self.rank else 1
                )
                (loss if self.stock else self.optimizer.scale_loss(loss)).backward()

    def clip(self, limit, order):
        return super().clip(limit, order) if self.stock else self.clipper.clip_grad_norm_(limit, order)

    def scale(self, factor):
        return super().scale(factor) if self.stock else self.clipper.scale_gradients(factor)

    def whole_state(self):
        return self.optimizer.state_dict() if self.stock else self.optimizer.full_state_dict()

    def save(self, folder, iteration, **options):
        return gradslab.save_checkpoint(
            folder, self.model, self.optimizer, iteration=iteration, process_group=self.group, **options
        )

    def load(self, folder, iteration=None):
        return gradslab.load_checkpoint(
            folder, self.model, self.optimizer, iteration=iteration, process_group=self.group
        )
