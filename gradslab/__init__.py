"""Data-parallel training for PyTorch.

Names load on first use, so that `gradslab --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gradslab.errors import CheckpointError as CheckpointError
    from gradslab.errors import CommunicationError as CommunicationError
    from gradslab.errors import GradslabError as GradslabError
    from gradslab.errors import ReplicaError as ReplicaError
    from gradslab.errors import UsageError as UsageError

_NAMES_BY_MODULE = {
    "errors": ["CheckpointError", "CommunicationError", "GradslabError", "ReplicaError", "UsageError"],
}
_HOME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'gradslab' has no attribute {name!r}")
    value = getattr(import_module(f"gradslab.{_HOME[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
