"""Optimizers' hooks, and what GradScaler and the schedulers do to them."""

import sys
from typing import Any

import torch


def optimizer_steps_running() -> int:
    """How many calls of an optimizer's `step` enclose this one."""
    frame, count = sys._getframe(), 0
    while frame := frame.f_back:  # type: ignore[assignment]
        count += frame.f_code.co_name == "wrapper" and frame.f_globals["__name__"] == "torch.optim.optimizer"
    return count


def state_dict_hooks(optimizer: torch.optim.Optimizer, loading: bool) -> tuple[list[Any], list[Any]]:
    """Those that run before, and after, `load_state_dict` or else `state_dict`."""
    name = "_optimizer_load_state_dict" if loading else "_optimizer_state_dict"
    before, after = (list(getattr(optimizer, f"{name}_{when}_hooks").values()) for when in ("pre", "post"))
    return before, after


GRAD_SCALER_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
"""The operation that a GradScaler applies to gradients, a flag and the inverse of its scale."""


def takes_loss_scale(optimizer: object) -> bool:
    """Whether a GradScaler hands it `grad_scale` and `found_inf`, and so does not wait for the device."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def set_takes_loss_scale(optimizer: Any, takes: bool) -> None:
    optimizer._step_supports_amp_scaling = takes


SET_BY_SCHEDULERS = {"step", "_opt_called"}
"""Among an optimizer's attributes."""


def hand_over_hooks(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Their handles go on working. A scheduler of `old` does not warn that `old` has not stepped."""
    for name in [name for name in vars(old) if name.startswith("_optimizer_") and name.endswith("_hooks")]:
        hooks = getattr(old, name)
        setattr(old, name, getattr(new, name))
        setattr(new, name, hooks)
    old._opt_called = True  # type: ignore[attr-defined]
