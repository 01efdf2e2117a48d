"""Each contender's step: zero, forward, backward, clip to 1.0, fused AdamW."""

from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from gradslab import DiLoCo, DistributedOptimizer, LocalDDP
from gradslab.bench.workloads import STRATEGIES
from gradslab.trainer.loop.muon import Muon

ADAMW: dict[str, Any] = {"lr": 3e-4, "fused": True}
Batches = list[torch.Tensor]


@dataclass
class Contender:
    model: Any
    optimizer: Any
    no_sync: Callable[[], AbstractContextManager[Any]] = nullcontext
    exact: bool = True
    """Whether its losses must agree with the baseline's."""
    autocast: bool = False
    period: int = 1
    """Its steps differ within so many, so it is timed over multiples of that."""

    def step(self, batches: Batches) -> torch.Tensor:
        """Returns the micro-batches' mean loss."""
        (self.optimizer or self.model).zero_grad()
        losses = []
        for number, batch in enumerate(batches, 1):
            with self.no_sync() if number < len(batches) else nullcontext():
                with torch.autocast(batch.device.type, torch.bfloat16) if self.autocast else nullcontext():
                    loss = self.model(batch)
                (loss / len(batches)).backward()
            losses.append(loss.detach())
        if isinstance(self.optimizer, DistributedOptimizer):
            self.optimizer.clip_grad_norm_(1.0)
        elif self.optimizer is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        if self.optimizer is not None:
            self.optimizer.step()
        return torch.stack(losses).mean()

    def finish(self) -> None:
        """Work that is still in flight belongs to this contender's time."""
        if isinstance(self.optimizer, DistributedOptimizer):
            self.optimizer.synchronize()
        if isinstance(self.model, DiLoCo):
            with self.model.shared_weights():
                pass


def _stock(model: nn.Module, no_sync: Any = nullcontext, exact: bool = True) -> Contender:
    return Contender(model, torch.optim.AdamW(model.parameters(), **ADAMW), no_sync, exact)


def _lone(module: nn.Module, batches: Batches) -> Contender:
    return _stock(module, exact=torch.distributed.get_world_size() == 1)


def _under_autocast(build: Callable[[nn.Module, Batches], Contender]) -> Callable[..., Contender]:
    return lambda module, batches: replace(build(module, batches), exact=False, autocast=True)


def tuned_ddp(module: nn.Module, bucket_mb: int, static: bool) -> Any:
    return nn.parallel.DistributedDataParallel(
        module, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, static_graph=static
    )


def _torch_ddp(module: nn.Module, batches: Batches, bucket_mb: int, static: bool = True) -> Any:
    model = tuned_ddp(module, bucket_mb, static)
    if static and len(batches) > 1:
        model(batches[0]).backward()  # static_graph fails if its first backward is under no_sync
    return model


def _torch(module: nn.Module, batches: Batches, bucket_mb: int) -> Contender:
    model = _torch_ddp(module, batches, bucket_mb)
    return _stock(model, model.no_sync)


def _torch_fp16(module: nn.Module, batches: Batches) -> Contender:
    model = _torch_ddp(module, batches, 4)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return _stock(model, model.no_sync, exact=False)


def _torch_powersgd(module: nn.Module, batches: Batches) -> Contender:
    # One bucket: the hook starts collectives from callbacks, whose order gloo does not keep between buckets.
    model = _torch_ddp(module, batches, 1 << 12, static=False)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return _stock(model, model.no_sync, exact=False)


def _zero(module: nn.Module, batches: Batches) -> Contender:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = _torch_ddp(module, batches, 25)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )
    return Contender(model, optimizer, model.no_sync)


def _fsdp2(module: Any, batches: Batches, reshard: bool = False) -> Contender:
    """At its fastest, it keeps whole weights through a step. At its smallest, it holds one unit at a time."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(batches[0].device.type, (torch.distributed.get_world_size(),))
    for unit in (module.tokens, *module.blocks, module.head, module):
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)

    @contextmanager
    def no_sync() -> Any:
        module.set_requires_gradient_sync(False)
        module.set_reshard_after_backward(False)
        yield
        module.set_requires_gradient_sync(True)
        module.set_reshard_after_backward(True)

    return _stock(module, nullcontext if reshard else no_sync)


class _DeepSpeed(Contender):
    def step(self, batches: Batches) -> torch.Tensor:
        losses = []
        for batch in batches:
            loss = self.model(batch)
            losses.append(loss.detach())
            self.model.backward(loss)
            self.model.step()
        return torch.stack(losses).mean()


def _deepspeed(module: nn.Module, batches: Batches, stage: int, **zero: int) -> Contender:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": len(batches[0]),
        "gradient_accumulation_steps": len(batches),
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 25 << 18, **zero},
        "zero_allow_untested_optimizer": True,
        "steps_per_print": 1 << 30,
    }
    optimizer = torch.optim.AdamW(module.parameters(), **ADAMW)
    return _DeepSpeed(deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0], None)


def _local(module: nn.Module, batches: Batches, compression: str | None = None) -> Contender:
    model = LocalDDP(module, compression=compression)
    return _stock(model, model.no_sync, exact=compression is None)


def _diloco(module: nn.Module, batches: Batches, interval: int = 25) -> Contender:
    model = DiLoCo(module, interval, compression="int8")
    return replace(_stock(model, model.no_sync, exact=False), period=interval)


def _sharded(
    module: nn.Module,
    batches: Batches,
    compression: str | None = None,
    bf16: bool = False,
    strategy: str | None = None,
    collective: str = "auto",
    **options: Any,
) -> Contender:
    module = module.bfloat16() if bf16 else module
    model = LocalDDP(module, bf16, compression=compression, sharding_strategy=strategy, collective=collective)
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, **options, **ADAMW)
    return Contender(model, optimizer, model.no_sync, exact=compression is None and not bf16)


def _muon_groups(module: Any) -> list[dict[str, Any]]:
    """Muon for the blocks' matrices, and AdamW for the rest."""
    matrices = [parameter for parameter in module.blocks.parameters() if parameter.dim() == 2]
    rest = [p for p in module.parameters() if not any(p is matrix for matrix in matrices)]
    return [
        {"params": matrices, "optimizer": Muon, "lr": 1e-3, "bf16": False},
        {"params": rest, "optimizer": torch.optim.AdamW, **ADAMW},
    ]


class _Optimizers(list[torch.optim.Optimizer]):
    def zero_grad(self) -> None:
        for optimizer in self:
            optimizer.zero_grad()

    def step(self) -> None:
        for optimizer in self:
            optimizer.step()


def _torch_muon(module: nn.Module, batches: Batches, zero: bool = False) -> Contender:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, optimizers = _torch_ddp(module, batches, 25), _Optimizers()
    for group in _muon_groups(module):
        params, kind = group.pop("params"), group.pop("optimizer")
        optimizers.append(
            ZeroRedundancyOptimizer(params, kind, parameters_as_bucket_view=True, **group)
            if zero
            else kind(params, **group)
        )
    return Contender(model, optimizers, model.no_sync)


def _sharded_muon(module: nn.Module, batches: Batches, **options: Any) -> Contender:
    model = LocalDDP(module, **options)
    return Contender(
        model, DistributedOptimizer(model, torch.optim.AdamW, _muon_groups(module)), model.no_sync
    )


BUILDERS: dict[str, Callable[[nn.Module, Batches], Contender]] = {
    "compute": lambda module, batches: Contender(module, None, exact=False),
    "lone": _lone,
    "lone-autocast": _under_autocast(_lone),
    "lone-bf16": lambda module, batches: _stock(module.bfloat16(), exact=False),
    "torch-25": partial(_torch, bucket_mb=25),
    "torch-4": partial(_torch, bucket_mb=4),
    "torch-fp16": _torch_fp16,
    "torch-powersgd": _torch_powersgd,
    "zero": _zero,
    "fsdp2": _fsdp2,
    "fsdp2-reshard": partial(_fsdp2, reshard=True),
    **{f"deepspeed-{stage}": partial(_deepspeed, stage=stage) for stage in range(4)},
    # As it comes, ZeRO 3 keeps up to 1e9 gathered weights, which is this whole model.
    "deepspeed-3-reshard": partial(
        _deepspeed,
        stage=3,
        reduce_bucket_size=1 << 22,
        sub_group_size=1 << 22,
        stage3_prefetch_bucket_size=1 << 20,
        stage3_max_reuse_distance=0,
    ),
    "local": _local,
    **{f"local-{codec}": partial(_local, compression=codec) for codec in ("bf16", "fp16", "int8")},
    "diloco-int8": _diloco,
    "sharded": _sharded,
    "sharded-autocast": _under_autocast(_sharded),
    "sharded-bf16": partial(_sharded, bf16=True),
    "sharded-overlap": partial(_sharded, overlap_param_gather=True),
    "sharded-int8": partial(_sharded, compression="int8", overlap_param_gather=True),
    "sharded-private": partial(_sharded, share_weights=False),
    "sharded-bf16-private": partial(_sharded, bf16=True, reuse_fp32_param=True, share_weights=False),
    **{strategy: partial(_sharded, strategy=strategy) for strategy in STRATEGIES},
    **{f"{each}-ring": partial(_sharded, strategy=each, collective="ring") for each in STRATEGIES},
    "optim_grads-overlap": partial(_sharded, strategy="optim_grads", overlap_param_gather=True),
    "torch-muon": _torch_muon,
    "zero-muon": partial(_torch_muon, zero=True),
    "sharded-muon": _sharded_muon,
    "optim_grads_params-ring-muon": partial(
        _sharded_muon, sharding_strategy="optim_grads_params", collective="ring"
    ),
}
