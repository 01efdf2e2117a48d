"""A model's state under names that no wrapper has touched."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.checkpoint.chunks import Chunk, check_storable
from gradslab.checkpoint.manifest import Json, Manifest
from gradslab.checkpoint.storage import read_whole
from gradslab.checkpoint.values import Encoder, decode
from gradslab.ddp.handle import reducer_of
from gradslab.ddp.wrappers import unwrap_model
from gradslab.errors import UsageError


def some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


class ModelState:
    """Refers to the live tensors, and copies none."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.module = unwrap_model(model)
        self.reducer = reducer_of(self.module)
        self._live = self.module.state_dict(keep_vars=True)
        self._names = {_torch.plain_name(name): name for name in self._live}
        self._tensors: dict[str, torch.Tensor] = {}
        self._first_name: dict[str, str] = {}
        """For a tied tensor's every name, the one that it is stored under."""
        self.names_by_id: dict[int, str] = {}
        for name, live_name in self._names.items():
            value = self._live[live_name]
            if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                check_storable(name, value)
                self._tensors[name] = value
                self._first_name[name] = self.names_by_id.setdefault(id(value), name)

    @property
    def device(self) -> torch.device:
        devices = (tensor.device for tensor in self._tensors.values() if tensor.device.type != "cpu")
        return next(devices, torch.device("cpu"))

    def signature(self) -> list[Any]:
        return [(name, tuple(tensor.shape), str(tensor.dtype)) for name, tensor in self._tensors.items()]

    def parameters(self) -> list[Chunk]:
        """The same on every rank."""
        return self._chunks(parameters=True)

    def buffers(self) -> list[Chunk]:
        """They may differ between ranks. As in DDP, rank 0's count."""
        return self._chunks(parameters=False)

    def _chunks(self, parameters: bool) -> list[Chunk]:
        return [
            Chunk.whole(f"model/{name}", tensor)
            for name, tensor in self._tensors.items()
            if self._first_name[name] == name and isinstance(tensor, nn.Parameter) == parameters
        ]

    def header(self, encoder: Encoder) -> Json:
        others = {name: self._live[live] for name, live in self._names.items() if name not in self._tensors}
        return {
            "tensors": {name: f"model/{first}" for name, first in self._first_name.items()},
            "values": {name: encoder.encode(value, name) for name, value in others.items()},
        }

    def read(self, manifest: Manifest) -> dict[str, Any]:
        """A state dict that fits this model, which is not changed yet."""
        header = manifest.document["model"]
        self._check_fit(manifest)
        stored = read_whole(manifest, set(header["tensors"].values()))
        saved = {name: stored[key] for name, key in header["tensors"].items()}
        for name, first in self._first_name.items():
            if saved[name] is not saved[first] and not torch.equal(saved[name], saved[first]):
                raise UsageError(
                    f"{name} is tied to {first} here, but they differ in {manifest.path}. Untie them."
                )
        for name, node in header["values"].items():
            saved[name] = decode(manifest, node)
        state = copy.copy(self._live)  # Keeps the modules' version numbers.
        state.update({self._names[name]: value for name, value in saved.items()})
        return state

    def load(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state)

    def _check_fit(self, manifest: Manifest) -> None:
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
