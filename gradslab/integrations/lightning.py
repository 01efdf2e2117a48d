"""Lightning: `Trainer(strategy=GradslabStrategy())`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from gradslab import LocalDDP, UsageError
from gradslab.optional import require

DDPStrategy: Any = require("lightning.pytorch.strategies", "GradslabStrategy", "lightning").DDPStrategy


class GradslabStrategy(DDPStrategy):
    """DDPStrategy with LocalDDP. Keywords that DDPStrategy does not know go to LocalDDP."""

    strategy_name = "gradslab"
    model: Any

    def _setup_model(self, model: nn.Module) -> LocalDDP:
        return LocalDDP(model, **self._ddp_kwargs)

    def _register_ddp_hooks(self) -> None:
        if self._ddp_comm_wrapper is not None or self._model_averaging_period is not None:
            raise UsageError(
                "Hook wrappers and model averaging are torch DDP's. Remove them, or use DDPStrategy."
            )
        if self._ddp_comm_hook is not None:
            self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.model.no_sync() if isinstance(self.model, LocalDDP) else nullcontext():
            yield

    def teardown(self) -> None:
        if isinstance(self.model, LocalDDP):
            self.model = self.model.detach()
        super().teardown()
