"""The parts of a saved optimizer that both formats share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradslab.shards import MASTER

STATE_KEYS = {
    "exp_avg": "exp_avg",
    "exp_avg_sq": "exp_avg_sq",
    "momentum_buffer": "momentum_buffer",
    "param": MASTER,
    "fp32_param": MASTER,
}
"""Megatron's keys, and ours."""


class UnreadableError(Exception):
    """The optimizer's state is in a form that cannot be read. The weights can."""


@dataclass(frozen=True)
class SavedOptimizer:
    header: dict[str, Any]
    """Megatron's entry "optimizer": the groups' settings, the step count and the loss scale."""
    keys: tuple[str, ...]
    read: Callable[[str, str], torch.Tensor]
    """A whole state tensor, by parameter name and key, laid out as the checkpoint's weight is."""

    def __post_init__(self) -> None:
        if not ({"exp_avg", "exp_avg_sq"} <= set(self.keys) or "momentum_buffer" in self.keys):
            raise UnreadableError("it has no moments under a known name")
        if "exp_avg" in self.keys and self.step is None:
            raise UnreadableError("it has no step count")

    @property
    def step(self) -> float | None:
        """torch counts for each parameter, and Apex, Transformer Engine and MindSpeed for each group."""
        inner = inner_state(self.header)
        state = inner.get("state", {})
        holders = [*inner["param_groups"], *(each for each in state.values() if isinstance(each, dict))]
        counts = [state.get("common_step"), *(each.get("step") for each in holders)]
        return max((float(count) for count in counts if count is not None), default=None)

    @property
    def settings(self) -> dict[str, Any]:
        group = inner_state(self.header)["param_groups"][0]
        found = {key: group[key] for key in ("betas", "eps", "momentum") if key in group}
        return {key: tuple(value) if key == "betas" else value for key, value in found.items()}

    @property
    def loss_scale(self) -> dict[str, Any]:
        """In the words of DistributedOptimizer. Empty unless the scale was dynamic."""
        if not (scaler := self.header.get("grad_scaler")):
            return {}
        return {
            "loss_scale": float(scaler["scale"]),
            "clean_steps": int(scaler["growth_tracker"]),
            "overflow_credit": int(scaler["hysteresis_tracker"]),
        }


def inner_state(header: dict[str, Any]) -> dict[str, Any]:
    """torch's own `state_dict`, which the 16-bit and the distributed optimizers wrap."""
    return header.get("optimizer", header)


def unchain(saved: Any) -> Any:
    """Some versions keep a list of optimizers. A dense model has one."""
    if isinstance(saved, list) or (isinstance(saved, dict) and set(saved) in ({0}, {0, 1})):
        if len(saved) > 1:
            raise UnreadableError("it is that of several optimizers")
        return saved[0]
    return saved
