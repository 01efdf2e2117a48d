"""The strategy as a Trainer uses it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from gradslab import CommunicationError, GradslabError, LocalDDP, UsageError, monitor_for
from gradslab.integrations.common import mark_step
from gradslab.integrations.lightning import files
from gradslab.integrations.lightning.base import BaseSide
from gradslab.integrations.lightning.optimizers import (
    FinishedOptimizer,
    distributed,
    move_schedulers,
    saved_state,
    shard,
)
from gradslab.integrations.lightning.precision import ShardedPrecision


class TrainerSide(BaseSide):
    """DDPStrategy with LocalDDP. Keywords that DDPStrategy does not know go to LocalDDP.

    `shard` is True to shard the optimizers' state, or one of LocalDDP's sharding strategies.
    """

    model: Any
    optimizers: list[Any]
    _sharded_precision: ShardedPrecision | None = None
    _failure: type[BaseException] | None = None

    def __init__(
        self,
        accelerator: Any = None,
        parallel_devices: Any = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        ddp_comm_state: Any = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        start_method: str = "popen",
        *,
        shard: bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            ddp_comm_state=ddp_comm_state,
            ddp_comm_hook=ddp_comm_hook,
            ddp_comm_wrapper=ddp_comm_wrapper,
            model_averaging_period=model_averaging_period,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
            **kwargs,
        )
        self._take_options(shard)
        if self._shards:
            self._check_no_local_steps()

    def _check_no_local_steps(self) -> None:
        if isinstance(self._ddp_comm_state, PostLocalSGDState):
            raise UsageError(
                "Post-local SGD gives each rank weights of its own, and a sharded optimizer keeps one set. "
                "Remove ddp_comm_state, or use a stock optimizer and no sharding."
            )

    def _setup_model(self, model: nn.Module) -> LocalDDP:
        return self._wrap(model)

    def _register_ddp_hooks(self) -> None:
        if (hook := self._ddp_comm_hook) is not None:
            wrapper = self._ddp_comm_wrapper
            self.model.register_comm_hook(self._ddp_comm_state, hook if wrapper is None else wrapper(hook))

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        if self._shards:
            self._replace_optimizers(self._sharded)
        if any(map(distributed, self.optimizers)):
            self._check_no_local_steps()
            self._sharded_precision = self._sharded_precision or ShardedPrecision(self, trainer)

    def _sharded(self, optimizer: Optimizer) -> Optimizer:
        # Lightning has a class of its own for a module that returns no optimizer.
        placeholder = type(optimizer).__module__ == f"{self.host.package}.core.optimizer"
        return optimizer if placeholder else shard(self.model.reducer, optimizer)

    def _replace_optimizers(self, replace: Callable[[Optimizer], Optimizer]) -> None:
        pairs = [(old, replace(old)) for old in self.optimizers]
        for old, new in pairs:
            if new is not old:
                move_schedulers([config.scheduler for config in self.lr_scheduler_configs], old, new)
        self.optimizers = [new for _, new in pairs]

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.model.no_sync() if isinstance(self.model, LocalDDP) else nullcontext():
            yield

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        mark_step(self.lightning_module.global_step)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        module = self.lightning_module
        if module.automatic_optimization or not self.model.reducer.options.shards_weights:
            return super().training_step(*args, **kwargs)
        # Lightning would run it as the module's forward, inside which sharded weights cannot be updated.
        with self.precision_plugin.train_step_context():
            return module.training_step(*args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        if self._sharded_precision is not None and distributed(optimizer):
            closure = partial(self._sharded_precision.run_closure, optimizer, closure)
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        ours = optimizer if isinstance(optimizer, FinishedOptimizer) else distributed(optimizer)
        return super().optimizer_state(optimizer) if ours is None else saved_state(ours, self.global_rank)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._sharded_precision is None:
            super().load_optimizer_state_dict(checkpoint)
            return
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)  # it places the state itself

    def _handles_file(self, path: Any) -> bool:
        stock = type(self.checkpoint_io).__module__.endswith("fabric.plugins.io.torch_io")
        return stock and self._shards and files.is_plain_path(path)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None or not self._handles_file(filepath):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif self.is_global_zero:
            files.write(checkpoint, Path(filepath))

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # A Lightning that does not pass `weights_only` has a rule of its own for it.
        ours = "weights_only" in kwargs and self._handles_file(checkpoint_path)
        mapped = files.read_mapped(Path(checkpoint_path), kwargs["weights_only"]) if ours else None
        return mapped or super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def on_exception(self, exception: BaseException) -> None:
        self._failure = type(exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        failure, self._failure = self._failure, None
        # Making sharded weights whole needs all ranks. Their absence must not hide what ended the fit.
        with suppress(GradslabError) if failure else nullcontext():
            if self._sharded_precision is not None:
                self._sharded_precision.remove()
                self._sharded_precision = None
                self._replace_optimizers(_finished)
            if isinstance(model := self.model, LocalDDP):
                self.model = model.module
                monitor = monitor_for(None)
                peer_lost = failure is CommunicationError or (failure and monitor and monitor.saw_failure)
                if peer_lost and model.reducer.options.shards_weights:
                    return  # a frozen rank would be waited for once more
                model.detach()
            super().teardown()


def _finished(optimizer: Optimizer) -> Optimizer:
    ours = distributed(optimizer)
    return FinishedOptimizer(ours) if ours is not None and ours.is_sharded else optimizer
