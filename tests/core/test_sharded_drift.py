"""Sharded ranks that are at different places in the program, or in different models."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradslab import DistributedOptimizer, LocalDDP, ReplicaError
from tests.core.support import Stack, assert_same_weights, batch, rank, set_mean_gradients
from tests.core.test_sharded_weights import Net, Pair, ids_of, whole
from tests.ranks import device, run_ranks

GRADS, FULL = "optim_grads", "optim_grads_params"


def evaluate(net):
    return net(ids_of(0))


def export(net):
    return copy.deepcopy(net.state_dict())


def log_norms(net):
    return [parameter.data.norm() for parameter in net.parameters()]


def load(net):
    net.load_state_dict({name: 0.5 * value for name, value in Net(depth=4).state_dict().items()})


def normalize(net):
    for parameter in net.parameters():
        parameter.data.div_(1 + parameter.data.norm())


def through_kept_views(net):
    torch._foreach_mul_([parameter.data for parameter in net.parameters()], 0.9)


def check_a_rank_that_falls_behind():
    pair = Pair(Net(depth=4)).train(steps=1)
    cases = [(evaluate, load), (export, load), (log_norms, normalize), (evaluate, through_kept_views)]
    for number, (read, edit) in enumerate(cases):
        with torch.no_grad():
            for _ in range(2 * (rank() == number % 2)):
                torch.testing.assert_close(*pair.both(read), rtol=1e-4, atol=1e-5)
            pair.both(edit)
            assert edit is through_kept_views or len(whole(pair.net)) <= 15, "edits have piled up"
        pair.train(steps=1)


def check_a_teacher():
    student, expected = Pair(Net(depth=3)), Net(depth=3).requires_grad_(False)
    teacher = LocalDDP(copy.deepcopy(expected), sharding_strategy=FULL)
    for _ in range(2):
        student.train(steps=1)
        for _ in range(1 + rank()):
            torch.testing.assert_close(evaluate(teacher), evaluate(expected))
        for means, weights in ((teacher, student.net), (expected, student.expected)):
            for mean, weight in zip(means.parameters(), weights.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.5)
    assert_same_weights(teacher.module, expected)


def check_edits_of_one_rank():
    pair = Pair(Net(depth=3)).train(steps=1)

    def evaluate_others(net):
        kept = copy.deepcopy(net.state_dict())
        net.load_state_dict({name: value / 2 for name, value in kept.items()})
        outputs = evaluate(net).detach()
        net.load_state_dict(kept)
        return outputs

    if rank() == 0:
        torch.testing.assert_close(*pair.both(evaluate_others))
    pair.train(steps=1)

    teacher = LocalDDP(Net(depth=3).requires_grad_(False), sharding_strategy=FULL)
    if rank() == 0:
        teacher.module.head.weight.data.mul_(2)
    pair.train(steps=1)
    with pytest.raises(ReplicaError, match=r"Only some ranks have edited head\.weight"):
        evaluate(teacher)
    teacher.module.head.weight.data.mul_(1 + rank())
    with pytest.raises(ReplicaError, match=r"head\.weight"):
        teacher.check_replicas()


def check_one_value_reached_in_two_ways():
    pair = Pair(Net(depth=3)).train(steps=1)
    for net in (pair.net, pair.expected):
        for value in net.state_dict().values():
            if rank() == 0:
                value.mul_(0.5)
            dist.broadcast(value.view(-1), 0)
    del value
    pair.train(steps=1)


def check_addresses_and_vectors():
    pair = Pair(Net(depth=4))
    assert len({p.data_ptr() for p in pair.net.parameters()}) == len(list(pair.net.parameters()))
    pair.train(steps=1)
    for net in (pair.net, pair.expected):
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(net.parameters()).data / 2, net.parameters()
        )
    pair.train(steps=1).optimizer.step()
    assert not whole(pair.net)


def check_edits():
    check_a_rank_that_falls_behind()
    check_a_teacher()
    check_edits_of_one_rank()
    check_one_value_reached_in_two_ways()
    check_addresses_and_vectors()


@pytest.mark.parametrize(("size", "where"), [(3, "cpu"), (2, "sim")])
def test_a_rank_sees_the_edits_that_it_has_made_and_no_later_ones(size, where):
    run_ranks(size, check_edits, device=where)


def draws(rank, step):
    generator = torch.Generator().manual_seed(7 * step + rank)
    while True:
        count = 1 + int(torch.randint(24, (), generator=generator))
        yield torch.randint(24, (count,), generator=generator).tolist()


def one_around_the_other(first, second, x, rank, step):
    return first(second(first(x, range(4 + 12 * rank))), range(4 + 12 * rank, 24))


def skipping(first, second, x, rank, step):
    layers = (sorted(set(each)) for each in draws(rank, step))
    return second(first(x, next(layers)), next(layers))


def repeating(first, second, x, rank, step):
    layers = draws(rank, step)
    return second(first(x, next(layers)), next(layers))


def in_either_order(first, second, x, rank, step):
    layers = sorted(set(next(draws(rank, step))))
    return second(first(x, layers)) if rank else first(second(x), layers)


def train_two(strategies, forward, collective):
    expected = nn.ModuleList(Stack(24, seed=seed) for seed in range(2))
    options = {"bucket_cap_mb": 300 / 2**20, "collective": collective, "timeout": 20}
    models = [
        LocalDDP(copy.deepcopy(net), sharding_strategy=strategy, **options)
        for net, strategy in zip(expected, strategies, strict=True)
    ]
    optimizers = [DistributedOptimizer(model, torch.optim.SGD, lr=0.1) for model in models]
    optimizers.append(torch.optim.SGD(expected.parameters(), lr=0.1))
    for step in range(4):

        def backward(nets, rank, step=step):
            forward(*nets, batch(rank, step), rank, step).square().mean().backward()

        backward(models, rank())
        set_mean_gradients(expected, backward)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(nn.ModuleList(model.detach() for model in models), expected)


def check_a_frozen_model():
    def slope(net):
        x = batch(rank()).to(device()).requires_grad_()
        net(x, range(3 * rank(), 9)).sum().backward()
        return x.grad

    found = slope(LocalDDP(Stack(9).requires_grad_(False), sharding_strategy=FULL))
    dist.barrier()
    torch.testing.assert_close(found, slope(Stack(9)))


def check_two_models():
    check_a_frozen_model()
    train_two((GRADS, FULL), one_around_the_other, "ring")
    train_two((FULL, GRADS), skipping, "shm")
    train_two((FULL, FULL), in_either_order, "shm")
    with pytest.raises(ReplicaError, match="put them in one module"):
        train_two((None, GRADS), repeating, "shm")


def test_models_that_share_a_backward_do_not_wait_for_each_other():
    run_ranks(2, check_two_models)
