"""Rank-local state in torch.distributed.checkpoint, which takes equal keys for replicas and keeps one.

In `get_state_dict` each such value lies one level down, under a key that names the rank. A tensor from a
plain `state_dict()` has no such key, and so refuses to go into that kind of checkpoint.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from gradslab import _torch
from gradslab.ddp.dtensors import is_dtensor
from gradslab.ddp.hooks import ModuleHook
from gradslab.ddp.structure import ignored_names, ignored_tensors
from gradslab.errors import UsageError
from gradslab.tensors import operation_name


class OwnTensor(torch.Tensor):
    """Whatever is made from it is an ordinary tensor, in a file too."""

    owner_name: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation_name(function) in ("copy_", "new_empty") and _torch.checkpoint_is_staging():
            next(each for each in args if isinstance(each, cls)).__create_chunk_list__()
        args, kwargs = _torch.map_tensors(plain, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return copy.deepcopy(plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __create_chunk_list__(self, *ignored: Any) -> NoReturn:
        raise UsageError(
            f"{self.owner_name} is each rank's own, and torch.distributed.checkpoint would keep one rank's. "
            "Give it the results of get_state_dict(), or use gradslab.save_checkpoint()."
        )

    __create_write_items__ = __create_chunk_list__


def plain(value: Any) -> Any:
    if not isinstance(value, OwnTensor):
        return value
    with _torch.without_subclass_hooks():
        return torch.Tensor.as_subclass(value, torch.Tensor)


def _marked(value: Any, name: str) -> Any:
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return value
    own = value.as_subclass(OwnTensor)
    own.owner_name = name
    return own


def _tag() -> str:
    """With the rank count in it, a load at another finds none of its keys, and says so."""
    return f"rank_{dist.get_rank()}_of_{dist.get_world_size()}"


def _applies() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def _refuse(options: Any, *names: str) -> None:
    if name := next((name for name in names if getattr(options, name, False)), None):
        raise UsageError(
            f"With {name}, the parameters on DDP's ignore list would not stay each rank's own. Leave that "
            "option out."
        )


def _is_one_for_all(value: Any, name: str) -> bool:
    """A DTensor over all ranks says itself where it lies."""
    if is_dtensor(value) and value.device_mesh.size() < dist.get_world_size():
        raise UsageError(
            f"{name} is a DTensor on DDP's ignore list, so torch.distributed.checkpoint would take different "
            "ranks' for replicas. Put it on a mesh of all ranks, or save it yourself."
        )
    return is_dtensor(value)


def _own(value: Any) -> Any:
    if not (isinstance(value, Mapping) and any(str(key).startswith("rank_") for key in value)):
        return value
    others = [key for key in value if str(key).startswith("rank_") and "_of_" in key and key != _tag()]
    if others and _tag() not in value:
        raise UsageError(f"This state is that of {others[0]}, not {_tag()}. Load each rank's own.")
    return value.get(_tag(), value)


def mark_optimizer_state(
    packed: dict[str, Any], optimizer: torch.optim.Optimizer, names: Mapping[int, str]
) -> dict[str, Any]:
    """`names` has the rank-local parameters by their number in this `state_dict`."""
    if not (names and _applies()):
        return packed
    options, state = _torch.checkpoint_options("get_optim"), dict(packed["state"])
    _refuse(options, "full_state_dict", "flatten_optimizer_state_dict")
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # torch finds a group's settings by the names in it, of which it keeps one rank's.
    groups = {"groups": [{k: v for k, v in g.items() if k != "params"} for g in packed["param_groups"]]}
    for number, name in ((number, name) for number, name in names.items() if state.get(number)):
        if options is None:
            state[number] = {
                key: _marked(value, name) if key != "step" else value for key, value in state[number].items()
            }
        elif parameters[number].requires_grad and not _is_one_for_all(parameters[number], name):
            state[number], groups = {_tag(): {"state": state[number], **groups}}, {}
    return packed | {"state": state}


def own_optimizer_state(packed: Any, names: Mapping[int, str]) -> Any:
    """The inverse of `mark_optimizer_state`."""
    if not (
        names and _applies() and isinstance(packed, Mapping) and isinstance(packed.get("state"), Mapping)
    ):
        return packed
    _refuse(_torch.checkpoint_options("load_optim"), "full_state_dict")
    result = {**packed, "state": dict(packed["state"])}
    for key, entry in packed["state"].items():
        if (own := _own(entry)) is not entry:
            result["state"][key] = own["state"]
            if "groups" in own:
                pairs = zip(own["groups"], packed["param_groups"], strict=True)
                result["param_groups"] = [{**saved, "params": group["params"]} for saved, group in pairs]
    return result


class RankLocalState:
    """Does that for a wrapped module, and for the stock optimizers that step its rank-local parameters."""

    def __init__(self, module: nn.Module) -> None:
        self._listed, own = ignored_names(module), set(map(id, ignored_tensors(module)))
        self._names = {
            id(p): _torch.plain_name(name) for name, p in module.named_parameters() if id(p) in own
        }
        self._watched: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        module = _torch.wrapped_by(module) if _torch.is_compiled_wrapper(module) else module
        self._undo: list[Callable[[], None]] = [
            module.register_state_dict_post_hook(ModuleHook(self._after_state_dict)).remove,
            module.register_load_state_dict_pre_hook(ModuleHook(self._before_load)).remove,
            _torch.on_checkpoint_naming(module, ModuleHook(self._while_naming, in_copies=dict)),
        ]

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _keys(self, state: dict[str, Any], prefix: str) -> list[str]:
        inside = (key for key in state if key.startswith(prefix))
        return [key for key in inside if _torch.plain_name(key.removeprefix(prefix)) in self._listed]

    def _after_state_dict(self, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        options = _torch.checkpoint_options("get_model")
        _refuse(options, "full_state_dict")
        live = set(map(id, module.buffers()))  # as `keep_vars` gives them
        for key in (key for key in self._keys(state, prefix) if id(state[key]) not in live):
            if options is None:
                state[key] = _marked(state[key], key)
            elif not _is_one_for_all(state[key], key):
                state[key] = {_tag(): state[key]}

    def _before_load(self, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _refuse(_torch.checkpoint_options("load_model"), "broadcast_from_rank0")
        state.update({key: plain(_own(state[key])) for key in self._keys(state, prefix)})

    def _while_naming(self) -> dict[str, str]:
        """An optimizer whose state was loaded may not have stepped yet. No name is changed."""
        for optimizer in _torch.checkpoint_optimizers():
            self.watch(optimizer)
        return {}

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer in self._watched or hasattr(optimizer, "named_state"):  # ours marks its own
            return
        if any(id(each) in self._names for group in optimizer.param_groups for each in group["params"]):
            self._watched.add(optimizer)
            self._undo += [
                optimizer.register_state_dict_post_hook(partial(self._convert, True)).remove,
                optimizer.register_load_state_dict_pre_hook(partial(self._convert, False)).remove,
            ]

    def _convert(self, saving: bool, optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> Any:
        ids = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
        names = {number: self._names[key] for number, key in enumerate(ids) if key in self._names}
        return (
            mark_optimizer_state(packed, optimizer, names) if saving else own_optimizer_state(packed, names)
        )
