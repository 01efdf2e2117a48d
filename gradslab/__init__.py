"""Data-parallel training for PyTorch.

Names load on first use, so that `gradslab --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gradslab.buffer import MemoryBuffer
    from gradslab.checkpoint import (
        CheckpointWarning,
        LoadedCheckpoint,
        SaveHandle,
        SaveLock,
        check_save_directory,
        load_checkpoint,
        lock_save_directory,
        open_weights,
        save_checkpoint,
    )
    from gradslab.comm.protocol import Collective, Work
    from gradslab.ddp.drop_in import DDP
    from gradslab.ddp.handle import Reducer, attach, detach
    from gradslab.ddp.hooks import GradBucket
    from gradslab.ddp.stats import StepStats
    from gradslab.ddp.wrappers import (
        DistributedDataParallel,
        DistributedDataParallelBase,
        LocalDDP,
        torchDDP,
        unwrap_model,
    )
    from gradslab.diloco.wrapper import DiLoCo
    from gradslab.errors import CheckpointError, CommunicationError, GradslabError, ReplicaError, UsageError
    from gradslab.health import Monitor, monitor_for, start_monitor
    from gradslab.optim.distributed import DistributedOptimizer
    from gradslab.optim.loss_scale import LossScale
    from gradslab.optim.outcome import StepOutcome
    from gradslab.runtime import World, init, pick_device
    from gradslab.scale_model import Prediction, predict_step
    from gradslab.tokens import token_mean_scale
    from gradslab.torch_hook import CommHookState, comm_hook, register_collective

_NAMES_BY_MODULE = {
    "buffer": ["MemoryBuffer"],
    "checkpoint": [
        "CheckpointWarning",
        "LoadedCheckpoint",
        "SaveHandle",
        "SaveLock",
        "check_save_directory",
        "load_checkpoint",
        "lock_save_directory",
        "open_weights",
        "save_checkpoint",
    ],
    "comm.protocol": ["Collective", "Work"],
    "ddp": ["DistributedDataParallel", "DistributedDataParallelBase", "LocalDDP", "torchDDP", "unwrap_model"],
    "diloco.wrapper": ["DiLoCo"],
    "errors": ["CheckpointError", "CommunicationError", "GradslabError", "ReplicaError", "UsageError"],
    "health": ["Monitor", "monitor_for", "start_monitor"],
    "optim.distributed": ["DistributedOptimizer"],
    "optim.loss_scale": ["LossScale"],
    "optim.outcome": ["StepOutcome"],
    "ddp.drop_in": ["DDP"],
    "ddp.handle": ["Reducer", "attach", "detach"],
    "ddp.hooks": ["GradBucket"],
    "ddp.stats": ["StepStats"],
    "runtime": ["World", "init", "pick_device"],
    "scale_model": ["Prediction", "predict_step"],
    "tokens": ["token_mean_scale"],
    "torch_hook": ["CommHookState", "comm_hook", "register_collective"],
}
_HOME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'gradslab' has no attribute {name!r}")
    value = getattr(import_module(f"gradslab.{_HOME[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
