"""This rank's copy of the model, wrapped for data parallelism, and its optimizer."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from gradslab import (
    DiLoCo,
    DistributedOptimizer,
    LocalDDP,
    LossScale,
    StepOutcome,
    World,
    register_collective,
    torchDDP,
)
from gradslab.device import Readback
from gradslab.trainer.config.schedule import Schedule
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.loop import diloco
from gradslab.trainer.loop.feed import MicroBatch
from gradslab.trainer.loop.muon import muon_groups
from gradslab.trainer.model.gpt import GPT
from gradslab.trainer.model.loss import Targets


class Update(NamedTuple):
    """What an optimizer step leaves to be read."""

    outcome: StepOutcome
    grad_norm: Readback
    zero_gradients: int | None
    params_norm: Readback | None


def parameter_groups(module: GPT, config: TrainConfig) -> list[tuple[dict[str, Any], Schedule]]:
    """Megatron's groups, each with its schedule. Biases and norm gains are not decayed."""
    plain, options = config.schedule, config.optimizer
    exempt = replace(plain, start_weight_decay=0.0, end_weight_decay=0.0)
    schedules = {"decayed": plain, "exempt": exempt}
    if options.decoupled_lr is not None:
        floor = plain.min_lr if options.decoupled_min_lr is None else options.decoupled_min_lr
        schedules["decoupled"] = replace(plain, lr=options.decoupled_lr, min_lr=floor)
    groups: dict[str, list[torch.nn.Parameter]] = {name: [] for name in schedules}
    for_muon = muon_groups(module, options) if options.optimizer == "muon" else []
    taken = {id(parameter) for group in for_muon for parameter in group["params"]}
    for name, parameter in module.named_parameters():
        if id(parameter) in taken:
            continue
        if "decoupled" in groups and name in ("embedding.weight", "output.weight"):
            groups["decoupled"].append(parameter)
        else:
            decayed = parameter.dim() > 1 or (config.decays_gains and name.endswith("norm.weight"))
            groups["decayed" if decayed else "exempt"].append(parameter)
    ours = [({"params": members}, schedules[name]) for name, members in groups.items() if members]
    return ours + [(group, plain) for group in for_muon]


def _wrap(module: GPT, config: TrainConfig, set_weights: Callable[[GPT], None] | None) -> Any:
    parallel = config.parallel
    if parallel.ddp_impl == "torch":
        size = {"bucket_cap_mb": parallel.bucket_cap_mb} if parallel.bucket_cap_mb else {}
        return torchDDP(module, **size)
    wrapper: Any = partial(LocalDDP, compression=parallel.compression)
    if config.diloco:
        wrapper = partial(diloco.wrap, config=config.diloco)
    return wrapper(
        module,
        accumulate_allreduce_grads_in_fp32=parallel.fp32_gradients,
        use_contiguous_buffers=parallel.contiguous,
        bucket_cap_mb=parallel.bucket_cap_mb,
        overlap_grad_reduce=parallel.overlap_grad_reduce,
        collective=parallel.collective,
        fuse_grad_accumulation=parallel.fuse_gradients,
        replica_check_interval=parallel.replica_check_interval,
        sharding_strategy=parallel.sharding_strategy if parallel.shards_gradients else None,
        shard_group_size=config.shard_group_size if parallel.instances > 1 else None,
        initial_weights=set_weights,
    )


def _optimizer(model: Any, groups: list[dict[str, Any]], config: TrainConfig) -> DistributedOptimizer:
    options, parallel = config.optimizer, config.parallel
    scale: Any = options.loss_scale
    if scale is None and config.compute.dtype == "fp16":
        scale = LossScale(
            options.initial_loss_scale, options.min_loss_scale, options.loss_scale_window, options.hysteresis
        )
    rule: Any = torch.optim.SGD
    settings: dict[str, Any] = {"momentum": options.sgd_momentum}
    if options.optimizer != "sgd":
        rule = torch.optim.AdamW
        settings = {"betas": (options.adam_beta1, options.adam_beta2), "eps": options.adam_eps}
    return DistributedOptimizer(
        model,
        rule,
        params=groups,
        shard=parallel.shard,
        loss_scale=scale,
        reuse_fp32_param=options.reuse_fp32_param,
        share_weights=parallel.share_weights,
        overlap_param_gather=parallel.overlap_param_gather,
        lr=config.schedule.lr,
        **settings,
    )


class Replica:
    def __init__(
        self, module: GPT, config: TrainConfig, world: World, set_weights: Callable[[GPT], None] | None
    ) -> None:
        """`set_weights` is for a module on the meta device."""
        self.module, self._config, self._world = module, config, world
        self.model = _wrap(module, config, set_weights)
        self.local = self.model if isinstance(self.model, LocalDDP) else None
        self.diloco = self.model if isinstance(self.model, DiLoCo) else None
        self._sum = partial(diloco.sum_in_replica, self.diloco) if self.diloco else world.all_sum
        """Over the ranks that average their gradients."""
        # What moves the gradients. torch's DDP stays stock unless a flag asks for more.
        self._carrier: Any = self.local
        parallel = config.parallel
        if not self.local and (parallel.compression or parallel.collective not in ("auto", "backend")):
            self._carrier = register_collective(self.model, parallel.collective, parallel.compression)
        groups = parameter_groups(module, config)
        self.schedules = [schedule for _, schedule in groups]
        self.optimizer = _optimizer(self.model, [group for group, _ in groups], config)
        self._per_token = config.batch.calculate_per_token_loss
        self._pools_tokens = self._per_token or config.dialect.head

    @property
    def collective(self) -> str:
        return self._carrier.collective.name if self._carrier else "backend"

    def describe(self) -> str:
        return self._carrier.describe() if self._carrier else "backend, in torch's own buckets"

    def shared_weights(self) -> AbstractContextManager[None]:
        """A context in which all ranks have the same weights."""
        return self.diloco.shared_weights() if self.diloco else nullcontext()

    def rehearse(self) -> None:
        """One backward that is thrown away, before a resumed run's first.

        torch's DDP lays its buckets out anew after it, which changes the last bit of sums over three ranks.
        """
        if self.local is None and self._world.size > 2:
            shape = self._config.batch.micro_batch_size, self._config.data.seq_length
            tokens = torch.zeros(shape, dtype=torch.int64, device=self._world.device)
            self.model(tokens, targets=Targets(tokens)).backward()
            self.optimizer.zero_grad()

    def backward(self, batches: Iterator[MicroBatch], size: int, masked: bool) -> torch.Tensor:
        """The gradients of the next `size` samples. Returns this rank's part of the loss, as a fraction."""
        micro_batches, world = self._config.batch.micro_batches(size), self._world
        self.optimizer.zero_grad()
        total = torch.zeros(2, device=world.device)
        for number in range(1, micro_batches + 1):
            world.mark(phase="data")
            batch = next(batches)
            with self.model.no_sync() if number < micro_batches else nullcontext():
                world.mark(phase="forward")
                tokens = batch.tensors.labels.numel() if self._per_token else _counted(batch)[1]
                share = torch.ones((), device=world.device) / (tokens * micro_batches)
                scale = self.optimizer.scale_loss(share)
                summed = self._loss(self.model, batch, total, scale)
                world.mark(phase="backward")
                (summed * scale).backward()
        if self._per_token and masked:
            unmasked = self._sum(total[1].to(torch.int32)).clamp(min=1)
            every = size * self._config.data.seq_length * self._config.replica_ranks // world.size
            self.optimizer.scale_gradients(every / (int(unmasked) if unmasked.is_cpu else unmasked))
        return total

    def update(self, logged: bool) -> Update:
        """Clips and steps. The costly figures are taken only if the iteration is `logged`."""
        optimizer, log = self.optimizer, self._config.log
        self._world.mark(phase="optimizer")
        norm = Readback(optimizer.clip_grad_norm_(self._config.optimizer.clip_grad or math.inf))
        zeros = optimizer.count_zero_gradients() if logged and log.log_num_zeros_in_grad else None
        optimizer.step()
        params_norm = Readback(self._weight_norm()) if logged and log.log_params_norm else None
        return Update(optimizer.last_step, norm, zeros, params_norm)

    def _loss(
        self, model: Any, batch: MicroBatch, total: torch.Tensor, scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The summed loss. Adds the logged loss, as a fraction, to `total`."""
        tensors, (count, divisor) = batch.tensors, _counted(batch)
        targets = Targets(tensors.labels, tensors.loss_mask, scale)
        summed = model(tensors.tokens, tensors.position_ids, batch.documents, targets=targets)
        numerator, denominator = total
        numerator += summed.detach() if self._pools_tokens else summed.detach() / divisor
        denominator += count if self._pools_tokens else 1
        return summed

    @torch.no_grad()
    def evaluate(self, batches: Iterable[MicroBatch], short: bool) -> float:
        """A rank that is `short` has one batch fewer than others."""
        self.optimizer.synchronize()
        self.module.eval()
        total = torch.zeros(2, device=self._world.device)
        for batch in batches:
            self._loss(self.module, batch, total)
        if short and self._config.parallel.shards_weights:  # The others need its shards for their last.
            self.module(torch.zeros((1, 1), dtype=torch.int64, device=self._world.device))
        self.module.train()
        return mean_loss(*self._world.all_sum(total).tolist())

    @torch.no_grad()
    def _weight_norm(self) -> torch.Tensor:
        self.optimizer.synchronize()
        whole: list[torch.Tensor] = []
        shards: list[torch.Tensor] = []
        for weight in self.module.parameters():
            shard = self.local.reducer.weight_shard(weight) if self.local else None
            norm = torch.linalg.vector_norm(weight if shard is None else shard.data, dtype=torch.float32)
            (whole if shard is None else shards).append(norm)
        if shards:
            squares = self._sum(torch.stack(shards).square().sum().view(1))
            whole.append((squares[0] / self._config.parallel.instances).sqrt())
        return torch.stack(whole).norm()


def _counted(batch: MicroBatch) -> tuple[Any, Any]:
    """How many tokens have a loss, and what divides their sum."""
    labels, mask = batch.tensors.labels, batch.tensors.loss_mask
    if mask is None:
        return labels.numel(), labels.numel()
    count = mask.sum()
    return count, count.clamp(min=1)


def mean_loss(numerator: float, denominator: float) -> float:
    return numerator / max(denominator, 1)
