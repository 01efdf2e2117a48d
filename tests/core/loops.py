"""A catalogue of training loops. Each takes a model, wrapped or plain, a rank and a step."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradslab import unwrap_model
from tests.core.support import (
    batch,
    device,
    loss_of,
)


def no_sync(model):
    return getattr(model, "no_sync", nullcontext)()


def plain(model, rank, step):
    loss_of(model(batch(rank, step))).backward()


def unused_on_one_rank(model, rank, step):
    loss_of(model(batch(rank, step), [0, 1, 2, 3] if rank else [0, 3])).backward()


def unused_on_all_ranks(model, rank, step):
    loss_of(model(batch(rank, step), [0, 1, 2])).backward()


def unused_on_some_steps(model, rank, step):
    loss_of(model(batch(rank, step), [[0, 1], [0, 1, 2, 3], [2]][step])).backward()


def nothing_used_on_one_rank(model, rank, step):
    loss_of(model(batch(rank, step).requires_grad_() * 2, None if rank else [])).backward()


def different_orders(model, rank, step):
    loss_of(
        model(batch(rank, step), [(index + rank) % 4 for index in range(4)][:: 1 - 2 * (rank % 2)])
    ).backward()


def checkpointed_twice(model, rank, step, reentrant=True):
    x = batch(rank, step).requires_grad_()
    for order in ([0, 3], [1, 2], [3] * (1 + rank), [2, 3])[: 4 - (rank == 1)]:
        x = checkpoint(model, x, order, use_reentrant=reentrant)
    loss_of(x).backward()


def checkpointed_twice_not_reentrant(model, rank, step):
    checkpointed_twice(model, rank, step, reentrant=False)


def nested_checkpoints(model, rank, step):
    def inner(x):
        return checkpoint(unwrap_model(model).layers[3], model(x, [0, 3]), use_reentrant=True)

    x = batch(rank, step).requires_grad_()
    for _ in range(1 + rank):
        x = checkpoint(inner, x, use_reentrant=True)
    loss_of(x).backward()


def two_forwards(model, rank, step):
    (loss_of(model(batch(rank, step))) + loss_of(model(batch(rank, step + 9), [1, 0]))).backward()


def two_backwards(model, rank, step):
    output = model(batch(rank, step))
    loss_of(output).backward(retain_graph=True)
    output.sum().backward()


def two_backwards_through_different_layers(model, rank, step):
    plain(model, rank, step)
    loss_of(model(batch(rank, step + 9), [rank % 2])).backward()


def unwrapped_forward(model, rank, step):
    plain(unwrap_model(model).forward, rank, step)


def frozen_and_unfrozen(model, rank, step):
    layers = unwrap_model(model).layers
    layers[3].requires_grad_(step != 1)
    layers[1].requires_grad_(step != 0 and rank == 0)
    plain(model, rank, step)


def accumulated(model, rank, step):
    with no_sync(model):
        loss_of(model(batch(rank, step + 9), [0, 1])).backward()
    loss_of(model(batch(rank, step), [1, 2])).backward()


def uneven_accumulation(model, rank, step):
    for micro in range(rank):
        with no_sync(model):
            plain(model, rank, 9 + micro)
    plain(model, rank, step)


def exception_inside_no_sync(model, rank, step):
    with pytest.raises(ZeroDivisionError), no_sync(model):
        plain(model, rank, 9)
        raise ZeroDivisionError
    plain(model, rank, step)


def backward_throws_everywhere(model, rank, step):
    hidden = model(batch(rank, step), [0, 1])
    hidden.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(model(hidden, [2, 3])).backward()
    model.zero_grad(set_to_none=step != 1)
    plain(model, rank, step)


def gradient_penalty(model, rank, step):
    x = batch(rank, step).requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (loss_of(output) + loss_of(slope)).backward()


def autograd_grad_on_one_rank(model, rank, step):
    plain(model, rank, step)
    if rank == 0:
        torch.autograd.grad(loss_of(model(batch(9))), [p for p in model.parameters() if p.requires_grad])
        with torch.no_grad():
            model(batch(9))


def backward_to_some_inputs(model, rank, step):
    loss_of(model(batch(rank, step))).backward(inputs=list(unwrap_model(model).layers[2].parameters()))


def loss_on_parameters_alone(model, rank, step):
    sum(p.square().sum() * (rank + 1) for p in model.parameters() if p.requires_grad).backward()


def users_tensor_hooks(model, rank, step):
    weight = unwrap_model(model).layers[3].weight
    handles = [
        weight.register_hook(lambda gradient: gradient * (rank + 2)),
        weight.register_post_accumulate_grad_hook(
            lambda parameter: parameter.grad.mul_(rank + 3).is_leaf and None
        ),
    ]
    plain(model, rank, step)
    for handle in handles:
        handle.remove()


def assigned_gradients(model, rank, step):
    with no_sync(model):
        plain(model, rank, 9)
    layers = unwrap_model(model).layers
    layers[2].weight.grad = torch.full((8, 8), rank + 1.0, device=device())
    layers[3].weight.grad.data = torch.full((8, 8), rank + 2.0, device=device())
    loss_of(model(batch(rank, step), [0, 3])).backward()


def autocast(model, rank, step):
    with torch.autocast(device(), torch.bfloat16):
        output = model(batch(rank, step))
    loss_of(output).backward()


LOOPS = [
    plain,
    unused_on_one_rank,
    unused_on_all_ranks,
    unused_on_some_steps,
    nothing_used_on_one_rank,
    different_orders,
    checkpointed_twice,
    checkpointed_twice_not_reentrant,
    nested_checkpoints,
    two_forwards,
    two_backwards,
    two_backwards_through_different_layers,
    unwrapped_forward,
    frozen_and_unfrozen,
    accumulated,
    uneven_accumulation,
    exception_inside_no_sync,
    backward_throws_everywhere,
    gradient_penalty,
    autograd_grad_on_one_rank,
    backward_to_some_inputs,
    loss_on_parameters_alone,
    users_tensor_hooks,
    assigned_gradients,
    autocast,
]
