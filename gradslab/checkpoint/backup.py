"""The old values that a load overwrites, kept until it has succeeded on every rank."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO

import torch

from gradslab.checkpoint import reading
from gradslab.checkpoint.chunks import raw_bytes
from gradslab.errors import CheckpointError
from gradslab.tensors import flatten, memory_order


class Backup:
    """Keeps tensors on their accelerator if it has room, and else in a temporary file that has no name."""

    def __init__(self, reserve: int) -> None:
        """The load itself will allocate `reserve` bytes on the device."""
        self._reserve = reserve
        self._files: list[IO[bytes]] = []
        self._undo: list[Callable[[], None]] = []

    def keep(self, tensors: list[torch.Tensor], copy: bool = True) -> "list[Kept]":
        """`copy` may be False for tensors that will be dropped rather than overwritten."""
        size = sum(tensor.nbytes for tensor in tensors)
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        on_host = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)
        room = all(reading.scratch_device(each, size + self._reserve) == each for each in devices)
        if room and on_host <= reading.BLOCK_BYTES:
            return [Kept(tensor, tensor.detach().clone() if copy else tensor) for tensor in tensors]
        with suppress(OSError):
            if shutil.disk_usage(tempfile.gettempdir()).free > 2 * size:
                return self._spill(tensors)
        return [Kept(tensor, tensor.detach().to("cpu", copy=copy)) for tensor in tensors]

    def _spill(self, tensors: list[torch.Tensor]) -> "list[Kept]":
        file = tempfile.TemporaryFile()  # noqa: SIM115
        self._files.append(file)
        kept = []
        for tensor in tensors:
            if type(tensor.detach()) is not torch.Tensor:  # A subclass has no plain bytes.
                kept.append(Kept(tensor, tensor.detach().clone()))
                continue
            kept.append(Kept(tensor, (file, file.tell())))
            flat = flatten(tensor, memory_order(tensor))
            for start, count in _blocks(flat):
                file.write(raw_bytes(flat[start : start + count].cpu()))
        file.flush()
        return kept

    def on_failure(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def restore(self) -> None:
        """In the order of `on_failure`: an optimizer's masters are derived from the weights."""
        try:
            for undo in self._undo:
                undo()
        except Exception as error:
            raise CheckpointError(
                f"The load failed, and so did putting the old state back ({error}). Load again before "
                "training or saving."
            ) from error

    def close(self) -> None:
        self._undo.clear()
        for file in self._files:
            with suppress(OSError):
                file.close()


class Kept:
    """One tensor's old values. Holds no reference to a tensor that it has copied."""

    def __init__(self, tensor: torch.Tensor, place: torch.Tensor | tuple[IO[bytes], int]) -> None:
        self._place = place
        self._shape, self._order = tensor.shape, memory_order(tensor)
        self._dtype, self._device = tensor.dtype, tensor.device

    def tensor(self) -> torch.Tensor:
        if isinstance(self._place, torch.Tensor):
            return self._place.to(self._device)
        new = torch.empty_permuted(self._shape, self._order, dtype=self._dtype, device=self._device)
        self.copy_to(new)
        return new

    def copy_to(self, target: torch.Tensor) -> None:
        if target.shape != self._shape or target.dtype != self._dtype:  # A hook has resized it.
            target.data = self.tensor()
        elif isinstance(self._place, torch.Tensor):
            target.detach().copy_(self._place)
        else:
            file, position = self._place
            file.seek(position)
            for start, count in _blocks(target):
                block = torch.empty(count, dtype=self._dtype, device="cpu")
                file.readinto(raw_bytes(block))  # type: ignore[attr-defined]
                reading.copy_run(target.detach().permute(self._order), start, block)


def _blocks(tensor: torch.Tensor) -> Iterator[tuple[int, int]]:
    step = reading.BLOCK_BYTES // tensor.element_size()
    return ((start, min(step, tensor.numel() - start)) for start in range(0, tensor.numel(), step))
