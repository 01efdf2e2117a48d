"""Lost replicas, ranks that step unequally, and arguments that are refused."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import gradslab
from gradslab import DiLoCo, ReplicaError, UsageError
from gradslab.diloco.replicas import ranks_in_replica
from tests.core.support import rank
from tests.diloco.simulation import Net, Program, Run
from tests.faults.faults import strike, struck_at
from tests.ranks import Job, run_ranks


def lose(fault, victim, size, timeout):
    gradslab.init(timeout=timeout)
    run = Run(Program(size, options={"compression": "int8", "timeout": timeout})).train(3)
    if rank() == victim:
        strike(fault)
    with pytest.raises(gradslab.CommunicationError) as failure:
        run.train(8)
    return str(failure.value)


@pytest.mark.parametrize(
    ("fault", "count", "size", "timeout", "words"),
    [("kill", 4, 2, 60, "replica 1 (ranks 2, 3)"), ("stop", 2, 1, 4, "replica 1 (rank 1)")],
)
def test_a_lost_replica_is_named(fault, count, size, timeout, words):
    with Job(count, lose, fault, count - 1, size, timeout, start_group=False) as job:
        assert job.wait(60, ranks=range(count - 1)) == [0] * (count - 1), job.output()
        struck_at(job, count - 1)
        assert all(f"rank {count - 1} (host" in job.result(each) for each in range(count - 1))
        assert all(f"DiLoCo has lost {words}" in job.result(each) for each in range(size))


def step_unequally(afterwards):
    """First with no exchange between the two counts, and then with one that only rank 0 starts."""
    run = Run(Program()).train(2 + rank())
    with pytest.raises(ReplicaError, match=r"rank 0: 2 steps; rank 1: 3 steps.*same number of steps"):
        run.shared_state()
    run.train(1 - rank()).shared_state()
    with pytest.raises((ReplicaError, RuntimeError)) as failure:
        run.train(0 if rank() else 3)
        dist.barrier() if afterwards == "barrier" else run.shared_state()
    return str(failure.value)


@pytest.mark.parametrize(("device", "afterwards"), [("cpu", "barrier"), ("sim", "evaluation")])
def test_ranks_that_step_unequally_raise(device, afterwards):
    errors = run_ranks(2, step_unequally, afterwards, device=device, deadline=60)
    assert "out of step" in errors[0] and "same number of steps" in errors[0]
    if afterwards == "evaluation":
        assert "rank 1: shared_weights()" in errors[1] and "must come to shared_weights" in errors[1]


def check_ranks_that_differ():
    with pytest.raises(ReplicaError, match="rank 0: interval=4; rank 1: interval=5"):
        DiLoCo(Net(), 4 + rank())
    with pytest.raises(UsageError, match="On rank 1: DiLoCo's delay is 4"):
        DiLoCo(Net(), 4, delay=4 * rank())
    with pytest.raises(ReplicaError, match="models differ"):
        DiLoCo(nn.Linear(2, 2 + rank()), 4)
    run = Run(Program(inside="stock"))
    run.module.gain.data += rank()
    with pytest.raises(ReplicaError, match="shared weights of replica 1"):
        run.train()
    run = Run(Program(inside="stock")).train()
    run.model = run.module
    gc.collect()
    with pytest.warns(UserWarning, match="each rank trains alone"):
        run.train()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"interval": 0}, "interval is 0"),
        ({"interval": 2.5}, "interval is 2.5"),
        ({"fragments": 5}, "fragments is 5.*1 to 4"),
        ({"delay": 4}, "delay is 4.*0 to 3"),
        ({"outer_lr": float("nan")}, "outer_lr is nan"),
        ({"outer_momentum": 1}, "outer_momentum is 1"),
        ({"mixing": -0.1}, "mixing is -0.1"),
        ({"replica_size": 2}, "divisor of the rank count"),
        ({"compression": "int4"}, "compression is 'int4'"),
        ({"auto_step": "no"}, "auto_step is 'no'"),
        ({"process_group": None}, "no option process_group"),
        ({"sharding_strategy": "all"}, "sharding_strategy is 'all'"),
        ({"module": Net().requires_grad_(False)}, "no weights to train"),
        ({"module": nn.Linear(1, 1, dtype=torch.complex64)}, "cannot share weight"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        DiLoCo(**{"module": Net(), "interval": 4} | arguments)


def test_unequal_hosts_need_a_size():
    with pytest.raises(UsageError, match="Give the replica size"):
        ranks_in_replica(None, [[0, 1], [2]])
    assert ranks_in_replica(1, [[0, 1], [2]]) == 1


def test_calls_that_would_go_wrong_silently():
    run = Run(Program()).train()
    with pytest.raises(UsageError, match="auto_step=False"):
        run.model.step()
    with pytest.raises(UsageError, match="save_checkpoint"):
        get_model_state_dict(run.model)
    run.module.frozen.requires_grad_(True)
    with pytest.raises(UsageError, match=r"frozen\.weight was frozen when"):
        run.train()


@pytest.mark.parametrize("rate", [0, 0.1])
def test_updates_that_no_optimizer_makes_are_noticed(rate, recwarn):
    """At a rate of 0 the loop only accumulates."""
    model = DiLoCo(nn.Linear(2, 1), 4)
    for _ in range(18):
        model(torch.ones(2)).backward()
        model.module.bias.data -= rate * model.module.bias.grad
    assert sum("replicas share nothing" in str(each.message) for each in recwarn) == bool(rate)
