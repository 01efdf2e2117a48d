"""The library and the trainer on a back end with HCCL's limits."""

import pytest
import torch
import torch.distributed as dist

from gradslab.cli import main
from tests.core import strict_backend, test_optimizer, test_promise
from tests.core.strict_backend import StrictGroup, Violation
from tests.core.support import Stack, wrap
from tests.ranks import Job, run_ranks


def check_library():
    strict_backend.start()
    with pytest.raises(Violation, match="bfloat16"):
        dist.all_reduce(torch.ones(2, dtype=torch.bfloat16))
    with pytest.raises(Violation, match="only SUM"):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX)
    with pytest.raises(Violation, match="in flight"):
        work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
        tensor.zero_()
        work.wait()
    assert wrap(Stack()).collective.name == "backend"
    test_promise.check_loops([{}, {"use_contiguous_buffers": False}])
    test_promise.check_loops([{}, {"collective": "ring"}], sharded=True)
    test_promise.check_assorted_parameters([{}, {"collective": "ring"}])
    test_optimizer.check_state_dict()
    dist.all_reduce(torch.ones(1))
    return StrictGroup.calls


def test_the_library():
    assert min(run_ranks(3, check_library, start_group=False)) > 1000


def train(flags, strict):
    strict_backend.start() if strict else dist.init_process_group("gloo")
    assert main(["pretrain", *flags]) == 0
    assert (StrictGroup.calls > 0) == strict


@pytest.mark.parametrize("more", [["--bf16"], ["--grad-compression", "int8"]])
def test_the_trainer_gives_the_losses_that_it_gives_on_gloo(more, tmp_path):
    flags = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2"
    flags += " --global-batch-size 8 --train-iters 4 --log-interval 1 --eval-iters 1 --save-interval 2"
    losses = []
    for strict in (False, True):
        words = [*flags.split(), *more, "--save", str(tmp_path / str(strict))]
        with Job(2, train, words, strict, start_group=False) as job:
            assert job.wait(stop_at_failure=True) == [0, 0], job.output()
            losses.append([float(part.split()[0]) for part in job.stdout(1).split("lm loss: ")[1:]])
    assert len(losses[0]) == 4
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
