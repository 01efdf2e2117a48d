"""Imports of packages that only some commands, formats and frameworks need."""

from importlib import import_module
from typing import Any

from gradslab.errors import UsageError


class MissingPackage(UsageError, ImportError):
    """Both, so that `except ImportError` around an optional import still works."""


def require(module: str, purpose: str, package: str | None = None) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingPackage(
            f"{purpose} needs a package that does not load ({error}). Install it with: "
            f"pip install {package or module}"
        ) from None
