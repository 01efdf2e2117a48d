"""What cannot be right raises on every rank, naming the parameter or rank and the remedy."""

import copy
import os
import signal
import time

import pytest
import torch
from torch import nn

from gradslab import (
    CommunicationError,
    DistributedOptimizer,
    LocalDDP,
    ReplicaError,
    UsageError,
    attach,
    torchDDP,
)
from tests.core.support import (
    Stack,
    assert_same_gradients,
    batch,
    device,
    loss_of,
    rank,
    set_mean_gradients,
    wrap,
)
from tests.ranks import Job, run_ranks

COLLECTIVES = ["backend", "ring", "shm"]


def plain(model, rank):
    loss_of(model(batch(rank))).backward()


def check_recovers(model):
    model.zero_grad_buffer()
    plain(model, rank())
    assert_same_gradients(model, set_mean_gradients(copy.deepcopy(model.module), plain))


def check_different_models():
    def layers(*names, width=4, dtype=torch.float32, tied=False):
        module = nn.ModuleDict({name: nn.Linear(4, width) for name in names}).to(device(), dtype)
        if tied:
            module.b.weight = module.a.weight
        return module

    for odd_one, options, message in (
        (layers("b", "a"), {}, r"ranks 0, 2: parameter a\.weight.*rank 1: parameter b\.weight"),
        (layers("a", "c"), {}, r"rank 1: parameter c\.weight"),
        (layers("a"), {}, r"b\.weight.*rank 1: nothing"),
        (layers("a", "b", width=5), {}, r"rank 1: parameter a\.weight, float32 \(5, 4\)"),
        (layers("a", "b", dtype=torch.float16), {}, r"rank 1: parameter a\.weight, float16"),
        (layers("a", "b", tied=True), {}, r"rank 1: parameter b\.weight, tied to a\.weight"),
        (layers("a", "b"), {"bucket_cap_mb": 3}, "rank 1: option bucket_cap_mb=3"),
        (layers("a", "b"), {"collective": "ring"}, "rank 1: option collective='ring'"),
    ):
        with pytest.raises(ReplicaError, match=message):
            wrap(odd_one, **options) if rank() == 1 else wrap(layers("a", "b"))
    with pytest.raises(UsageError, match=r"On rank 2: sync is 'never'. Use one of"):
        wrap(Stack(), sync="never" if rank() == 2 else "manual")
    check_recovers(wrap(Stack()))


def test_ranks_whose_models_or_options_differ():
    run_ranks(3, check_different_models)


def check_changes_after_wrapping(collective):
    def replace(module):
        module.layers[1].weight = nn.Parameter(torch.ones(8, 8, device=device()))

    for change, message in (
        (replace, r"layers\.1\.weight was replaced"),
        (
            lambda module: module.layers.__setitem__(2, nn.Linear(8, 8, device=device())),
            r"layers\.2\.weight was replaced",
        ),
        (
            lambda module: module.layers.append(nn.Linear(8, 8, device=device())),
            r"layers\.4\.weight was added",
        ),
        (lambda module: module.layers[3].double(), r"layers\.3\.weight was cast or moved, from float32"),
        (
            lambda module: module.load_state_dict(Stack().state_dict(), assign=True),
            r"layers\.0\.weight was replaced",
        ),
    ):
        for changed_ranks in ([0, 1], [1]):
            model = wrap(Stack(), collective=collective)
            plain(model, rank())
            if rank() in changed_ranks:
                change(model.module)
            with pytest.raises(
                ReplicaError, match=("On rank 1: .*" * (changed_ranks == [1])) + message + ".*detach"
            ):
                plain(model, rank())


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_parameters_changed_after_wrapping(collective):
    run_ranks(2, check_changes_after_wrapping, collective)


def check_bad_backwards(collective):
    model = wrap(Stack(), collective=collective)
    if device() in ("cpu", "cuda"):  # others have no sparse tensors
        weight, token = model.module.layers[0].weight, torch.tensor([1], device=device())
        model.zero_grad()
        with pytest.raises(ReplicaError, match=r"layers\.0\.weight gets sparse gradients.*sparse=False"):
            nn.functional.embedding(token, weight, sparse=rank() == 0).sum().backward()
        check_recovers(model)

    hidden = model(batch(rank()), [0, 1])
    hidden.register_hook(lambda gradient: gradient if rank() != 1 else 1 / 0)
    with pytest.raises(
        ZeroDivisionError if rank() == 1 else ReplicaError, match=r"by zero|exception on rank 1 only"
    ):
        loss_of(model(hidden, [2, 3])).backward()
    model.zero_grad()
    with pytest.raises(ReplicaError, match=r"zero_grad_buffer.*rank 1"):
        plain(model, rank())
    check_recovers(model)

    if rank() == 2:
        model.zero_grad()
    with pytest.raises(ReplicaError, match=r"layers\.0\.weight was cleared on rank 2 only"):
        plain(model, rank())
    check_recovers(model)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_backward_with_a_sparse_gradient_or_an_exception(collective):
    run_ranks(3, check_bad_backwards, collective)


def check_ranks_out_of_step(collective):
    model, other = wrap(Stack(), collective=collective), wrap(Stack(), collective=collective)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    with pytest.raises(
        ReplicaError, match=r"On rank 1: optimizer\.step.*layers\.0\.weight.*allreduce_gradients"
    ):
        model.require_backward_grad_sync = rank() != 1
        plain(model, rank())
        optimizer.step()
    model.require_backward_grad_sync = True
    check_recovers(model)
    optimizer.step()

    with pytest.raises(ReplicaError, match=r"stepped on rank 0 while.*allreduce_gradients"):
        optimizer.zero_grad()
        plain(model, 1) if rank() else optimizer.step()
    check_recovers(model)

    with pytest.raises(ReplicaError, match=r"stepped on rank 0 while"):
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(1 + rank()):
                plain(model, rank())
            optimizer.step()
    check_recovers(model)

    with pytest.raises(
        ReplicaError, match=r"rank 0: backward of wrapped model 1; rank 1: backward of wrapped model 2"
    ):
        plain(other if rank() else model, rank())
    check_recovers(other)
    check_recovers(model)

    with pytest.raises(ReplicaError, match=r"rank 0: check_replicas\(\); rank 1: backward"):
        plain(model, 1) if rank() else model.check_replicas()
    check_recovers(model)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_ranks_that_fall_out_of_step(collective):
    run_ranks(2, check_ranks_out_of_step, collective)


def check_wrapping_mistakes():
    model = wrap(Stack())
    for again in (lambda: wrap(model), lambda: attach(model.module), lambda: wrap(model.module.layers[1])):
        with pytest.raises(UsageError, match=r"weight is already wrapped.*detach"):
            again()
    for build, message in (
        (lambda: torchDDP(model.module), "already wrapped in LocalDDP"),
        (lambda: wrap(torchDDP(Stack())), "already wrapped in torch's DDP"),
        (lambda: wrap(nn.LazyLinear(3)), "weight has no data yet"),
        (lambda: wrap(nn.Linear(3, 3, device="meta")), "weight has no data yet"),
        (lambda: LocalDDP(Stack(), [0]), "by keyword"),
        (lambda: LocalDDP([Stack()]), r"Pass one torch\.nn\.Module"),
        (lambda: wrap(Stack(), bucket_cap_mb=-1), "positive number of MiB"),
        (lambda: wrap(Stack(), compression="int4"), "'bf16', 'fp16', 'int8'"),
        (lambda: attach(Stack(), bucket_cap=1), "no option bucket_cap"),
        (lambda: plain(copy.deepcopy(model), 0), "is a copy"),
    ):
        with pytest.raises(UsageError, match=message):
            build()

    model = wrap(Stack().bfloat16(), accumulate_allreduce_grads_in_fp32=True)
    plain(model, rank())
    with pytest.raises(
        UsageError, match=r"layers\.0\.weight\. Use gradslab\.DistributedOptimizer\(model, AdamW"
    ):
        torch.optim.AdamW(model.parameters()).step()


def test_mistakes_in_wrapping():
    run_ranks(2, check_wrapping_mistakes)


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: wrap(Stack(), overlap_grad_reduce="false"), "overlap_grad_reduce is 'false'"),
        (lambda: wrap(Stack(), process_group="world"), "process_group is a str"),
        (lambda: wrap(Stack(), process_group=-100), "This rank is not in process_group"),
        (lambda: wrap(Stack()).register_grad_ready_hook(3), "Give a function"),
        (lambda: DistributedOptimizer(Stack(), torch.optim.SGD, 1e-3), "by keyword"),
        (
            lambda: DistributedOptimizer(m := Stack(), torch.optim.SGD).clip_grad_norm_(m.parameters(), 1.0),
            "the limit alone",
        ),
    ],
)
def test_an_argument_of_the_wrong_kind(call, says):
    with pytest.raises(UsageError, match=says):
        call()


def check_replicas():
    model = wrap(nn.Sequential(Stack(seed=rank()), nn.Linear(70, 50, device=device())))
    model.check_replicas()
    weight = model.module[1].weight.data
    if rank() == 2:
        weight[3, [0, 1]] = weight[3, [1, 0]]
    with pytest.raises(ReplicaError, match=r"ranks 0, 1: 1\.weight has checksum .*; rank 2: 1\.weight"):
        model.check_replicas()


def test_check_replicas_names_the_parameter_and_the_ranks():
    run_ranks(3, check_replicas)


def lose_a_rank(collective, how):
    model = wrap(Stack(), collective=collective, timeout=2)
    optimizer = DistributedOptimizer(model, torch.optim.SGD)
    plain(model, rank())
    optimizer.step()
    optimizer.synchronize()
    if rank() == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), how)
    with pytest.raises(CommunicationError, match="rank 1"):
        plain(model, rank())
    os._exit(7)


@pytest.mark.parametrize(
    ("collective", "how"), [("backend", signal.SIGKILL), ("ring", signal.SIGKILL), ("shm", signal.SIGSTOP)]
)
def test_a_lost_rank_is_named_even_in_a_group_that_the_user_started(collective, how):
    with Job(2, lose_a_rank, collective, how) as job:
        assert job.wait(30, ranks=[0]) == [7], job.output()
        assert job.processes[1].exitcode == (-how if how == signal.SIGKILL else None)
