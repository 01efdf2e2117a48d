"""Imports of packages that only some formats need."""

from importlib import import_module
from typing import Any

from gradslab.errors import UsageError


def require(module: str, purpose: str, package: str | None = None) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = package or module
        raise UsageError(f"{purpose} needs the {package} package: pip install {package} ({error})") from None
