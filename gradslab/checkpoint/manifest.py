"""The format: one JSON manifest with its own checksum, and one file of raw elements for each rank."""

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradslab.checkpoint.chunks import DTYPES
from gradslab.errors import CheckpointError

VERSION = 1
MANIFEST = "gradslab.json"
BLOCK_BYTES = 1 << 20

Json = dict[str, Any]


class DamageError(CheckpointError):
    """This checkpoint is not whole. Another may be."""


def data_file(rank: int) -> str:
    return f"rank_{rank:05d}.bin"


def _checksum(document: Json) -> int:
    body = {key: value for key, value in document.items() if key != "crc32"}
    return zlib.crc32(json.dumps(body, separators=(",", ":")).encode())


def seal(document: Json) -> bytes:
    return json.dumps({**document, "crc32": _checksum(document)}, separators=(",", ":")).encode()


def combine(receipts: list[Json]) -> Json:
    """The manifest, from each rank's account of what it wrote. Rank 0's carries the header."""
    tensors: Json = {}
    for rank, receipt in enumerate(receipts):
        for key, (dtype, shape, dim_order, *place) in receipt["chunks"].items():
            described = {"dtype": dtype, "shape": shape, "dim_order": dim_order}
            entry = tensors.setdefault(key, {**described, "chunks": []})
            if any(entry[field] != value for field, value in described.items()):
                raise CheckpointError(f"The ranks disagree on the type, shape or layout of {key}.")
            entry["chunks"].append([*place, rank])
    document = {
        "format": "gradslab",
        "version": VERSION,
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
        if not sound or covered != math.prod(shape):
            raise DamageError(f"the ranks' parts of {key} do not make up one whole tensor")


@dataclass(frozen=True)
class Manifest:
    """A checkpoint whose manifest is sound. Its data is not verified yet."""

    path: Path
    document: Json

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            document = json.loads((path / MANIFEST).read_bytes())
            intact = document["format"] == "gradslab" and document["crc32"] == _checksum(document)
            if document["version"] != VERSION:
                claim = f"format version {document['version']}, and this gradslab reads version {VERSION}"
                if intact:
                    raise CheckpointError(f"{path} has {claim}. Upgrade gradslab.")
                raise DamageError(f"{MANIFEST} fails its checksum; it claims {claim}")
            if not intact:
                raise DamageError(f"{MANIFEST} fails its checksum")
            _check_tensors(document)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamageError(f"{MANIFEST} is missing") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DamageError(f"{MANIFEST} is cut short or garbled") from None
        return cls(path, document)

    @property
    def world_size(self) -> int:
        return len(self.document["ranks"])

    def reader(self, file: int, ranks: int) -> int:
        """The only one of `ranks` loading ranks that opens this saving rank's file."""
        return file * ranks // self.world_size

    def check_size(self, rank: int) -> None:
        file, expected = self.path / data_file(rank), self.document["ranks"][rank]["bytes"]
        if not file.is_file():
            raise DamageError(f"{file.name} is missing")
        if file.stat().st_size != expected:
            raise DamageError(f"{file.name} has {file.stat().st_size:,} bytes instead of {expected:,}")

    def verify(self, rank: int) -> None:
        self.check_size(rank)
        checksum = 0
        with open(self.path / data_file(rank), "rb", buffering=0) as file:
            while block := file.read(BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        if checksum != self.document["ranks"][rank]["crc32"]:
            raise DamageError(f"{data_file(rank)} fails its checksum")
