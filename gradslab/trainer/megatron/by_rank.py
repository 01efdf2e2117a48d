"""The `torch` format: a file for each tensor-parallel rank of each pipeline stage."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import torch

from gradslab.errors import CheckpointError, UsageError
from gradslab.shards import MASTER
from gradslab.trainer.megatron import buffers, names
from gradslab.trainer.megatron.adam import STATE_KEYS, SavedOptimizer, UnreadableError, inner_state, unchain
from gradslab.trainer.megatron.arguments import arguments_of
from gradslab.trainer.megatron.pickles import load_file, map_file

_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?")
_MODEL_FILE, _BUFFER_FILE = "model_optim_rng.pt", "distrib_optim.pt"
_OF_ONE_RUN = ("seed", "lr", "weight_decay", "global_batch_size", "train_iters", "consumed_train_samples")


@dataclass
class _Rank:
    folder: Path
    saved: dict[str, Any]
    chunks: list[dict[str, torch.Tensor]] = field(default_factory=list)
    """The weights of each virtual stage, by our names, in the order of its parameters."""

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        return {name: weight for chunk in self.chunks for name, weight in chunk.items()}

    @property
    def run(self) -> list[Any]:
        """What all ranks of one save agree on."""
        arguments = arguments_of(self.saved)
        return [self.saved.get("iteration"), *map(arguments.get, _OF_ONE_RUN)]


class RankFiles:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._pipelines = [
            [_Rank(folder, load_file(folder / _MODEL_FILE)) for folder in stages] for stages in _folders(path)
        ]
        self.common = self._pipelines[0][0].saved
        self._check_complete()
        self._weights = [self._name_weights(stages) for stages in self._pipelines]
        self._check_distinct()
        self.shapes: names.Shapes = {
            name: tuple(
                size * len(self._weights) if at == names.split_dimension(name) else size
                for at, size in enumerate(weight.shape)
            )
            for name, weight in self._weights[0].items()
        }

    def _check_complete(self) -> None:
        arguments = arguments_of(self.common)
        for kind, found in (("tensor", len(self._pipelines)), ("pipeline", len(self._pipelines[0]))):
            if (saved := arguments.get(f"{kind}_model_parallel_size", found)) != found:
                raise CheckpointError(
                    f"{self._path} was saved by {saved} {kind}-parallel ranks, and has the folders of"
                    f" {found}. Copy the other mp_rank folders there; each host may have kept its own."
                )
        ranks = [rank for stages in self._pipelines for rank in stages]
        if stray := next((rank for rank in ranks if rank.run != ranks[0].run), None):
            raise CheckpointError(
                f"{stray.folder} is of another iteration or run than {ranks[0].folder}. Restore it from a"
                " copy."
            )

    def _check_distinct(self) -> None:
        """Only their folders tell the tensor-parallel ranks apart."""
        for one, other in (
            pair for stage in zip(*self._pipelines, strict=True) for pair in combinations(stage, 2)
        ):
            name = next((name for name in one.weights if name.endswith("qkv.weight")), None)
            if name and torch.equal(one.weights[name], other.weights[name]):
                raise CheckpointError(f"{other.folder} is a copy of {one.folder}. Restore the rank's own.")

    def _name_weights(self, stages: list[_Rank]) -> dict[str, torch.Tensor]:
        """Each stage counts its layers from 0. The model runs through all stages, then their next chunks."""
        chunks = [key for key in self.common if re.fullmatch(r"model\d*", key)]
        layers: dict[object, int] = {}
        for key, (stage, rank) in product(sorted(chunks, key=lambda k: (len(k), k)), enumerate(stages)):
            tensors = [(*names.translate(k, self._path), v) for k, v in _flatten(rank.saved[key])]
            for layer in sorted({layer for _, layer, _ in tensors if layer is not None}):
                layers[key, stage, layer] = len(layers)
            rank.chunks.append({name.format(layers.get((key, stage, at))): v for name, at, v in tensors})
        return {name: weight for rank in stages for name, weight in rank.weights.items()}

    def read(self, name: str) -> torch.Tensor:
        return names.join(name, [weights[name] for weights in self._weights], self.shapes)

    def archives(self, optimizer: bool) -> list[tuple[Path, Callable[[], memoryview]]]:
        wanted = (_MODEL_FILE, _BUFFER_FILE) if optimizer else (_MODEL_FILE,)
        files = (rank.folder / name for stages in self._pipelines for rank in stages for name in wanted)
        return [(file, partial(map_file, file)) for file in files if file.exists()]

    def optimizer(self, wanted: names.Shapes) -> SavedOptimizer:
        header = unchain(self.common["optimizer"])
        if "state" not in inner_state(header):
            located = [{k: v for rank in s for k, v in _in_buffers(rank).items()} for s in self._pipelines]
            return buffers.assemble(header, located, wanted)
        states = [{k: v for rank in s for k, v in _in_groups(rank).items()} for s in self._pipelines]

        def read(name: str, key: str) -> torch.Tensor:
            return names.join(name, [state[name][key] for state in states], self.shapes)

        return SavedOptimizer(header, tuple(states[0][names.EMBEDDING]), read)


def _folders(path: Path) -> list[list[Path]]:
    """By tensor-parallel rank and pipeline stage."""
    found = {}
    for folder in path.glob("mp_rank_*"):
        if not (match := _FOLDER.fullmatch(folder.name)):
            raise UsageError(
                f"{path} holds {folder.name}, as DeepSpeed's and expert-parallel checkpoints do, which cannot"
                " be loaded. Convert it to a Hugging Face model, and use --init-from-hf."
            )
        found[int(match[1]), int(match[2] or 0)] = folder
    ranks, stages = (range(max(place[axis] for place in found) + 1) for axis in range(2))
    if missing := next((place for place in product(ranks, stages) if place not in found), None):
        raise CheckpointError(
            f"{path} has no folder for tensor-parallel rank {missing[0]} of pipeline stage {missing[1]}."
            " Copy it there; each host may have kept its own."
        )
    return [[found[rank, stage] for stage in stages] for rank in ranks]


def _flatten(saved: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in saved.items():
        if isinstance(value, dict) and names.is_parameter(key):
            yield from _flatten(value, f"{prefix}{key}.")
        elif torch.is_tensor(value) and names.is_parameter(key):
            yield prefix + key, value


def _in_buffers(rank: _Rank) -> buffers.Located:
    """The distributed optimizer has a buffer for each virtual stage."""
    if not (file := rank.folder / _BUFFER_FILE).exists():
        raise UnreadableError(f"{file} is missing")
    found: buffers.Located = {}
    chunks = [chunk for chunk in rank.chunks if chunk]
    for chunk, buckets in zip(chunks, buffers.buckets_of(unchain(load_file(file))), strict=False):
        found |= buffers.locate(buckets, [buffers.Landmark.of(*each) for each in reversed(chunk.items())])
    return found


_EXEMPT_FROM_DECAY: tuple[Callable[[str], bool], ...] = (
    lambda name: name.endswith(("bias", "norm.weight")),
    lambda name: name.endswith("bias"),  # AscendSpeed's RMSNorm
    lambda name: name.endswith(("bias", "norm.weight")) and not re.search("(query|key)_norm", name),
)


def _in_groups(rank: _Rank) -> dict[str, dict[str, torch.Tensor]]:
    """torch numbers the parameters group by group. The rule that made the groups is told by the shapes."""
    header, weights = unchain(rank.saved["optimizer"]), rank.weights
    inner = inner_state(header)
    masters = header.get("fp32_from_fp16_params", header.get("fp32_from_fp16"))
    groups = {}
    for number, group in enumerate(inner["param_groups"]):
        states = [
            {STATE_KEYS[key]: value for key, value in inner["state"].get(at, {}).items() if key in STATE_KEYS}
            for at in group["params"]
        ]
        if not all(states):
            raise UnreadableError("some parameters have no moments")
        if masters and len(masters[number]) != len(states):
            raise UnreadableError("only some parameters have master weights")
        for state, master in zip(states, masters[number] if masters else (), strict=False):
            state[MASTER] = master
        groups[tuple(next(iter(state.values())).shape for state in states)] = states
    for exempt, decoupled in product(_EXEMPT_FROM_DECAY, (False, True)):
        members: dict[object, list[str]] = {}
        for name in weights:
            apart = decoupled and name in (names.EMBEDDING, names.OUTPUT)
            members.setdefault((exempt(name), apart), []).append(name)
        matched = [groups.get(tuple(weights[name].shape for name in each)) for each in members.values()]
        if all(matched):
            pairs = zip(members.values(), matched, strict=True)
            return {
                name: state for each, group in pairs for name, state in zip(each, group or (), strict=True)
            }
    raise UnreadableError("its parameter groups are not Megatron's usual ones")
