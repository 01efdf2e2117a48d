"""A model's state under names that no wrapper has touched."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.agreement import some
from gradslab.checkpoint.backup import Backup
from gradslab.checkpoint.chunks import Chunk, check_storable, own_elements, split_window
from gradslab.checkpoint.items import Item, Kind, own_prefix
from gradslab.checkpoint.manifest import Json, Manifest
from gradslab.checkpoint.reading import Reads, scratch_device
from gradslab.checkpoint.values import Encoder, decode
from gradslab.ddp.dtensors import is_dtensor, ranks_of
from gradslab.ddp.handle import Reducer, reducer_of
from gradslab.ddp.structure import ignored_tensors
from gradslab.ddp.wrappers import unwrap_model
from gradslab.errors import UsageError
from gradslab.shards import Shard


def _loads_in_its_own_way(module: nn.Module) -> bool:
    """torch's and gradslab's own hooks only rename keys, or add those that old files lack."""
    homes = (getattr(function, "__module__", None) or "" for function in _torch.state_loaders(module))
    return not all(home.startswith(("torch.nn.", "torch.distributed.", "gradslab.")) for home in homes)


def _is_expanded(tensor: torch.Tensor) -> bool:
    """torch refuses to write to such a tensor."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _has_extra_state(module: nn.Module) -> bool:
    names = "get_extra_state", "set_extra_state"
    return all(getattr(type(module), name) is not getattr(nn.Module, name) for name in names)


class ModelState:
    """Refers to the live tensors, and copies none."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.module = unwrap_model(model)
        self._live = self.module.state_dict(keep_vars=True)
        self._names = {_torch.plain_name(name): name for name in self._live}
        self._tensors: dict[str, torch.Tensor] = {}
        self._first_name: dict[str, str] = {}
        """For a tied tensor's every name, the one that it is stored under."""
        self.names_by_id: dict[int, str] = {}
        for name, live_name in self._names.items():
            value = self._live[live_name]
            if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                check_storable(name, own_elements(value))
                self._tensors[name] = value
                self._first_name[name] = self.names_by_id.setdefault(id(value), name)
        windows = {name: split_window(name, tensor) for name, tensor in self._tensors.items()}
        self._windows = {name: window for name, window in windows.items() if window is not None}
        """This rank's part of each DTensor that is split."""
        self.has_dtensors = any(map(is_dtensor, self._tensors.values()))
        listed = {id(tensor) for module in self.module.modules() for tensor in ignored_tensors(module)}
        self.rank_local = {name for name, each in self._tensors.items() if id(each) in listed}
        """The names on DDP's ignore list. Other ranks may have others, or other shapes."""
        self.reducers: dict[str, Reducer] = {}
        """Each wrapper goes by the name of its first parameter."""
        self.wrapper_of: dict[str, str] = {}
        self._find_reducers()
        self.rank_local = {
            name
            for name in self.rank_local - self._windows.keys()
            if self._first_name[name] not in self.wrapper_of  # a submodule's own list does not count
        }
        self._shards = self._find_shards()
        """By the id of each parameter of which this rank holds a part. Reading one would gather it."""

    def _find_shards(self) -> dict[int, Shard]:
        found = (
            (id(parameter), reducer.weight_shard(parameter))
            for reducer in self._sharding()
            for parameter in reducer.module.parameters()
        )
        return {key: shard for key, shard in found if shard is not None}

    def _sharding(self) -> list[Reducer]:
        return [reducer for reducer in self.reducers.values() if reducer.options.shards_weights]

    def _shards_written(self) -> None:
        for reducer in self._sharding():
            reducer.weights_written()

    def _find_reducers(self) -> None:
        rest = [each for each in self.module.parameters() if id(each) in self.names_by_id]
        while (reducer := reducer_of(nn.ParameterList(rest))) is not None:
            wrapped = set(map(id, reducer.module.parameters()))
            wrapped -= set(map(id, ignored_tensors(reducer.module)))
            if not (names := [self.names_by_id[id(each)] for each in rest if id(each) in wrapped]):
                return
            self.reducers[names[0]] = reducer
            self.wrapper_of |= dict.fromkeys(names, names[0])
            rest = [each for each in rest if id(each) not in wrapped]

    def signature(self) -> list[Any]:
        tensors = [
            (self._first_name[name], tuple(tensor.shape), str(tensor.dtype), isinstance(tensor, nn.Parameter))
            for name, tensor in self._tensors.items()
            if name not in self.rank_local
        ]
        return [[name for name in self._names if name not in self.rank_local], tensors, list(self._windows)]

    def check_parts_are_among(self, ranks: set[int]) -> None:
        for name in self._windows:
            if not ranks_of(self._tensors[name].device_mesh) <= ranks:  # type: ignore[attr-defined]
                raise UsageError(
                    f"{name} is a DTensor with parts on ranks outside process_group. Save with all of its "
                    "mesh's ranks, as by leaving process_group out."
                )

    def _untied(self) -> dict[str, torch.Tensor]:
        """Those that this rank holds whole."""
        return {
            name: own_elements(tensor)
            for name, tensor in self._tensors.items()
            if self._first_name[name] == name and id(tensor) not in self._shards and name not in self._windows
        }

    def _sharded(self) -> dict[str, Shard]:
        return {
            self.names_by_id[key]: shard for key, shard in self._shards.items() if key in self.names_by_id
        }

    def _others(self) -> dict[str, Any]:
        return {name: self._live[live] for name, live in self._names.items() if name not in self._tensors}

    def items(self) -> list[Item]:
        weights = {name for name, each in self._tensors.items() if isinstance(each, nn.Parameter)}
        return [
            Item(Kind.PARAMETER, name, f"parameter {name}", value, [name], name in self.rank_local)
            if name in weights
            else Item(Kind.BUFFER, name, f"buffer {name}", value, (), name in self.rank_local)
            for name, value in (self._untied() | self._others()).items()
        ]

    def collect(self, rank: int, local: set[str]) -> tuple[list[Chunk], list[Chunk]]:
        """The tensors that are equal on all ranks, and this rank's own: its shards, and those in `local`."""
        untied = self._untied()
        common = [Chunk.whole(f"model/{name}", untied[name]) for name in untied if name not in local]
        own = [
            Chunk.whole(f"{own_prefix(rank)}model/{name}", untied[name]) for name in untied if name in local
        ]
        for name, shard in self._sharded().items():
            extent = shard.extent
            if extent.length or not (rank or math.prod(extent.shape)):
                own.append(Chunk(f"model/{name}", extent.shape, extent.dim_order, extent.offset, shard.data))
        own += [
            Chunk.whole(f"model/{name}", own_elements(self._tensors[name])).within(window)
            for name, window in self._windows.items()
            if self._first_name[name] == name and all(window.sizes)
        ]
        return common, own

    def header(self, encoder: Encoder, rank: int, local: set[str]) -> Json:
        """Rank 0's is whole. Another's has only what is in `local`."""
        tensors = {name: first for name, first in self._first_name.items() if not rank or first in local}
        others = {name: value for name, value in self._others().items() if not rank or name in local}
        return {
            "tensors": {name: f"{own_prefix(rank)}model/{first}" for name, first in tensors.items()},
            "values": {name: encoder.encode(value, name) for name, value in others.items()},
        }

    def back_up(self, backup: Backup) -> None:
        """The parameters too, in case a state_dict hook has given copies of them."""
        modules = list(self.module.modules())
        distinct = {id(each): each for each in (*self._tensors.values(), *self.module.parameters())}
        distinct |= {key: shard.data for key, shard in self._shards.items()}
        tensors = [each for each in map(own_elements, distinct.values()) if not _is_expanded(each)]
        kept = backup.keep(tensors)
        members = [
            (module, name, tensor)
            for module in modules
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
        ]
        extras = [(each, copy.deepcopy(each.get_extra_state())) for each in modules if _has_extra_state(each)]

        def restore() -> None:
            self._find_shards()  # What hooks wrote to gathered weights must not reach the shards afterwards.
            for tensor, old in zip(tensors, kept, strict=True):
                old.copy_to(tensor)
            torch.autograd.graph.increment_version(list(filter(is_dtensor, distinct.values())))
            self._shards_written()
            for module, name, tensor in members:
                if getattr(module, name, None) is not tensor:  # A hook has put another in its place.
                    setattr(module, name, tensor)
            for module, state in extras:
                module.set_extra_state(state)

        backup.on_failure(restore)

    def check_fit(self, reads: Reads, compare_ties: bool) -> Callable[[], None]:
        """Raises if the checkpoint is of another model. Returns the part of the check that needs `reads`."""
        manifest = reads.manifest
        self._check_names_and_shapes(manifest)
        keys = manifest.document["model"]["tensors"]
        stored_apart = [
            (name, first, reads.whole(keys[name]), reads.whole(keys[first]))
            for name, first in self._first_name.items()
            if compare_ties and keys.get(name) != keys.get(first)
        ]

        def check_ties() -> None:
            for name, first, *pair in stored_apart:
                if not torch.equal(*pair):
                    raise UsageError(
                        f"{name} is tied to {first} here, but they differ in {manifest.path}. Untie them."
                    )

        return check_ties

    def state_to_load(self, reads: Reads, device: torch.device) -> dict[str, Any]:
        """A state dict that `reads` will fill. Where it can, it holds the live tensors themselves.

        Shards are filled in place too, and their parameters are left out.
        """
        header = reads.manifest.document["model"]
        apart = self._loaded_by_user_code()
        scratch = scratch_device(device, sum(self._tensors[name].nbytes for name in apart))
        saved = {name: decode(node, reads.whole) for name, node in header["values"].items()}
        firsts = {name: self._first_name.get(name, name) for name in header["tensors"]}
        shards = {name: shard for name, shard in self._sharded().items() if name not in apart}
        for first in dict.fromkeys(firsts.values()):
            key = header["tensors"][first]
            if first in shards:
                reads.into_shard(key, shards[first])
            elif is_dtensor(live := self._tensors.get(first)):
                saved[first] = torch.empty_like(live) if first in apart else live.detach()  # type: ignore[arg-type,union-attr]
                reads.into(key, own_elements(saved[first]), self._windows.get(first))
            elif first in self._tensors and first not in apart:
                saved[first] = reads.into(key, self._tensors[first].detach())
            else:
                saved[first] = reads.whole(key, scratch)
        saved |= {name: saved[first] for name, first in firsts.items() if first not in shards}
        state = copy.copy(self._live)  # Keeps the modules' version numbers.
        state.update({self._names[name]: value for name, value in saved.items()})
        for name, first in firsts.items():
            if first in shards:
                del state[self._names[name]]
        return state

    def load(self, state: dict[str, Any]) -> None:
        """Runs the model's hooks and sets its extra state. torch does not copy a tensor onto itself."""
        if not self._shards:
            self.module.load_state_dict(state)
            return
        self._shards_written()
        left_out = self._live.keys() - state.keys()
        # torch names what is missing by its path, which has `module` wherever a wrapper lies on the way.
        sharded = {id(self._live[name]) for name in left_out}
        left_out |= {
            name for name, p in self.module.named_parameters(remove_duplicate=False) if id(p) in sharded
        }
        missing, unexpected = self.module.load_state_dict(state, strict=False)
        if strays := {*missing, *unexpected} - left_out:
            raise UsageError(f"The model's load hooks lose or add {some(strays)}. Keep the saved keys.")

    def _loaded_by_user_code(self) -> set[str]:
        """Such code may look at the old values, or put the saved ones elsewhere, so it gets a copy."""
        modules = self.module.named_modules(remove_duplicate=False)
        prefixes = tuple(
            _torch.plain_name(f"{name}.").lstrip(".")
            for name, module in modules
            if _loads_in_its_own_way(module)
        )
        return {
            self._first_name[name]
            for name, tensor in self._tensors.items()
            if name.startswith(prefixes)
            or (id(tensor) not in self._shards and type(own_elements(tensor).detach()) is not torch.Tensor)
        }

    def _check_names_and_shapes(self, manifest: Manifest) -> None:
        header, problems = manifest.document["model"], []
        saved = header["tensors"].keys() | header["values"].keys()
        if missing := self._names.keys() - saved:
            problems.append(f"it lacks {some(missing)}")
        if unexpected := saved - self._names.keys():
            problems.append(f"the model lacks {some(unexpected)}")
        shapes = {name: manifest.document["tensors"][key]["shape"] for name, key in header["tensors"].items()}
        reshaped = [
            f"{name} is {shapes[name]} there and {list(tensor.shape)} here"
            for name, tensor in self._tensors.items()
            if name in shapes and shapes[name] != list(tensor.shape)
        ]
        if reshaped:
            problems.append(some(reshaped))
        if problems:
            raise UsageError(
                f"{manifest.path} is of another model: {'; '.join(problems)}. "
                "Build the model that was saved, or load from another folder."
            )
