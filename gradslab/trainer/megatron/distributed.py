"""The `torch_dist` format: an index of whole tensors, whose chunks are archives inside the ranks' files."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gradslab.trainer.megatron import buffers, names
from gradslab.trainer.megatron.adam import STATE_KEYS, SavedOptimizer, UnreadableError, unchain
from gradslab.trainer.megatron.arguments import arguments_of
from gradslab.trainer.megatron.pickles import load_archive, load_file, load_pickle, map_file, reading

_BUFFERS = "optimizer.distributed.dp_group_idx_"
_BUCKET = re.compile(rf"{_BUFFERS}(\d+)\.gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)")
_LAYER_ORDERS = (
    "attention_norm out qkv query_norm key_norm mlp_norm up down",
    "out attention_norm qkv query_norm key_norm mlp_norm up down",
    "attention_norm qkv query_norm key_norm out mlp_norm up down",
)
"""Of a layer's parameters: in the local spec, in Transformer Engine's, and in the order of their use."""


class _Place(NamedTuple):
    file: str
    offset: int
    length: int


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    place: _Place


class _Store:
    """torch's distributed checkpoint, whose own reader would unpickle the index without restraint."""

    def __init__(self, path: Path) -> None:
        self._path = path
        index = load_pickle(path / ".metadata").fields
        places = {
            (key.fields["fqn"], tuple(key.fields.get("offset") or ())): _Place(
                *(value.fields[field] for field in ("relative_path", "offset", "length"))
            )
            for key, value in index["storage_data"].items()
        }
        self.shapes: names.Shapes = {}
        self._chunks: dict[str, list[_Chunk]] = {}
        self.objects: dict[str, _Place] = {}
        for stored, entry in index["state_dict_metadata"].items():
            key = stored.removeprefix("chained_0.")
            if not entry.fields:
                self.objects[key.partition("/")[0]] = places[stored, ()]
                continue
            self.shapes[key] = entry.fields["size"]
            boxes = sorted(
                (chunk.fields["offsets"], chunk.fields["sizes"]) for chunk in entry.fields["chunks"]
            )
            self._chunks[key] = [_Chunk(*box, places[stored, box[0]]) for box in boxes if math.prod(box[1])]
        self._places = {place: "optimizer." in key for (key, _), place in places.items()}
        """Whether each is the optimizer's."""
        self._files: dict[str, memoryview] = {}
        for place in self._places:
            with reading(path / place.file):
                self._bytes(place)

    def _bytes(self, place: _Place) -> memoryview:
        if place.file not in self._files:
            self._files[place.file] = map_file(self._path / Path(place.file).name)
        if len(self._files[place.file]) < place.offset + place.length:
            raise EOFError("it is shorter than the index says")
        return self._files[place.file][place.offset : place.offset + place.length]

    def _load(self, place: _Place) -> Any:
        with reading(self._path / place.file):
            return load_archive(self._bytes(place))

    def archives(self, optimizer: bool) -> list[tuple[Path, Callable[[], memoryview]]]:
        places = sorted(place for place, optional in self._places.items() if optimizer or not optional)
        return [(self._path / place.file, partial(self._bytes, place)) for place in places]

    def object(self, key: str) -> Any:
        return self._load(self.objects[key])[0]

    def tensor(self, key: str, layer: int | None) -> torch.Tensor:
        """All of it, or one `layer` of a stack."""
        first = 0 if layer is None else 1
        whole, filled = None, 0
        for offsets, sizes, place in self._chunks[key]:
            if layer is None or offsets[0] <= layer < offsets[0] + sizes[0]:
                part = self._load(place).reshape(sizes)
                part = part if layer is None else part[layer - offsets[0]]
                whole = part.new_empty(self.shapes[key][first:]) if whole is None else whole
                box = zip(offsets[first:], sizes[first:], strict=True)
                whole[tuple(slice(start, start + size) for start, size in box)] = part
                filled += part.numel()
        if whole is None or filled != whole.numel():
            raise ValueError(f"its chunks do not cover {key}")
        return whole

    def flat(self, key: str) -> buffers.Flat:
        pieces, position = [], 0
        for (offset,), (size,), place in self._chunks[key]:
            if offset != position:
                raise ValueError(f"its chunks do not cover {key}")
            pieces.append(self._load(place))
            position += size
        return buffers.Flat(pieces)


class DistributedFiles:
    def __init__(self, path: Path) -> None:
        self._store = store = _Store(path)
        self.archives = store.archives
        inside = "common_state" in store.objects
        self.common: dict[str, Any] = (
            store.object("common_state") if inside else load_file(path / "common.pt")
        )
        self._sources: dict[str, tuple[str, int | None]] = {}
        """The key of each parameter, and its place if the key is a stack of layers."""
        for key, shape in store.shapes.items():
            if re.match(r"(chained_\d+\.)?optimizer\.", key) or not names.is_parameter(key):
                continue
            name, number = names.translate(key, path)
            stacked = "{}" in name and number is None
            for layer in range(shape[0]) if stacked else [None]:
                self._sources[name.format(layer if stacked else number)] = key, layer
        self.shapes = {name: store.shapes[key][at is not None :] for name, (key, at) in self._sources.items()}

    def read(self, name: str) -> torch.Tensor:
        return self._store.tensor(*self._sources[name])

    def optimizer(self, wanted: names.Shapes) -> SavedOptimizer:
        store = self._store
        header = dict(unchain(self.common["optimizer"]))
        for key in ("optimizer", "grad_scaler"):
            if f"{_BUFFERS}0.{key}" in store.objects:
                header[key] = store.object(f"{_BUFFERS}0.{key}")
        embedding = self._sources[names.EMBEDDING][0]
        keys = {
            ours: key
            for key, ours in STATE_KEYS.items()
            if f"optimizer.state.{key}.{embedding}" in store.shapes
        }
        if keys:
            return SavedOptimizer(header, tuple(keys), lambda name, key: self._read_state(name, keys[key]))
        if not (found := self._buffers()):
            raise UnreadableError(f"its form, {header.get('param_state_sharding_type')}, is not known")
        return buffers.assemble(header, self._locate(found), wanted)

    def _read_state(self, name: str, state_key: str) -> torch.Tensor:
        key, layer = self._sources[name]
        state, shape = self._store.tensor(f"optimizer.state.{state_key}.{key}", layer), self.shapes[name]
        if state.dim() == len(shape):
            return state
        # In the form fully_sharded_model_space, it is a grid of flattened blocks.
        grid = state.shape[:-1]
        blocks = state.view(*grid, *(size // count for size, count in zip(shape, grid, strict=True)))
        return blocks.permute([axis + half for axis in range(len(grid)) for half in (0, len(grid))]).reshape(
            shape
        )

    def _buffers(self) -> list[tuple[int, Sequence[buffers.Bucket]]]:
        """Each buffer's buckets, after the number of its model-parallel rank."""
        store = self._store
        found: dict[tuple[int, int], dict[int, dict[str, buffers.Flat]]] = {}
        for key in store.shapes:
            if (match := _BUCKET.fullmatch(key)) and match[4] in STATE_KEYS:
                rank, buffer, bucket = map(int, match.groups()[:3])
                found.setdefault((rank, buffer), {}).setdefault(bucket, {})[match[4]] = store.flat(key)
        gathered = [m for key in store.objects if (m := re.fullmatch(rf"{_BUFFERS}(\d+)\.param_state", key))]
        return [
            *((rank, [buckets[at] for at in sorted(buckets)]) for (rank, _), buckets in found.items()),
            *((int(m[1]), buckets) for m in gathered for buckets in buffers.buckets_of(store.object(m[0]))),
        ]

    def _locate(self, found: list[tuple[int, Sequence[buffers.Bucket]]]) -> list[buffers.Located]:
        """A buffer holds a run of the model's parameters. Which run, and in which order, is not saved."""
        ranks = arguments_of(self.common).get("tensor_model_parallel_size", 1)
        marks = {
            name: [
                buffers.Landmark.of(name, part)
                for part in names.split(name, self.read(name), ranks, self.shapes)
            ]
            for name in self.shapes
        }
        # The last stage has its own copy of a tied embedding.
        marks.setdefault(names.OUTPUT, [mark._replace(name=names.OUTPUT) for mark in marks[names.EMBEDDING]])
        orders = [
            sorted(marks, key=partial(_position, order.split()), reverse=True) for order in _LAYER_ORDERS
        ]
        located: list[buffers.Located] = [{} for _ in range(ranks)]
        for number, buckets in found:
            rank = number % ranks
            lists = [[marks[name][rank] for name in order] for order in orders]
            # Later starts first: a stage that has nothing but the embedding also matches the tied output.
            starts = [at for at, name in enumerate(orders[0]) if _can_end_stage(name, orders[0][at - 1])][
                ::-1
            ]
            tries = (buffers.locate(buckets, each[start:]) for each in lists for start in starts)
            located[rank] = max(tries, key=len) | located[rank]
        return located


def _position(layer_order: list[str], name: str) -> tuple[int, ...]:
    """Sorts parameters as Megatron's model lists them."""
    module, _, kind = name.rpartition(".")
    if match := re.fullmatch(r"blocks\.(\d+)\.(?:\w+\.)?(\w+)", module):
        return 2, int(match[1]), layer_order.index(match[2]), kind == "bias"
    return {"embedding": 0, "positions": 1, "final_norm": 3, "output": 4}[module], kind == "bias"


def _can_end_stage(name: str, following: str) -> bool:
    return name.split(".")[:2] != following.split(".")[:2]
