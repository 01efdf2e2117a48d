"""A steady step on the simulated device: no wait, one blocking exchange, and about torch DDP's launches."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from gradslab import DistributedOptimizer, LocalDDP, LossScale, torchDDP
from gradslab.comm.choose import DEVICE_BUCKET_MB
from gradslab.ddp import fusion
from gradslab.optim import segments
from tests import simdev
from tests.core.support import rank, ranks
from tests.marks import exhaustive
from tests.ranks import run_ranks

WIDTH, VOCABULARY = 16, 1047
SHRINK = (768 // WIDTH) ** 2
"""Sizes are GPT-2 small's divided by this, so that the counts of buckets and batches are the real ones."""

PRECISIONS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "bf16 gradients": (torch.bfloat16, {}),
    "fp16": (torch.float16, {"loss_scale": LossScale(2**10, window=2)}),
    "reuse": (torch.bfloat16, {"reuse_fp32_param": True}),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x))[:, None].chunk(3, -1)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True)[:, 0])
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class GPT2(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(21, WIDTH)
        self.blocks, self.norm = nn.Sequential(*(Block() for _ in range(12))), nn.LayerNorm(WIDTH)

    def forward(self, ids):
        x = self.norm(self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]]))
        return functional.cross_entropy(functional.linear(x, self.tokens.weight)[0].float(), ids[0])


def groups(module):
    matrices, rest = ([p for p in module.parameters() if (p.dim() > 1) == large] for large in (True, False))
    return [{"params": matrices}, {"params": rest, "weight_decay": 0}]


def steady_counts(model, optimizer, warm_up=3):
    """The replica checks fall on steps 1, 2, 3, 5 and 9, and then on one in 256."""
    ids = torch.arange(rank(), rank() + 4)[None].to("sim")

    def step():
        optimizer.zero_grad()
        if isinstance(optimizer, DistributedOptimizer):
            optimizer.scale_loss(model(ids)).backward()
            optimizer.clip_grad_norm_(1.0)
        else:
            model(ids).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    for _ in range(warm_up):
        step()
    with simdev.lagging(), simdev.count() as counts:
        step()
    return counts


def torch_launches(dtype):
    segments.DEVICE_BATCH //= SHRINK
    fusion.SMALLEST_FUSED //= SHRINK
    peer = torchDDP(GPT2().to("sim", dtype), bucket_cap_mb=25 / SHRINK)
    assert len(list(peer.parameters())) == 148
    return steady_counts(peer, torch.optim.AdamW(groups(peer), fused=True)).operations.total()


def check_budget(precision):
    dtype, options = PRECISIONS[precision]
    allowed = 1.1 * torch_launches(dtype)
    ratios = []
    for shard in (True, False):
        model = LocalDDP(
            GPT2().to("sim", dtype), precision != "bf16 gradients", bucket_cap_mb=DEVICE_BUCKET_MB / SHRINK
        )
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, groups(model), shard, **options)
        counts = steady_counts(model, optimizer)
        assert not counts.waits
        assert counts.exchanges.total() == (ranks() > 1), counts.exchanges
        assert counts.operations.total() <= allowed, counts.operations.most_common(12)
        assert not optimizer.last_step.skipped
        checked = steady_counts(model, optimizer, warm_up=0)
        assert not checked.waits
        assert checked.exchanges.total() == (ranks() > 1), checked.exchanges
        assert checked.operations.total() <= counts.operations.total() + 6, (
            checked.operations - counts.operations
        )
        ratios.append(round(1.1 * counts.operations.total() / allowed, 2))
    return ratios


@pytest.mark.parametrize("size", [1, 2, exhaustive(8)])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_steady_step(precision, size):
    ratios = run_ranks(size, check_budget, precision, device="sim", deadline=200)
    print(f"Launches against torch DDP's, sharded and not: {list(map(max, zip(*ratios, strict=True)))}")


STRATEGY_BUDGETS = {"optim_grads": (1, 1.1), "optim_grads_params": (8, 1.3)}
"""Blocking exchanges, and launches against torch DDP's."""


def check_strategies(precision):
    dtype, options = PRECISIONS[precision]
    launches, ratios = torch_launches(dtype), {}
    for strategy, (exchanges, allowed) in STRATEGY_BUDGETS.items():
        cap = DEVICE_BUCKET_MB / SHRINK
        model = LocalDDP(GPT2().to("sim", dtype), True, bucket_cap_mb=cap, sharding_strategy=strategy)
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, groups(model), **options)
        counts, checked = steady_counts(model, optimizer), steady_counts(model, optimizer, warm_up=0)
        ratios[strategy] = round(counts.operations.total() / launches, 2)
        assert ratios[strategy] <= allowed, counts.operations.most_common(12)
        for each in (counts, checked):
            assert not each.waits
            assert each.exchanges.total() <= exchanges, each.exchanges
        assert not optimizer.last_step.skipped
        model.detach()
    return ratios


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_steady_step_with_sharded_gradients_or_weights(precision):
    print(f"Launches against torch DDP's: {run_ranks(2, check_strategies, precision, device='sim')[0]}")


def check_other_optimizers(waits_by_class):
    for kind, settings, waits in waits_by_class:
        model = LocalDDP(GPT2().to("sim", torch.bfloat16), True)
        counts = steady_counts(model, DistributedOptimizer(model, kind, lr=1e-3, **settings))
        assert counts.waits.total() == waits, (kind, counts.waits)
        assert counts.exchanges.total() == 1
    model = LocalDDP(GPT2().to("sim"))
    counts = steady_counts(model, torch.optim.AdamW(model.parameters(), fused=True))
    assert (counts.waits.total(), counts.exchanges.total()) == (0, 1)


@pytest.mark.parametrize(
    ("rules", "cases"),
    [
        (
            "nccl",
            [
                (torch.optim.SGD, {"momentum": 0.9}, 0),
                (torch.optim.RMSprop, {}, 1),
                (torch.optim.RMSprop, {"skip_nonfinite": False}, 0),
            ],
        ),
        # Its AdamW cannot skip. Its fused Adam would run on the CPU, at a wait for each call.
        ("ascend", [(torch.optim.AdamW, {}, 1), (torch.optim.Adam, {"skip_nonfinite": False}, 0)]),
    ],
)
def test_only_a_kernel_that_cannot_skip_waits_and_only_once(rules, cases):
    run_ranks(2, check_other_optimizers, cases, device="sim", rules=rules)
