"""What Megatron-Core's schedules and `finalize_model_grads` call on a DDP."""

from types import SimpleNamespace
from typing import Any

import torch

from gradslab.ddp.methods import ReducerMethods


class MegatronCalls(ReducerMethods):
    @property
    def ddp_config(self) -> SimpleNamespace:
        """The fields of Megatron's DistributedDataParallelConfig that its schedules read."""
        options = self.reducer.options
        return SimpleNamespace(
            use_megatron_fsdp=False,
            use_custom_fsdp=False,
            grad_reduce_in_fp32=options.accumulate_allreduce_grads_in_fp32,
            overlap_grad_reduce=options.overlap_grad_reduce,
            overlap_param_gather=False,
        )

    def start_grad_sync(self, *unused: Any) -> None:
        """As `allreduce_gradients`: the ranks meet, but none waits for its device."""
        self.reducer.allreduce_gradients()

    def finish_grad_sync(self, force_all_reduce: bool | None = False) -> None:
        """As `allreduce_gradients`. Sharded gradients stay so: `optimizer.gather_gradients()` shows them."""
        self.reducer.allreduce_gradients()

    def start_param_sync(self, *unused: Any, **options: bool) -> None:
        """Nothing is left to start: a DistributedOptimizer's step begins the gather."""

    def scale_gradients(self, scaling_factor: float | torch.Tensor) -> None:
        """Under `config.calculate_per_token_loss` the factor is for the ranks' sum, as Megatron has it."""
        configs = (getattr(module, "config", None) for module in self.reducer.module.modules())
        sums = getattr(next(filter(None, configs), None), "calculate_per_token_loss", False)
        self.reducer.scale_gradients(scaling_factor * (self.reducer.control.size if sums else 1))

    def broadcast_params(self) -> None:
        self.reducer.broadcast_params()
