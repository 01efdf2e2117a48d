"""The methods of an Accelerator that expect torch's DDP, whole gradients or a whole optimizer state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Joinable

from gradslab import DistributedOptimizer, UsageError
from gradslab.ddp.handle import reducer_holding, reducer_of
from gradslab.integrations import prepared_optimizers as optimizers
from gradslab.integrations.common import mark_step
from gradslab.integrations.preparation import Preparation, members

Parameters = torch.Tensor | Iterable[torch.Tensor]


class AcceleratorMethods:
    """Each public method stands in for the accelerator's own, on that one object."""

    def __init__(self, accelerator: Any, preparation: Preparation, step: Callable[[], int] | None) -> None:
        self._accelerator, self._stock, self._preparation = accelerator, type(accelerator), preparation
        self._step, self._steps_done = step, 0

    def install(self) -> None:
        vars(self._accelerator).update(self._methods())

    def _methods(self) -> dict[str, Callable[..., Any]]:
        methods: tuple[Callable[..., Any], ...] = (
            *(self.prepare, self._preparation.prepare_model, self._preparation.prepare_optimizer),
            *(self.free_memory, self.backward, self.trigger_sync_in_backward, self.join_uneven_inputs),
            *(self.clip_grad_norm_, self.clip_grad_value_, self.save_state),
        )
        return {method.__name__: method for method in methods} | {"__getstate__": self._stock_state}

    def _stock_state(self) -> dict[str, Any]:
        """A pickled accelerator, such as a dataset or a model may hold, is a stock one."""
        ours = self._methods()
        return {name: value for name, value in vars(self._accelerator).items() if name not in ours}

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        with self._preparation.call():
            return self._stock.prepare(self._accelerator, *args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        self._preparation.forget()
        return self._stock.free_memory(self._accelerator, *objects)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        mark_step(self._steps_done + 1 if self._step is None else self._step())
        self._stock.backward(self._accelerator, loss, **kwargs)
        self._steps_done += self._accelerator.sync_gradients

    @contextmanager
    def trigger_sync_in_backward(self, model: nn.Module) -> Iterator[None]:
        if (reducer := reducer_of(model)) is None or reducer.require_backward_grad_sync:
            yield
            return
        reducer.require_backward_grad_sync = True
        try:
            yield
        finally:
            reducer.require_backward_grad_sync = False

    def join_uneven_inputs(self, joinables: Sequence[Any], even_batches: bool | None = None) -> Any:
        def joinable(given: Any) -> Any:
            if isinstance(given, nn.Module) and not isinstance(given, Joinable):
                return reducer_of(given) or given
            inner = getattr(given, "optimizer", None)
            return inner if isinstance(inner, DistributedOptimizer) else given

        found = list(dict.fromkeys(map(joinable, joinables)))
        return self._stock.join_uneven_inputs(self._accelerator, found, even_batches)

    def _holding(self, parameters: Parameters) -> tuple[list[torch.Tensor], list[DistributedOptimizer]]:
        """No optimizer while gradients accumulate: those are this rank's own, as under torch's DDP."""
        given = [parameters] if torch.is_tensor(parameters) else list(parameters)
        found = optimizers.holding(members(self._accelerator, "optimizers"), given)
        reducer = reducer_holding(set(map(id, given))) if found else None
        if reducer is None or reducer.require_backward_grad_sync:
            return given, found
        if reducer.options.shards_gradients and reducer.control.size > 1:
            raise UsageError(
                "With sharded gradients, a rank has none of its own to clip while they accumulate. Clip "
                "under `if accelerator.sync_gradients:`."
            )
        return given, []

    def clip_grad_norm_(self, parameters: Parameters, max_norm: float, norm_type: float = 2) -> Any:
        given, found = self._holding(parameters)
        if found and float(norm_type) > 0 and optimizers.divide_exactly(found, given):
            self._accelerator.unscale_gradients()
            return optimizers.clip_together(found, max_norm, norm_type)
        for optimizer in found:
            optimizer.gather_gradients()
        return self._stock.clip_grad_norm_(self._accelerator, given, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Parameters, clip_value: float) -> None:
        given, found = self._holding(parameters)
        for optimizer in found:
            optimizer.gather_gradients()
        self._stock.clip_grad_value_(self._accelerator, given, clip_value)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        everywhere = self._accelerator.project_configuration.save_on_each_node
        with optimizers.whole_states(members(self._accelerator, "optimizers"), everywhere):
            return self._stock.save_state(self._accelerator, *args, **kwargs)
