"""A share of tests/core, on a device. Checks are grouped, because a real device is slow to start."""

from functools import partial

import pytest
import torch

from gradslab import DistributedOptimizer
from tests.core import test_drop_in as drop_in
from tests.core import test_fused_codec as fused_codec
from tests.core import test_join as join
from tests.core import test_mixed_precision as mixed_precision
from tests.core import test_optimizer as optimizer
from tests.core import test_other_gradients as other_gradients
from tests.core import test_promise as promise
from tests.core import test_random_programs as random_programs
from tests.core import test_rank_local as rank_local
from tests.core import test_refusals as refusals
from tests.core import test_tensor_parallel as tensor_parallel
from tests.core import test_unusual_loops as unusual_loops
from tests.core import test_wrapper as wrapper
from tests.core.support import STRATEGIES, Stack, available, batch, loss_of, rank, set_mean_gradients, wrap
from tests.marks import exhaustive

BUFFERS = [{}, {"use_contiguous_buffers": False, "overlap_grad_reduce": False}]


def check_compression():
    def local(model, rank):
        loss_of(model(batch(rank, shape=(5, 96)))).backward()

    def flat(module):
        return torch.cat([p.grad.flatten() for p in module.parameters()])

    exact = flat(set_mean_gradients(Stack(width=96), local))
    for compression, limit in (("bf16", 1e-2), ("fp16", 2e-3), ("int8", 3e-2)) if available(["ring"]) else ():
        for shard in (False, True):
            model = wrap(Stack(width=96), compression=compression, bucket_cap_mb=0.05)
            distributed = DistributedOptimizer(model, torch.optim.SGD, shard=shard, lr=0.1)
            local(model, rank())
            distributed.gather_gradients()
            assert 0 < (flat(model) - exact).norm() / exact.norm() < limit, (compression, shard)
            distributed.step()
            model.check_replicas()


GROUPS = {
    "one rank": (1, partial(promise.check_loops, BUFFERS), optimizer.check_equals_stock),
    "one rank, 16 bits": (
        1,
        mixed_precision.check_mixed_precision,
        mixed_precision.test_megatrons_dynamic_loss_scale,
    ),
    "loops": (2, partial(promise.check_loops, BUFFERS)),
    "sharded loops": (3, partial(promise.check_loops, [{}], sharded=True, fused=True)),
    **{
        strategy: (
            2,
            partial(promise.check_loops, [{"sharding_strategy": strategy}], sharded=True, fused=True),
        )
        for strategy in STRATEGIES
    },
    "ring": (3, partial(promise.check_loops, [{"collective": "ring"}], sharded=True)),
    "random programs": (2, random_programs.check_programs),
    "habits": (
        3,
        promise.check_clearing,
        promise.check_megatron_habit,
        promise.check_subgroup,
        promise.check_token_mean,
        partial(promise.check_assorted_parameters, BUFFERS),
    ),
    "unusual loops": (
        2,
        promise.check_grad_scaler,
        unusual_loops.check_gradients_set_by_hand,
        unusual_loops.check_writes_to_main_grad,
        unusual_loops.check_missing_gradients_filled_in,
        unusual_loops.check_edits_of_the_optimizer,
    ),
    "two models": (3, promise.check_two_models),
    "collective in backward": (2, promise.check_users_collective_in_backward),
    "compile": (2, promise.check_compile, optimizer.check_compiled),
    "optimizers": (2, optimizer.check_equals_stock),
    "around the step": (3, optimizer.check_loops_around_the_step, optimizer.check_ordinary_tensors),
    "state and edits": (3, optimizer.check_state_dict, optimizer.check_edits),
    "16 bits": (3, mixed_precision.check_mixed_precision, wrapper.check_fp32_accumulation),
    "skipped steps": (3, mixed_precision.check_skipping),
    "compression": (3, partial(fused_codec.check_against_the_reference, cases=20), check_compression),
    "join": (3, join.check_join),
    "join of two models": (2, join.check_two_models_and_early_termination),
    "wrapper": (2, wrapper.check_hooks, wrapper.check_batch_norm, wrapper.check_detach),
    "refusals": (3, refusals.check_different_models, refusals.check_replicas),
    "changes": (2, partial(refusals.check_changes_after_wrapping, "backend"), optimizer.check_refusals),
    "bad backwards": (3, partial(refusals.check_bad_backwards, "backend")),
    "torch's class": (2, drop_in.check_all, other_gradients.check_dense),
    "rank-local": (3, partial(rank_local.check_all, programs=5)),
    "tensor parallel": (4, partial(tensor_parallel.check_all, programs=3)),
    "out of step": (2, partial(refusals.check_ranks_out_of_step, "backend")),
}


def run_checks(checks):
    for check in checks:
        check()


ALSO_ON_ASCEND = (
    "two models",
    "collective in backward",
    "optimizers",
    "16 bits",
    "skipped steps",
    "compression",
)
SELDOM_ON_ASCEND = "one rank", "sharded loops", "habits", "state and edits", "join", "bad backwards"
SELDOM = "loops", "ring", "compile"


@pytest.mark.parametrize(
    ("on_device", "group"),
    [
        *(exhaustive("nccl", group) if group in SELDOM else ("nccl", group) for group in GROUPS),
        *(exhaustive("ascend", group) for group in SELDOM_ON_ASCEND),
        *(("ascend", group) for group in ALSO_ON_ASCEND),
        *(pytest.param("real", group, marks=pytest.mark.device) for group in GROUPS),
    ],
    indirect=["on_device"],
)
def test_core(group, on_device):
    size, *checks = GROUPS[group]
    on_device(size, run_checks, checks)
