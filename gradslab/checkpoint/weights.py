"""open_weights: saved weights as a state dict that reads a tensor only when it is asked for."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gradslab.agreement import some
from gradslab.checkpoint import paths
from gradslab.checkpoint.choose import Choice
from gradslab.checkpoint.chunks import DTYPES
from gradslab.checkpoint.folder import CheckpointWarning
from gradslab.checkpoint.items import Kind
from gradslab.checkpoint.manifest import MANIFEST, Manifest
from gradslab.checkpoint.storage import read_runs
from gradslab.checkpoint.team import Team
from gradslab.errors import CheckpointError, UsageError
from gradslab.optional import require
from gradslab.tensors import unflatten
from gradslab.windows import Box, copy_overlap

_SINGLE = "model.safetensors"
_Readers = dict[str, Callable[[], torch.Tensor]]


class _LazyWeights(Mapping[str, torch.Tensor]):
    def __init__(self, readers: _Readers) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def open_weights(
    path: str | os.PathLike[str], *, process_group: dist.ProcessGroup | None = None
) -> Mapping[str, torch.Tensor]:
    """The weights in a safetensors file or folder, or in a gradslab checkpoint, for `initial_weights`.

    Nothing is kept in memory. For a checkpoint every rank must call it, since they verify it together.
    """
    where = paths.as_path(path)
    if files := _safetensors_files(where):
        return _LazyWeights(_from_safetensors(files))
    team = Team(process_group, "Cannot open the weights")
    with closing(Choice(team, where, None)) as choice:
        choice.make()
        if choice.manifest is None:
            raise UsageError(f"{where} has no safetensors and no checkpoint. Give the folder that has them.")
        for damage in choice.skipped if team.rank == 0 else ():
            warnings.warn(f"Skipped a checkpoint. {damage}", CheckpointWarning, stacklevel=2)
        return _LazyWeights(_from_checkpoint(choice.manifest))


def _safetensors_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (path / _SINGLE).is_file():  # Transformers prefers it to an index too.
        return [path / _SINGLE]
    if not (index := path / f"{_SINGLE}.index.json").is_file():
        return sorted(path.glob("*.safetensors"))
    try:
        return sorted({path / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"Cannot read {index} ({error!r}). Restore it from a copy.") from None


def _in_file(path: Path, take: Callable[[Any], Any]) -> Any:
    """The file is mapped anew each time, so that the pages which were read leave with the tensor."""
    safetensors = require("safetensors", "Reading safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return take(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot read {path} as safetensors ({error}). Give a whole file.") from None


def _from_safetensors(files: list[Path]) -> _Readers:
    readers: _Readers = {}
    for path in files:
        for name in _in_file(path, methodcaller("keys")):
            if name in readers:
                raise UsageError(f"Two files in {path.parent} hold {name}. Keep one model in the folder.")
            readers[name] = partial(_in_file, path, methodcaller("get_tensor", name))
    return readers


def _from_checkpoint(manifest: Manifest) -> _Readers:
    if differing := manifest.by_rank(Kind.PARAMETER):
        raise UsageError(
            f"The ranks that saved {manifest.path} differed in {some(differing)}. Use load_checkpoint, with "
            "source_rank=."
        )
    opened = _identity(manifest)

    def read(key: str) -> torch.Tensor:
        saved = manifest.document["tensors"][key]
        flat = torch.empty(math.prod(saved["shape"]), dtype=DTYPES[saved["dtype"]], device="cpu")
        if "parts" in saved:
            whole = Box((0,) * len(saved["shape"]), flat.view(saved["shape"]))
            for part, offset in saved["parts"].items():
                copy_overlap(whole, Box(tuple(offset), read(part)))
            return whole.view
        read_runs(manifest, {key: (0, flat)} if flat.numel() else {})
        if _identity(manifest) != opened:
            raise CheckpointError(f"{manifest.path} was replaced while it was being read. Open it again.")
        return unflatten(flat, saved["shape"], saved["dim_order"])

    return {name: partial(read, key) for name, key in manifest.document["model"]["tensors"].items()}


def _identity(manifest: Manifest) -> tuple[int, int] | None:
    with suppress(OSError):
        status = (manifest.path / MANIFEST).stat()
        return status.st_ino, status.st_mtime_ns
    return None
