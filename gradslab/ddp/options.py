"""LocalDDP's options, checked."""

import sys
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Integral
from typing import Any

from gradslab.comm.choose import COLLECTIVES
from gradslab.comm.codecs import CODECS
from gradslab.comm.protocol import Collective
from gradslab.errors import UsageError
from gradslab.runtime import as_timeout

STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")


@dataclass(frozen=True)
class Options:
    accumulate_allreduce_grads_in_fp32: bool = False
    use_contiguous_buffers: bool = True
    bucket_cap_mb: float | None = None
    overlap_grad_reduce: bool = True
    sync: str = "backward"
    collective: str | Collective = "auto"
    compression: str | None = None
    timeout: float | timedelta | None = None
    broadcast_buffers: bool = True
    fuse_grad_accumulation: bool = True
    static_graph: bool = False
    replica_check_interval: int | None = 256
    sharding_strategy: str | None = None
    shard_group_size: int | str | None = None

    # What gradslab.DDP does as torch's does. They are no options of LocalDDP.
    init_sync = True
    frees_kept_gradients = False

    @property
    def buffers_at_start(self) -> bool:
        return self.broadcast_buffers

    @property
    def shards_gradients(self) -> bool:
        """From the moment of wrapping, with no whole buffer: ZeRO 2 and 3."""
        return self.sharding_strategy in ("optim_grads", "optim_grads_params")

    @property
    def shards_weights(self) -> bool:
        return self.sharding_strategy == "optim_grads_params"

    def check(self) -> None:
        for name in (field.name for field in fields(self) if field.type is bool):
            if getattr(self, name) not in (True, False):
                raise UsageError(
                    f"{name} is {getattr(self, name)!r}. Give True or False, and pass torch's arguments, "
                    "such as device_ids, by keyword."
                )
        _check_choice("sync", self.sync, ("backward", "manual"))
        _check_choice("compression", self.compression, (None, *CODECS))
        if not isinstance(self.collective, Collective):
            _check_choice("collective", self.collective, COLLECTIVES)
        elif self.compression:
            raise UsageError("compression needs a built-in collective. Name one, or compress in your own.")
        cap = self.bucket_cap_mb
        if cap is not None and not (isinstance(cap, int | float) and 0 < cap <= sys.float_info.max):
            raise UsageError(f"bucket_cap_mb is {cap!r}. Give a positive number of MiB, or None.")
        interval = self.replica_check_interval
        if interval is True or not (interval is None or (isinstance(interval, Integral) and interval >= 0)):
            raise UsageError(
                f"replica_check_interval is {interval!r}. Give a number of steps, or 0 for none."
            )
        if self.timeout is not None:
            as_timeout(self.timeout)
        self._check_sharding()

    def _check_sharding(self) -> None:
        _check_choice("sharding_strategy", self.sharding_strategy, (None, *STRATEGIES))
        if self.shards_gradients and not self.use_contiguous_buffers:
            raise UsageError(
                f"sharding_strategy={self.sharding_strategy!r} keeps gradients in flat shards. Leave "
                "use_contiguous_buffers True."
            )
        size = self.shard_group_size
        if size is True or not (size in (None, "host") or (isinstance(size, int) and size > 0)):
            raise UsageError(f"shard_group_size is {size!r}. Give a number of ranks, 'host', or None.")
        if size is not None and isinstance(self.collective, Collective):
            raise UsageError(
                "shard_group_size needs a built-in collective. Name one, or leave the size None."
            )

    def shared(self) -> dict[str, Any]:
        """What must be equal on all ranks."""
        values = {name: value for name, value in vars(self).items() if name != "timeout"}
        return values | {"collective": getattr(self.collective, "name", self.collective)}


@dataclass(frozen=True)
class TorchOptions(Options):
    init_sync: bool = True
    init_sync_buffers: bool = True
    frees_kept_gradients: bool = True
    """Whether a gradient that the program holds after clearing it gets memory of its own."""

    @property
    def buffers_at_start(self) -> bool:
        return self.init_sync and self.init_sync_buffers


def _check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}. Use one of: {', '.join(map(repr, choices))}.")
