"""The format: one JSON manifest with its own checksum, and one file of raw elements for each rank."""

import json
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from gradslab.checkpoint.chunks import DTYPES
from gradslab.checkpoint.items import Kind
from gradslab.checkpoint.paths import open_regular
from gradslab.errors import CheckpointError

VERSION = 3
"""The newest that can be read. A save writes 3 only for split DTensors, and 2 only for state by rank."""
MANIFEST = "gradslab.json"
BLOCK_BYTES = 1 << 20
_LARGEST_MANIFEST = 1 << 30
_MOST_OPEN_FILES = 256

Json = dict[str, Any]


class DamageError(CheckpointError):
    """This checkpoint is not whole. Another may be."""


def data_file(rank: int) -> str:
    return f"rank_{rank:05d}.bin"


def _checksum(document: Json) -> int:
    body = {key: value for key, value in document.items() if key != "crc32"}
    return zlib.crc32(json.dumps(body, separators=(",", ":")).encode())


def seal(document: Json) -> bytes:
    data = json.dumps({**document, "crc32": _checksum(document)}, separators=(",", ":")).encode()
    if len(data) > _LARGEST_MANIFEST:
        raise CheckpointError(f"{MANIFEST} would exceed 1 GiB. Put large values of `extra` in tensors.")
    return data


def combine(receipts: list[Json]) -> Json:
    """The manifest, from each rank's account of what it wrote. Rank 0's carries the header."""
    tensors: Json = {}
    for rank, receipt in enumerate(receipts):
        for key, (dtype, shape, dim_order, *place) in receipt["chunks"].items():
            described = {"dtype": dtype, "shape": shape, "dim_order": dim_order}
            entry = tensors.setdefault(key, {**described, "chunks": []})
            if any(entry[name] != value for name, value in described.items()):
                raise CheckpointError(f"The ranks disagree on the type, shape or layout of {key}.")
            entry["chunks"].append([*place, rank])
    parts = {key: place for receipt in receipts for key, place in receipt["parts"].items()}
    for part, (key, (shape, offset, _)) in parts.items():
        described = {"dtype": tensors[part]["dtype"], "shape": shape, "dim_order": list(range(len(shape)))}
        tensors.setdefault(key, {**described, "chunks": [], "parts": {}})["parts"][part] = offset
    by_rank = receipts[0]["header"].get("by_rank", {}).keys() - {Kind.BUFFER.value}
    document = {
        "format": "gradslab",
        "version": 3 if parts else 2 if by_rank else 1,
        **receipts[0]["header"],
        "optimizer_values": {name: each for receipt in receipts for name, each in receipt["values"].items()},
        "ranks": [receipt["rank"] for receipt in receipts],
        "tensors": tensors,
    }
    _check_tensors(document)
    return document


def _check_tensors(document: Json) -> None:
    """Each tensor's chunks must tile it exactly, and lie inside their files."""
    for key, entry in document["tensors"].items():
        shape, width, covered = entry["shape"], DTYPES[entry["dtype"]].itemsize, 0
        sound = sorted(entry["dim_order"]) == list(range(len(shape))) and min(shape, default=0) >= 0
        for start, length, position, rank in sorted(entry["chunks"]):
            inside = (
                rank >= 0 and 0 <= position <= position + length * width <= document["ranks"][rank]["bytes"]
            )
            sound = sound and inside and start == covered
            covered += length
        for name, offset in entry.get("parts", {}).items():
            part = document["tensors"][name]
            sides = zip(offset, part["shape"], shape, strict=True)
            sound = sound and all(0 <= at <= size - length for at, length, size in sides)
            sound = sound and part["dtype"] == entry["dtype"] and "parts" not in part
            covered += math.prod(part["shape"])
        if not sound or covered != math.prod(shape):
            raise DamageError(f"the ranks' parts of {key} do not make up one whole tensor")


def _read_manifest(path: Path) -> bytes:
    if (file := open_regular(path / MANIFEST)) is None:
        raise DamageError(f"{MANIFEST} is missing")
    with file:
        if os.fstat(file.fileno()).st_size > _LARGEST_MANIFEST:
            raise DamageError(f"{MANIFEST} is larger than any save writes it")
        return file.read()


@dataclass(frozen=True)
class Manifest:
    """A checkpoint whose manifest is sound. Its data is not verified yet."""

    path: Path
    document: Json
    _held: dict[int, BinaryIO] = field(default_factory=dict)
    _verified: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    """The inode, size and time of each data file when it was verified."""

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            document = json.loads(_read_manifest(path))
            intact = document["format"] == "gradslab" and document["crc32"] == _checksum(document)
            if document["version"] not in range(1, VERSION + 1):
                claim = f"format version {document['version']}, and this gradslab reads up to {VERSION}"
                if intact:
                    raise CheckpointError(f"{path} has {claim}. Upgrade gradslab.")
                raise DamageError(f"{MANIFEST} fails its checksum; it claims {claim}")
            if not intact:
                raise DamageError(f"{MANIFEST} fails its checksum")
            if not (document["ranks"] and isinstance(document["iteration"], int)):
                raise DamageError(f"{MANIFEST} names no ranks or no iteration")
            _check_tensors(document)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DamageError(f"{MANIFEST} is cut short or garbled") from None
        return cls(path, document)

    @property
    def world_size(self) -> int:
        return len(self.document["ranks"])

    def by_rank(self, *kinds: Kind) -> list[str]:
        """The names of what differed between the ranks that saved."""
        return [name for kind in kinds for name in self.document.get("by_rank", {}).get(kind.value, ())]

    def seen_by(self, rank: int) -> "Manifest":
        """With that rank's own entries in the place of rank 0's. The two share their open files."""
        document, own = dict(self.document), self.document["ranks"][rank].get("own", {})
        # The ranks need not have the same rank-local names.
        keys = {f"model/{name}" for name in self.by_rank(Kind.PARAMETER, Kind.BUFFER) if rank}
        tensors = {name: key for name, key in document["model"]["tensors"].items() if key not in keys}
        document["model"] = {
            key: base | own.get("model", {}).get(key, {})
            for key, base in (document["model"] | {"tensors": tensors}).items()
        }
        document["optimizer"] = own.get("optimizer", document["optimizer"])
        document["optimizer_values"] = document["optimizer_values"] | own.get("optimizer_values", {})
        return replace(self, document=document)

    def reader(self, file: int, ranks: int) -> int:
        """The only one of `ranks` loading ranks that opens this saving rank's file."""
        return file * ranks // self.world_size

    def hold_open(self, ranks: list[int]) -> None:
        """Until `close`, these files can be read even if a live job replaces or prunes them."""
        for rank in ranks[:_MOST_OPEN_FILES]:
            self._held[rank] = self._open(rank)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def _open(self, rank: int) -> BinaryIO:
        if (file := open_regular(self.path / data_file(rank))) is None:
            raise DamageError(f"{data_file(rank)} is missing")
        return file

    @contextmanager
    def data(self, rank: int) -> Iterator[BinaryIO]:
        """A rank's file. Raises unless it has the right size, and is the very one that was verified."""
        file, expected = self._held.get(rank) or self._open(rank), self.document["ranks"][rank]["bytes"]
        try:
            before = _identity(file)
            if before[1] != expected:
                raise DamageError(f"{data_file(rank)} has {before[1]:,} bytes instead of {expected:,}")
            yield file
            if self._verified.get(rank, before) != _identity(file):
                raise DamageError(f"{data_file(rank)} was changed while it was being read")
        finally:
            if rank not in self._held:
                file.close()

    def check_size(self, rank: int) -> None:
        with self.data(rank):
            pass

    def verify(self, rank: int) -> None:
        checksum = 0
        with self.data(rank) as file:
            self._verified[rank] = _identity(file)
            file.seek(0)
            while block := file.read(BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        if checksum != self.document["ranks"][rank]["crc32"]:
            raise DamageError(f"{data_file(rank)} fails its checksum")


def _identity(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns
