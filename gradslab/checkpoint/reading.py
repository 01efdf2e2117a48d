"""Reads a checkpoint into given tensors. Each file has one reader, which broadcasts what other ranks need."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import torch

from gradslab.checkpoint.chunks import DTYPES, same_order
from gradslab.checkpoint.manifest import Manifest
from gradslab.checkpoint.storage import read_runs
from gradslab.checkpoint.team import Team
from gradslab.shards import Extent, Shard
from gradslab.tensors import own_mapping, round_up, unflatten
from gradslab.windows import Box, Window, boxes, clipped, copy_overlap

BLOCK_BYTES = 16 << 20
"""The most that a rank reads or receives at a time."""
_ALIGNMENT = 16
_CPU = torch.device("cpu")


class _Target(NamedTuple):
    """The saved elements from `start` to `stop`, which go into `view` in its logical order."""

    start: int
    stop: int
    view: torch.Tensor
    offset: tuple[int, ...] | None = None
    """If given, `view` is the box there in the saved tensor, and takes only some of those elements."""

    @classmethod
    def run(cls, start: int, view: torch.Tensor) -> "_Target":
        return cls(start, start + view.numel(), view)


class _Run(NamedTuple):
    """Saved elements of one tensor, and their bytes' place in a block."""

    key: str
    start: int
    length: int
    place: slice


class Reads:
    """The tensors that this rank wants. They hold nothing until all ranks have called `run`."""

    def __init__(self, team: Team, manifest: Manifest) -> None:
        self.manifest = manifest
        self._team = team
        self._saved = manifest.document["tensors"]
        self._targets: dict[str, list[_Target]] = defaultdict(list)
        self._reordered: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Shards that were saved in another memory order, each with what it is copied from."""

    def into(self, key: str, tensor: torch.Tensor, window: Window | None = None) -> torch.Tensor:
        """Fill `tensor`, which has the saved shape or is that `window`, in any type, device and order."""
        if (origin := self._origin(key, window)) is not None:
            self._into_boxes(key, [Box(origin, tensor.detach())])
        else:
            self._targets[key].append(_Target.run(0, tensor.detach().permute(self._saved[key]["dim_order"])))
        return tensor

    def _origin(self, key: str, window: Window | None) -> tuple[int, ...] | None:
        """None unless the saved or the wanted tensor is split."""
        if window is not None:
            return window.offset
        return (0,) * len(self._saved[key]["shape"]) if "parts" in self._saved[key] else None

    def _into_boxes(self, key: str, wanted: list[Box]) -> None:
        whole = self._saved[key]
        for part, origin in whole.get("parts", {key: [0] * len(whole["shape"])}).items():
            saved = self._saved[part]
            for box in filter(None, (clipped(each, origin, saved["shape"]) for each in wanted)):
                offset, first, last = tuple(map(operator.sub, box.offset, origin)), 0, 0
                for dim in saved["dim_order"]:
                    first = first * saved["shape"][dim] + offset[dim]
                    last = last * saved["shape"][dim] + offset[dim] + box.view.shape[dim] - 1
                self._targets[part].append(_Target(first, last + 1, box.view, offset))

    def whole(self, key: str, device: torch.device = _CPU) -> torch.Tensor:
        shape, order = self._saved[key]["shape"], self._saved[key]["dim_order"]
        return self.into(key, unflatten(self._empty(key, math.prod(shape), device), shape, order))

    def extent(
        self, key: str, extent: Extent, device: torch.device, window: Window | None = None
    ) -> torch.Tensor:
        """A flat run in the reader's memory order. A tensor that was saved in another is read whole."""
        if (origin := self._origin(key, window)) is not None:
            self._into_boxes(key, boxes(run := self._empty(key, extent.length, device), extent, origin))
            return run
        if not extent.length or same_order(extent.shape, extent.dim_order, self._saved[key]["dim_order"]):
            dtype = self._dtype(key)
            memory = own_mapping(extent.length * dtype.itemsize, device)
            run = torch.frombuffer(memory, dtype=dtype) if memory else self._empty(key, extent.length, device)
            self._targets[key].append(_Target.run(extent.offset, run))
            return run
        flat = self._empty(key, math.prod(extent.shape), device)
        self.into(key, unflatten(flat, extent.shape, extent.dim_order))
        return flat[extent.offset : extent.offset + extent.length]

    def into_shard(self, key: str, shard: Shard) -> None:
        extent = shard.extent
        if (origin := self._origin(key, None)) is not None:
            self._into_boxes(key, boxes(shard.data, extent, origin))
        elif same_order(extent.shape, extent.dim_order, self._saved[key]["dim_order"]):
            self._targets[key].append(_Target.run(extent.offset, shard.data))
        else:
            self._reordered.append((shard.data, self.extent(key, extent, _CPU)))

    def _empty(self, key: str, count: int, device: torch.device) -> torch.Tensor:
        return torch.empty(count, dtype=self._dtype(key), device=device)

    def _dtype(self, key: str) -> torch.dtype:
        return DTYPES[self._saved[key]["dtype"]]

    def run(self) -> None:
        """Fills the tensors, and forgets them."""
        team = self._team
        masks = team.gather(hex(sum(self._needs_a_peer(key) << bit for bit, key in enumerate(self._saved))))
        mask = reduce(operator.or_, (int(each, 16) for each in masks))
        shared = [key for bit, key in enumerate(self._saved) if mask >> bit & 1]
        try:
            if shared:
                self._read_shared(shared)
            team.run_on_all(lambda: self._read_own(self._targets.keys() - set(shared)))
            for shard, read in self._reordered:
                shard.copy_(read)
        finally:
            self._targets.clear()
            self._reordered.clear()

    def _reader(self, file: int) -> int:
        return self.manifest.reader(file, self._team.size)

    def _needs_a_peer(self, key: str) -> bool:
        chunks = self._saved[key]["chunks"] if key in self._targets else ()
        return any(
            self._reader(file) != self._team.rank and any(self._overlaps(key, start, count))
            for start, count, _, file in chunks
        )

    def _overlaps(self, key: str, start: int, count: int) -> Iterator[tuple[_Target, int, int]]:
        for target in self._targets.get(key, ()):
            first, end = max(start, target.start), min(start + count, target.stop)
            if first < end:
                yield target, first, end

    def _read_own(self, keys: Iterable[str]) -> None:
        blocks = [
            runs
            for file, runs in self._blocks(keys)
            if self._reader(file) == self._team.rank and any(any(self._overlaps(*run[:3])) for run in runs)
        ]
        buffer = _buffer(blocks, _CPU)
        for runs in blocks:
            self._read(runs, buffer)
            self._deliver(runs, buffer)

    def _read_shared(self, keys: list[str]) -> None:
        team, blocks = self._team, list(self._blocks(keys))
        buffers: dict[torch.device, torch.Tensor] = {}
        all_runs, devices = [runs for _, runs in blocks], {_CPU, team.bulk_device}
        team.run_on_all(lambda: buffers.update({device: _buffer(all_runs, device) for device in devices}))
        host, wire = buffers[_CPU], buffers[team.bulk_device]
        # A rank that fails must still take part in every broadcast, or the others would hang.
        failure = _FirstFailure()
        for file, runs in blocks:
            size, reader = runs[-1].place.stop, self._reader(file)
            if reader == team.rank:
                with failure:
                    self._read(runs, host)
                    wire[:size].copy_(host[:size])
            team.broadcast(wire[: round_up(size, _ALIGNMENT)].view(torch.int32), reader)
            with failure:
                self._deliver(runs, wire)
        team.run_on_all(failure.raise_if_any)

    def _blocks(self, keys: Iterable[str]) -> Iterator[tuple[int, list[_Run]]]:
        """The tensors' elements in the order of the files, cut into blocks that each lie in one file."""
        chunks = sorted(
            (file, position, key, start, count)
            for key in keys
            for start, count, position, file in self._saved[key]["chunks"]
        )
        runs: list[_Run] = []
        current = used = 0
        for file, _, key, start, count in chunks:
            width, end = self._dtype(key).itemsize, start + count
            while start < end:
                if runs and (file != current or used == BLOCK_BYTES):
                    yield current, runs
                    runs, used = [], 0
                taken = min(end - start, (BLOCK_BYTES - used) // width)
                runs.append(_Run(key, start, taken, slice(used, used + taken * width)))
                current, start, used = file, start + taken, round_up(used + taken * width, _ALIGNMENT)
        if runs:
            yield current, runs

    def _read(self, runs: list[_Run], block: torch.Tensor) -> None:
        read_runs(self.manifest, {run.key: (run.start, self._elements(run, block)) for run in runs})

    def _elements(self, run: _Run, block: torch.Tensor) -> torch.Tensor:
        return block[run.place].view(self._dtype(run.key))

    def _deliver(self, runs: list[_Run], block: torch.Tensor) -> None:
        for run in runs:
            for target, first, end in self._overlaps(run.key, run.start, run.length):
                elements = self._elements(run, block)[first - run.start : end - run.start]
                if target.offset is None:
                    copy_run(target.view, first - target.start, elements)
                    continue
                shape, order = (tuple(self._saved[run.key][name]) for name in ("shape", "dim_order"))
                for box in boxes(elements, Extent(first, end - first, shape, order), [0] * len(shape)):
                    copy_overlap(Box(target.offset, target.view), box)


class _FirstFailure:
    """A context that puts off errors."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            self._error = self._error or error
        return isinstance(error, Exception)

    def raise_if_any(self) -> None:
        if self._error is not None:
            raise self._error


def _buffer(blocks: list[list[_Run]], device: torch.device) -> torch.Tensor:
    size = max((runs[-1].place.stop for runs in blocks), default=0)
    return torch.empty(round_up(size, _ALIGNMENT), dtype=torch.uint8, device=device)


def copy_run(view: torch.Tensor, start: int, elements: torch.Tensor) -> None:
    """`view.flatten()[start:...] = elements`, also where that would be a copy."""
    if view.is_contiguous() or view.dim() == 1:
        view.view(-1)[start : start + len(elements)].copy_(elements)
        return
    row_length = view[0].numel()
    while len(elements):
        row, offset = divmod(start, row_length)
        rows = 0 if offset else len(elements) // row_length
        count = rows * row_length or min(len(elements), row_length - offset)
        if rows:
            view[row : row + rows].copy_(elements[:count].view(rows, *view.shape[1:]))
        else:
            copy_run(view[row], offset, elements[:count])
        start, elements = start + count, elements[count:]


def scratch_device(device: torch.device, size: int) -> torch.device:
    """Where `size` bytes can wait to be copied on `device`: there, unless it lacks the room."""
    fits = device.type == "cpu" or size < torch.get_device_module(device).mem_get_info(device)[0]
    return device if fits else _CPU
