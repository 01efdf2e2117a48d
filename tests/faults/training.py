"""An awkward little model, the ways to wrap it, and its state in a form that tests can compare."""

import torch
import torch.distributed as dist
from torch import nn

import gradslab
from gradslab.shards import Shard

BATCH = 6


class Awkward(nn.Module):
    """Prime sizes, a tie, parameters smaller than the rank count, and one that is rarely used."""

    def __init__(self, dropout=0.0, channels_last=False):
        super().__init__()
        self.embedding = nn.Embedding(31, 7)
        self.convolution = nn.Conv2d(7, 7, (3, 2), padding=(1, 1))
        self.hidden = nn.Linear(7, 101)
        self.back = nn.Linear(101, 7)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(7, 31, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.ones(1))
        self.scalar = nn.Parameter(torch.tensor(1.0))
        self.rare = nn.Parameter(torch.ones(7))
        self.never = nn.Parameter(torch.ones(5))
        self.frozen = nn.Parameter(torch.randn(7), requires_grad=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        if channels_last:
            self.convolution.to(memory_format=torch.channels_last)

    def forward(self, tokens, step):
        self.calls += 1
        image = self.embedding(tokens).permute(0, 3, 1, 2)
        features = self.convolution(image)[..., :-1].permute(0, 2, 3, 1) + self.frozen
        if step % 3 == 0:
            features = features * self.rare
        features = self.back(self.dropout(self.hidden(features).tanh())) * self.gain * self.scalar
        return self.head(features)


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def build(wrapper="plain", optimizer="stock", dtype=torch.float32, seed=0, model=None, **options):
    torch.manual_seed(seed)
    module = Awkward(**(model or {})).to(dtype)
    torch.manual_seed(seed + 100 + place()[0])
    wrapped = module
    if wrapper == "local":
        wrapped = gradslab.LocalDDP(module, dtype != torch.float32, **{"bucket_cap_mb": 0.001, **options})
    elif wrapper == "torch":
        wrapped = gradslab.torchDDP(module, find_unused_parameters=True)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [each for each in trained if each.dim() > 1], "weight_decay": 0.1},
        {"params": [each for each in trained if each.dim() <= 1], "weight_decay": 0.0},
    ]
    if optimizer == "stock":
        return wrapped, torch.optim.AdamW(groups, lr=0.01)
    settings = {
        "unsharded": {"shard": False},
        "sharded": {},
        "private": {"share_weights": False},
        "reuse": {"reuse_fp32_param": True},
    }[optimizer]
    if dtype == torch.float16:
        settings["loss_scale"] = gradslab.LossScale(initial=2**18, window=2, hysteresis=1)
    return wrapped, gradslab.DistributedOptimizer(wrapped, torch.optim.AdamW, groups, lr=0.01, **settings)


def train(model, optimizer, start, stop):
    """This rank's losses. The global batch does not depend on the rank count."""
    rank, size = place()
    losses = []
    for step in range(start, stop):
        tokens = torch.randint(31, (BATCH, 3, 5), generator=torch.Generator().manual_seed(step))[rank::size]
        loss = nn.functional.cross_entropy(
            model(tokens, step).float().flatten(0, 2), tokens.roll(1, 2).flatten()
        )
        (optimizer.scale_loss(loss) if hasattr(optimizer, "scale_loss") else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
        losses.append(loss.item())
    return losses


def state_of(model, optimizer):
    """Copies of this rank's tensors. NaN marks the elements that other ranks hold."""
    module = getattr(model, "module", model)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    state["lr"] = torch.tensor([group["lr"] for group in optimizer.param_groups], dtype=torch.float64)
    if not hasattr(optimizer, "named_state"):
        for name, parameter in module.named_parameters():
            state |= {
                f"{name}:{key}": value.clone() for key, value in optimizer.state.get(parameter, {}).items()
            }
        return state
    for name, values in optimizer.named_state().parameters.items():
        if optimizer.extents()[name].length:
            state |= {f"{name}:{key}": _spread(value) for key, value in values.items()}
    return state


def _spread(value):
    if not isinstance(value, Shard):
        return torch.as_tensor(value, dtype=torch.float32).clone()
    extent = value.extent
    whole = torch.empty_permuted(extent.shape, extent.dim_order, dtype=value.data.dtype).fill_(torch.nan)
    whole.as_strided((extent.length,), (1,), extent.offset).copy_(value.data)
    return whole


def joined(states):
    """One state from all ranks'. Wherever two ranks hold the same element, they must agree."""
    whole = {}
    for state in states:
        for name, tensor in state.items():
            known = whole.get(name, tensor)
            assert ((known == tensor) | known.isnan() | tensor.isnan()).all(), name
            whole[name] = torch.where(known.isnan(), tensor, known)
    return whole


def assert_identical(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name
