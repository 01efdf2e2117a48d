"""One-line adapters for Transformers, Accelerate and Lightning. Each imports its framework when used."""

from importlib import import_module
from types import ModuleType

from gradslab.errors import UsageError


class MissingFramework(UsageError, ImportError):
    """Both, so that `except ImportError` around an optional import still works."""


def require(module: str, packages: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingFramework(f"This needs {error.name}. Install it with: pip install {packages}") from None
