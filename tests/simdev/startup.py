"""Gives this process the device, or the processes that it starts."""

import os
from pathlib import Path

import torch

from tests.simdev import backend, module, native, operators

RULES = tuple(backend.NAMES)
_ROOT = Path(__file__).resolve().parents[2]


def install(rules=None):
    """For good: torch cannot forget a device. `rules` defaults to the environment's."""
    if not hasattr(torch, "sim"):
        rules = rules or os.environ["SIMDEV_RULES"]
        native.library().sim_start(int(os.environ.get("SIMDEV_DEVICES", 8)))
        torch.utils.rename_privateuse1_backend("sim")
        torch._register_device_module("sim", module)
        torch.utils.generate_methods_for_privateuse1_backend()
        operators.register(rules)
        backend.register(rules)


def environment(rules="nccl"):
    """Variables under which `import torch` brings the device, by the entry point that torch_npu uses."""
    if rules not in RULES:
        raise ValueError(f"rules is {rules!r}, not one of {RULES}")
    native.build()
    paths = [Path(__file__).parent / "autoload", _ROOT, os.environ.get("PYTHONPATH")]
    return {"SIMDEV_RULES": rules, "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
