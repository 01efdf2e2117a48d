"""One model's own connections through torch.distributed.

Buckets leave at moments that differ between ranks. On a group that also carried another model's buckets,
or the user's collectives, unrelated tensors would be summed with each other.
"""

import copy
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradslab import _torch
from gradslab.comm.control import Control
from gradslab.comm.gloo_group import GlooGroup
from gradslab.errors import UsageError
from gradslab.runtime import backend_name, backend_timeout
from gradslab.tensors import as_bytes, overwrite, round_up

Transfer = tuple[torch.Tensor, int]
"""A tensor, and the rank that it goes to or comes from."""

_BROADCAST_BYTES = 32 << 20


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits as int32, which every back end carries, if the length and address allow."""
    whole_words = tensor.nbytes % 4 == 0 and tensor.storage_offset() * tensor.itemsize % 4 == 0
    return tensor.view(torch.int32) if whole_words else tensor


class Channel:
    """Built by all ranks together. Ranks are numbered within the group."""

    def __init__(self, control: Control, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size, self.device = control.rank, control.size, device
        self.backend = backend_name(control.group, device)
        if not self.backend:
            raise UsageError(
                f"The model is on {device.type}, which the process group does not serve. Move the model to "
                "this rank's device before wrapping it, or start the group with gradslab.init()."
            )
        self.is_gloo = self.backend == "gloo"
        self._control, self.gathers, self._timeout = control, control.gathers, timeout
        self._serial: int | None = None
        self._group: Any = GlooGroup(control, timeout) if self.is_gloo else self._take_group(timeout)

    def _take_group(self, timeout: timedelta) -> dist.ProcessGroup:
        control = self._control
        if control.size < dist.get_world_size():
            return control.group  # new_group() would need the ranks outside it
        idle = set.intersection(*map(set, control.gather_json(list(control.idle_groups))))
        if idle:
            self._serial = min(idle)
            return control.idle_groups.pop(self._serial)
        self._serial = control.next_serial()
        return dist.new_group(timeout=backend_timeout(timeout), backend=self.backend)

    def divided(self, parts: tuple[range, ...]) -> "Channel":
        """Among the ranks of this one's part. For NCCL or HCCL, on a group of all the job's ranks."""
        groups = self._control.subgroups
        if parts not in groups:
            timeout = backend_timeout(self._timeout)
            groups[parts], _ = dist.new_subgroups_by_enumeration(
                list(map(list, parts)), timeout, self.backend
            )
        part = copy.copy(self)
        vars(part).update(_group=groups[parts], _serial=None, rank=groups[parts].rank(), size=len(parts[0]))
        return part

    def summed_types(self) -> set[torch.dtype]:
        """The types that the back end adds on every rank. Called by all ranks together."""
        if self.backend in ("gloo", "nccl"):
            return {torch.float16, torch.bfloat16, torch.float32, torch.float64}
        # HCCL lacks float64, and bf16 on older cards. It reports a refusal late and the peers would be
        # left waiting, so nothing is tried that any rank's device is known to lack.
        has_bf16 = getattr(torch.get_device_module(self.device), "is_bf16_supported", lambda: True)
        all_have_bf16 = all(self._control.gather_json(bool(has_bf16())))
        tried = [torch.float16, torch.bfloat16] if all_have_bf16 else [torch.float16]
        outcomes = self._control.gather_json([self._control.wait(partial(self._adds, t)) for t in tried])
        return {torch.float32, *(t for t, *works in zip(tried, *outcomes, strict=True) if all(works))}

    def _adds(self, dtype: torch.dtype) -> bool:
        # Two terms, so that the sum is exact at any rank count.
        term = 1.5 * (self.rank == 0) + 0.75 * (self.rank == self.size - 1)
        try:
            tensor = torch.full((2 * self.size,), term, dtype=dtype, device=self.device)
            self.all_reduce(tensor).wait()
            return set(tensor.tolist()) == {2.25}
        except Exception:  # each back end refuses in its own way
            return False

    def all_reduce(self, tensor: torch.Tensor) -> Any:
        if self.is_gloo:
            return self._group.all_reduce(tensor)
        return dist.all_reduce(tensor, group=self._group, async_op=True)

    def reduce_scatter(self, tensor: torch.Tensor) -> Any:
        if self.is_gloo or tensor.numel() % self.size:
            return self.all_reduce(tensor)  # gloo's own sends as much, and copies besides
        return _torch.reduce_scatter(tensor.view(self.size, -1)[self.rank], tensor, self._group)

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> Any:
        if self.is_gloo:
            return self._group.all_gather(list(whole.view(self.size, -1)), part)
        return _torch.all_gather(_as_words(whole), _as_words(part), self._group)

    def all_to_all(
        self, output: torch.Tensor, rows: torch.Tensor, received: list[int], sent: list[int]
    ) -> Any:
        """`sent` and `received` count the rows for each rank. A row's bytes are a multiple of 4."""
        words = output.view(torch.int32), rows.view(torch.int32)
        return dist.all_to_all_single(*words, received, sent, group=self._group, async_op=True)

    def swap(
        self, sends: Sequence[Transfer], receives: Sequence[Transfer], tag: int
    ) -> tuple[list[Any], list[Any]]:
        """Start transfers. Returns the handles of the sends, and those that say the receives are in."""
        if self.is_gloo:
            arriving = [self._group.receive(tensor, peer, tag) for tensor, peer in receives]
            return [self._group.send(tensor, peer, tag) for tensor, peer in sends], arriving
        # Unbatched, NCCL's sends would wait for each other.
        operations = [
            dist.P2POp(call, _as_words(tensor), group=self._group, group_peer=peer)
            for call, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in transfers
        ]
        return [], dist.batch_isend_irecv(operations) if operations else []

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int) -> None:
        """Overwrite tensors of any type and layout with `source`'s, unseen by autograd.

        With NCCL or HCCL, and tensors on the channel's device, the host does not wait for the device.
        """
        batch: list[torch.Tensor] = []
        size = 0
        for tensor in tensors:
            batch.append(tensor.data)
            size += round_up(tensor.nbytes, 16)
            if size >= _BROADCAST_BYTES:
                self._broadcast_packed(batch, size, source)
                batch, size = [], 0
        if size:
            self._broadcast_packed(batch, size, source)

    def _broadcast_packed(self, tensors: list[torch.Tensor], size: int, source: int) -> None:
        packed = torch.zeros(size, dtype=torch.uint8, device=self.device)
        places = packed.split([round_up(tensor.nbytes, 16) for tensor in tensors])
        pairs = [(tensor, place[: tensor.nbytes]) for tensor, place in zip(tensors, places, strict=True)]
        if self.rank == source:
            for tensor, place in pairs:
                place.copy_(as_bytes(tensor))
        words = packed.view(torch.int32)
        if self.is_gloo:
            self._group.broadcast(words, source)
        else:
            self._control.wait(lambda: dist.broadcast(words, group=self._group, group_src=source))
        if self.rank != source:
            for tensor, place in pairs:
                overwrite(tensor, place.view(tensor.dtype).view(tensor.shape))

    def close(self) -> None:
        group, self._group = self._group, None
        if self.is_gloo and group is not None:
            group.close()
        elif self._serial is not None and group is not None:
            self._control.idle_groups[self._serial] = group
