"""Plain Python values and tensors as JSON. Decoding can build the types listed here, and no others."""

import base64
import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gradslab.checkpoint.chunks import DTYPES, Chunk, check_storable, raw_bytes
from gradslab.ddp.sharded.guard import ShardedParameter
from gradslab.errors import UsageError
from gradslab.tensors import as_bytes, dtype_name

_TAG = "$"
_INLINE_BYTES = 256
_DEEPEST = 100
_MOST_BITS = 14_000
"""Python refuses to read a number of over 4,300 digits."""


class Encoder:
    """Larger tensors stay out of the JSON. They are collected in `chunks`, with keys under `prefix`."""

    def __init__(self, prefix: str, inline_bytes: int = _INLINE_BYTES) -> None:
        self.chunks: list[Chunk] = []
        self._prefix, self._inline_bytes = prefix, inline_bytes
        self._unread: list[tuple[list[Any], torch.Tensor]] = []

    def read_small_tensors(self) -> None:
        """Completes what `encode` has returned, with one wait for each device."""
        unread, self._unread = self._unread, []
        for device in {data.device for _, data in unread}:
            here = [(parts, data) for parts, data in unread if data.device == device]
            joined, stop = raw_bytes(torch.cat([data for _, data in here]).cpu()), 0
            for parts, data in here:
                parts.append(base64.b64encode(joined[stop : (stop := stop + len(data))]).decode())

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        """Refuses whatever `decode` could not rebuild."""
        if depth > _DEEPEST:
            raise UsageError(f"{path[:40]}... holds itself, or is over {_DEEPEST} levels deep. Flatten it.")
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise UsageError(f"{path} is a number of {value.bit_length():,} bits. Store it as bytes.")
        if isinstance(value, float) and not math.isfinite(value):
            return {_TAG: "float", "value": repr(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, path)
        if isinstance(value, (list, tuple)):
            items = [self.encode(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {_TAG: "tuple", "value": items}
        if isinstance(value, Mapping):
            return self._encode_mapping(value, path, depth + 1)
        if isinstance(value, bytes):
            return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype) and dtype_name(value) in DTYPES:
            return {_TAG: "dtype", "value": dtype_name(value)}
        raise UsageError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold, since it has no pickles. "
            "Use numbers, strings, lists, tuples, dicts and tensors."
        )

    def _encode_mapping(self, value: Mapping[Any, Any], path: str, depth: int) -> Any:
        items = []
        for key, item in value.items():
            name = self.encode(key, f"A key of {path}", depth)
            if not _stays_hashable(key):
                raise UsageError(f"A key of {path} is or holds a list or a mapping. Use a tuple.")
            items.append([name, self.encode(item, f"{path}[{key!r}]", depth)])
        if isinstance(value, collections.Counter):
            return {_TAG: "counter", "value": items}
        plain = all(isinstance(key, str) and key != _TAG for key in value)
        return dict(items) if plain else {_TAG: "dict", "value": items}

    def _encode_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if isinstance(tensor, ShardedParameter):  # Only rank 0 may be here, and a read needs all.
            raise UsageError(f"{path} is a sharded weight. Pass its detach(), taken on every rank.")
        check_storable(path, tensor)
        if tensor.nbytes > self._inline_bytes:
            self.chunks.append(Chunk.whole(f"{self._prefix}/{len(self.chunks)}", tensor))
            return {_TAG: "stored", "value": self.chunks[-1].key}
        parts = [dtype_name(tensor.dtype), list(tensor.shape)]
        self._unread.append((parts, as_bytes(tensor)))
        return {_TAG: "tensor", "value": parts}


def _stays_hashable(key: Any) -> bool:
    return all(map(_stays_hashable, key)) if isinstance(key, tuple) else not isinstance(key, (list, Mapping))


def decode(node: Any, stored: Callable[[str], torch.Tensor]) -> Any:
    """The inverse of `Encoder.encode`. `stored` gives the tensor for a chunk's key."""
    if isinstance(node, list):
        return [decode(item, stored) for item in node]
    if not isinstance(node, dict):
        return node
    if _TAG not in node:
        return {key: decode(item, stored) for key, item in node.items()}
    value = decode(node["value"], stored)
    return stored(value) if node[_TAG] == "stored" else _BUILDERS[node[_TAG]](value)


def _build_tensor(parts: list[Any]) -> torch.Tensor:
    dtype, shape, data = DTYPES[parts[0]], parts[1], bytearray(base64.b64decode(parts[2]))
    flat = torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view(shape)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "counter": lambda items: collections.Counter(dict(items)),
    "bytes": base64.b64decode,
    "dtype": DTYPES.__getitem__,
    "tensor": _build_tensor,
}
