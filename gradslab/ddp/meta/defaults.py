"""The initialisation that the constructors of torch, Transformers and PEFT would have done."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def is_transformers_model(module: nn.Module) -> bool:
    return all(hasattr(type(module), name) for name in ("initialize_weights", "_init_weights"))


def inside_transformers(module: nn.Module) -> set[nn.Module]:
    """Transformers promises that its own method sets every tensor of these modules."""
    return {inner for each in module.modules() if is_transformers_model(each) for inner in each.modules()}


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _children_first(child, seen)
    yield module


def _lora_styles(module: nn.Module) -> dict[str, Any]:
    """How each adapter starts, if that needs nothing but its own layer's method."""
    configs = (vars(each).get("peft_config") or {} for each in module.modules())
    styles = {name: getattr(one, "init_lora_weights", None) for each in configs for name, one in each.items()}
    return {name: style for name, style in styles.items() if style in (True, "gaussian")}


def adapter_tensors(module: nn.Module) -> Iterator[tuple[Any, bool]]:
    """Those that PEFT has added, and whether `initialize` knows how they start."""
    styles = _lora_styles(module)
    for layer in module.modules():
        for table in getattr(type(layer), "adapter_layer_names", ()):
            for adapter, held in getattr(layer, table, {}).items():
                known = adapter in styles and table.startswith(("lora_A", "lora_B", "lora_embedding"))
                tensors = held.parameters() if isinstance(held, nn.Module) else [held]
                yield from ((tensor, known and hasattr(layer, "reset_lora_parameters")) for tensor in tensors)


def initialize(module: nn.Module) -> None:
    """In the constructors' order, so that a seed usually gives the weights of an ordinary build."""
    modules: list[Any] = list(_children_first(module, set()))
    for each in modules:
        vars(each).pop("_is_hf_initialized", None)
        for name in ("reset_parameters", "_reset_parameters"):
            if hasattr(type(each), name):
                getattr(each, name)()
                break
        if is_transformers_model(each):
            each.initialize_weights()
    for adapter, style in _lora_styles(module).items():
        for each in modules:
            if hasattr(type(each), "reset_lora_parameters"):
                each.reset_lora_parameters(adapter, style)
