"""Checks of what a save or load is called with."""

import operator
import reprlib
from typing import Any

from gradslab.errors import UsageError


def whole_number(name: str, value: Any, least: int) -> int:
    number = operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None
    if number is None or not least <= number < 2**63:
        shown = "so large a one" if number and number.bit_length() > 63 else reprlib.repr(value)
        raise UsageError(f"{name} must be a whole number from {least} to 2**63 - 1, not {shown}.")
    return number


def check_agreement(plans: list[dict[str, Any]], fields: tuple[str, ...], doing: str) -> None:
    for field in fields:
        for rank, plan in enumerate(plans):
            if plan[field] != plans[0][field]:
                raise UsageError(
                    f"Rank {rank} is {doing} another {field} than rank 0. All must pass the same."
                )
