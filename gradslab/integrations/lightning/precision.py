"""A Trainer's precision plugin reads and clips `.grad`. Under sharding a rank has only a part of that."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from gradslab import _torch
from gradslab.integrations.lightning.optimizers import distributed

_BEFORE_STEP = "on_before_optimizer_step", "configure_gradient_clipping"


class ShardedPrecision:
    """Amends the plugin for one fit. Any plugin may be in use, so it is the object that is changed.

    Gradients are gathered for the hooks that the program defines, before any of them runs: a hook may read
    them on one rank alone.
    """

    def __init__(self, strategy: Any, trainer: Any) -> None:
        self._strategy, self._trainer = strategy, trainer
        self._plugin = plugin = strategy.precision_plugin
        self._package = f"{strategy.host.package}."
        self._clips_itself = self._defines([plugin], "clip_gradients", "clip_grad_by_norm")
        self._stock_clip, self._stock_post_backward = plugin.clip_gradients, plugin.post_backward
        amended = {"clip_gradients": self._clip, "post_backward": self._post_backward}
        self._replaced = {name: vars(plugin).get(name) for name in amended}
        vars(plugin).update(amended)

    def remove(self) -> None:
        for name, method in self._replaced.items():
            delattr(self._plugin, name) if method is None else setattr(self._plugin, name, method)

    def _defines(self, owners: list[Any], *names: str) -> bool:
        """Whether any of these methods is the program's own. Lightning's hooks read no gradient."""
        methods = (getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))
        return any(not (getattr(each, "__module__", "") or "").startswith(self._package) for each in methods)

    def _gather_for(self, *hooks: str) -> None:
        reducer = self._strategy.model.reducer
        # While gradients accumulate, `.grad` holds the rank's own, as it does under the stock DDP.
        sharded = reducer.require_backward_grad_sync or reducer.options.shards_gradients
        if sharded and self._defines([self._strategy.lightning_module, *self._trainer.callbacks], *hooks):
            next(filter(None, map(distributed, self._strategy.optimizers))).gather_gradients()

    def _post_backward(self, *args: Any, **kwargs: Any) -> Any:
        self._gather_for("on_after_backward")
        return self._stock_post_backward(*args, **kwargs)

    def run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss, scaler = closure(), getattr(self._plugin, "scaler", None)
        automatic = self._strategy.lightning_module.automatic_optimization
        if scaler is not None and automatic and loss is not None and _torch.takes_loss_scale(optimizer):
            scaler.unscale_(optimizer)  # Lightning would leave it to the step, which is after the clip
        self._gather_for(*_BEFORE_STEP)
        return loss

    def _clip(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        ours = distributed(optimizer)
        if ours is None or clip_val <= 0:
            self._stock_clip(optimizer, clip_val, gradient_clip_algorithm)
        elif self._clips_itself:
            ours.gather_gradients()
            self._stock_clip(optimizer, clip_val, gradient_clip_algorithm)
        elif gradient_clip_algorithm == "value":
            ours.gather_gradients()
            self._plugin.clip_grad_by_value(optimizer, clip_val)
        else:
            ours.clip_grad_norm_(clip_val)
