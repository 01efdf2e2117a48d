"""Planners and storage for torch.distributed.checkpoint.

Its own storage pickles the metadata and every item, and its coordination sends pickled objects through
gather, which HCCL lacks. So each rank runs it alone, on these classes, and the ranks meet in the manifest.
"""

import os
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from gradslab.checkpoint.chunks import DTYPES, Chunk, raw_bytes
from gradslab.checkpoint.manifest import BLOCK_BYTES, DamageError, Json, Manifest
from gradslab.tensors import dtype_name


def _chunk(start: int, length: int) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size([start]), torch.Size([length]))


def _name(index: Any) -> tuple[str, int]:
    return index.fqn, index.offset[0]


def _finished(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def _run_alone(operation: Callable[..., Any], state: dict[str, Any], **parts: Any) -> None:
    # Not catch_warnings: a save runs on a thread of its own.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable).*single process")
    try:
        operation(state, no_dist=True, **parts)
    except dcp.CheckpointException as wrapper:  # A BaseException, which hides the cause.
        raise next(iter(wrapper.failures.values()))[0] from None


class _LocalStorage:
    """The steps of both storage protocols that a single rank has no use for."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """The location is fixed at construction."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans


class _SavePlanner(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self.chunks = {(chunk.key, chunk.start): chunk for chunk in state_dict.values()}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for (key, _), chunk in self.chunks.items():
            run, size = _chunk(chunk.start, len(chunk.data)), torch.Size([torch.Size(chunk.shape).numel()])
            data = TensorWriteData(run, TensorProperties(chunk.data.dtype), size)
            items.append(
                dcp.WriteItem(MetadataIndex(key, run.offsets), WriteItemType.SHARD, tensor_data=data)
            )
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return create_default_global_save_plan(all_plans, rewrite_index_hints=False)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self.chunks[_name(write_item.index)].data.detach().cpu().contiguous()


class _Writer(_LocalStorage, dcp.StorageWriter):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes = self.crc32 = 0
        self.positions: dict[tuple[str, int], int] = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Every rank is its own coordinator."""

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        results = []
        with open(self.path, "xb") as file:
            for item in plan.items:
                data = raw_bytes(planner.resolve_data(item))
                for start in range(0, len(data), BLOCK_BYTES):  # The write finds the block still in cache.
                    self.crc32 = zlib.crc32(data[start : start + BLOCK_BYTES], self.crc32)
                    file.write(data[start : start + BLOCK_BYTES])
                results.append(WriteResult(item.index, len(data), self.bytes))
                self.bytes += len(data)
            file.flush()
            os.fsync(file.fileno())
        return _finished(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self.positions = {_name(result.index): result.storage_data for result in results[0]}


def write_chunks(path: Path, chunks: list[Chunk]) -> tuple[Json, Json]:
    """Write one rank's data file, durably. Returns its size and checksum, and where each tensor's part lies.

    Chunks of one tensor must follow each other.
    """
    writer, numbered = _Writer(path), {str(number): chunk for number, chunk in enumerate(chunks)}
    _run_alone(dcp.save, numbered, storage_writer=writer, planner=_SavePlanner())
    table = {}
    for key, parts in groupby(chunks, key=lambda chunk: chunk.key):
        first, *rest = parts
        table[key] = [
            *(dtype_name(first.data.dtype), first.shape, first.dim_order, first.start),
            *(sum(len(chunk.data) for chunk in (first, *rest)), writer.positions[key, first.start]),
        ]
    return {"bytes": writer.bytes, "crc32": writer.crc32}, table


@dataclass(frozen=True)
class _Target:
    start: int
    data: torch.Tensor


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self.targets: dict[str, _Target] = state_dict
        self.saved = metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for key, target in self.targets.items():
            items += create_read_items_for_chunk_list(
                key, self.saved[key], [_chunk(target.start, len(target.data))]
            )
        return dcp.LoadPlan(items)

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        data = self.targets[read_item.dest_index.fqn].data
        return data.narrow(0, read_item.dest_offsets[0], read_item.lengths[0])


class _Reader(_LocalStorage, dcp.StorageReader):
    def __init__(self, manifest: Manifest, keys: Iterable[str]) -> None:
        self._manifest = manifest
        self._tensors = {key: manifest.document["tensors"][key] for key in keys}

    def read_metadata(self) -> dcp.Metadata:  # type: ignore[override]
        return dcp.Metadata(
            {
                key: dcp.TensorStorageMetadata(
                    TensorProperties(DTYPES[entry["dtype"]]),
                    torch.Size([torch.Size(entry["shape"]).numel()]),
                    [_chunk(start, length) for start, length, *_ in entry["chunks"]],
                )
                for key, entry in self._tensors.items()
            }
        )

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Every rank is its own coordinator."""

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        located = sorted(((*self._locate(item), item) for item in plan.items), key=lambda each: each[:2])
        for rank, items in groupby(located, key=lambda each: each[0]):
            with self._manifest.data(rank) as file:
                for _, position, item in items:
                    target = raw_bytes(planner.resolve_tensor(item))
                    file.seek(position)
                    if file.readinto(target) != len(target):  # type: ignore[attr-defined]
                        raise DamageError(f"{file.name} was cut short while it was being read.")
        return _finished(None)

    def _locate(self, item: dcp.ReadItem) -> tuple[int, int]:
        entry = self._tensors[item.storage_index.fqn]
        _, _, position, rank = entry["chunks"][item.storage_index.index]
        return rank, position + item.storage_offsets[0] * DTYPES[entry["dtype"]].itemsize


def read_runs(manifest: Manifest, runs: dict[str, tuple[int, torch.Tensor]]) -> None:
    """Fill each flat CPU tensor with the saved elements of its key, from the given one on."""
    targets = {key: _Target(*run) for key, run in runs.items()}
    _run_alone(dcp.load, targets, storage_reader=_Reader(manifest, targets), planner=_LoadPlanner())
