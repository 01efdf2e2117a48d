"""Parses Megatron's spellings of a window, and of the layers that have it."""

import ast
import re
from argparse import ArgumentTypeError

_MOST_LAYERS = 10_000


def window(text: str) -> int:
    """The tokens before a query that it sees, or -1 for all of them."""
    found = re.fullmatch(r"\(?(-1|\d+),0\)?", "".join(text.split()))
    if not found:
        raise ArgumentTypeError(f"expected the earlier tokens and 0 later ones, as in 4095,0, not {text!r}")
    return int(found[1])


def layer_pattern(text: str) -> int | list[int]:
    """A period, or a list of 0s and 1s that may be built with + and *. Megatron gives it to `eval`."""
    try:
        pattern = _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        pattern = 0
    if not pattern or (isinstance(pattern, list) and any(entry not in (0, 1) for entry in pattern)):
        raise ArgumentTypeError(f"expected a whole number above 0, or a list like [1,1,0]*4, not {text!r}")
    return pattern


def _evaluate(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.List():
            return ast.literal_eval(node)
        case ast.BinOp(left, ast.Add(), right):
            return _evaluate(left) + _evaluate(right)  # type: ignore[operator]
        case ast.BinOp(left, ast.Mult(), right):
            first, second = _evaluate(left), _evaluate(right)
            sizes = [len(side) if isinstance(side, list) else side for side in (first, second)]
            if sizes[0] * sizes[1] <= _MOST_LAYERS:
                return first * second  # type: ignore[operator]
    raise ValueError(node)
