"""Checkpoint files in Lightning's form, without the copies in memory that would undo sharding's saving.

Lightning builds the whole file in memory before it writes, and every rank reads all of it.
"""

import copy
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

_COPIED_AS_LOADED = "state_dict", "optimizer_states"


def is_plain_path(path: Any) -> bool:
    """Not one that fsspec would interpret."""
    return isinstance(path, str | Path) and not any(sign in str(path) for sign in (":", "~"))


def write(checkpoint: dict[str, Any], path: Path) -> None:
    """An earlier file of that name stays whole until this one is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid4().hex}.part")
    try:
        with unfinished.open("wb") as file:
            torch.save(checkpoint, file)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_mapped(path: Path, weights_only: bool | None) -> dict[str, Any] | None:
    """A rank then reads only the state that it takes. None if the file cannot be mapped."""
    mapped = None
    with suppress(OSError, RuntimeError):
        if zipfile.is_zipfile(path):
            mapped = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
    if not isinstance(mapped, dict):
        return None
    # Callbacks keep what they are given, and the file may be overwritten meanwhile.
    return mapped | copy.deepcopy({k: v for k, v in mapped.items() if k not in _COPIED_AS_LOADED})
