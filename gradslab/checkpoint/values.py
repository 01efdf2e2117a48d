"""Plain Python values and tensors as JSON. Decoding can build the types listed here, and no others."""

import base64
import collections
import math
import operator
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gradslab.checkpoint.chunks import DTYPES, Chunk, check_storable, raw_bytes
from gradslab.errors import UsageError
from gradslab.tensors import dtype_name, flatten

_TAG = "$"
_INLINE_BYTES = 256


def whole_number(name: str, value: Any, least: int) -> int:
    number = operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None
    if number is None or not least <= number < 2**63:
        shown = "so large a one" if number and number.bit_length() > 63 else reprlib.repr(value)
        raise UsageError(f"{name} must be a whole number from {least} to 2**63 - 1, not {shown}.")
    return number


class Encoder:
    """Larger tensors stay out of the JSON. They are collected in `chunks`, with keys under `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.chunks: list[Chunk] = []
        self._prefix = prefix

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {_TAG: "float", "value": repr(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, path)
        if isinstance(value, (list, tuple)):
            items = [self.encode(item, f"{path}[{index}]") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {_TAG: "tuple", "value": items}
        if isinstance(value, Mapping):
            return self._encode_mapping(value, path)
        if isinstance(value, bytes):
            return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype):
            return {_TAG: "dtype", "value": dtype_name(value)}
        raise UsageError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold, since it has no pickles. "
            "Use numbers, strings, lists, tuples, dicts and tensors."
        )

    def _encode_mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        items = [
            [self.encode(key, path), self.encode(item, f"{path}[{key!r}]")] for key, item in value.items()
        ]
        if isinstance(value, collections.Counter):
            return {_TAG: "counter", "value": items}
        plain = all(isinstance(key, str) and key != _TAG for key in value)
        return dict(items) if plain else {_TAG: "dict", "value": items}

    def _encode_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        check_storable(path, tensor)
        if tensor.nbytes > _INLINE_BYTES:
            self.chunks.append(Chunk.whole(f"{self._prefix}/{len(self.chunks)}", tensor))
            return {_TAG: "stored", "value": self.chunks[-1].key}
        data = base64.b64encode(raw_bytes(flatten(tensor, range(tensor.dim())).cpu())).decode()
        return {_TAG: "tensor", "value": [dtype_name(tensor.dtype), list(tensor.shape), data]}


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
