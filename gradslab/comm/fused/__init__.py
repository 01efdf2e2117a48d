"""int8 in one pass each way, where a kernel library is installed. `codecs.py` is the reference."""

import math
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from gradslab.comm.codecs import BLOCK, CODECS, Blockwise, Codec

_KERNELS = {"cpu": ("numba", "gradslab.comm.fused.cpu"), "cuda": ("triton", "gradslab.comm.fused.cuda")}


class FusedInt8(Blockwise):
    """One message, or the sum of two, decodes to the reference's bits. No more are summed on several ranks,
    so those with and without the kernels keep equal weights.
    """

    def __init__(self, kernels: ModuleType) -> None:
        super().__init__(torch.int8, 127.0)
        self._kernels = kernels

    def encode(self, values: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        if residual is None or not (_suits(values) and _suits(residual)):
            return super().encode(values, residual)
        *rows, numel = values.shape
        message = values.new_empty(*rows, self.size(numel), dtype=torch.uint8)
        self._kernels.encode(*map(torch.atleast_2d, (values, residual, message)))
        return message

    def decode_sum(
        self, messages: torch.Tensor, out: torch.Tensor, scale: float = 1.0, add: bool = False
    ) -> None:
        if not (_suits(out) and messages.is_contiguous()):
            super().decode_sum(messages, out, scale, add)
            return
        rows = torch.atleast_2d(out)
        self._kernels.decode_sum(messages.view(len(messages), len(rows), -1), rows, scale, add)


def _suits(rows: torch.Tensor) -> bool:
    return rows.dtype == torch.float32 and rows.numel() > 0 and rows.stride(-1) == 1


def check(codec: Codec, device: torch.device) -> None:
    """Raises unless it agrees with the reference on ragged rows, zeros, extremes and a NaN."""
    numel, reference = 5 * BLOCK + 7, CODECS["int8"]
    values = torch.arange(2 * numel, dtype=torch.float32, device=device).view(2, -1).sin()
    for block, factor in enumerate((0, 1e-30, 1e30)):
        values[:, block * BLOCK : (block + 1) * BLOCK] *= factor
    values[0, -1], values[1, -1] = math.nan, math.inf
    residual = values.nan_to_num(0, 0).flip(0) / 300
    sent, decoded, expected = values + residual, torch.empty_like(values), torch.empty_like(values)
    message = codec.encode(values, residual)
    for add in (False, True):
        codec.decode_sum(message[None], decoded, 0.3, add)
        reference.decode_sum(message[None], expected, 0.3, add)
        torch.testing.assert_close(decoded, expected, rtol=0, atol=0, equal_nan=True)
    arrived, finite = reference.decode(message, numel), slice(5 * BLOCK)
    step = sent[:, finite].view(2, -1, BLOCK).abs().amax(-1).repeat_interleave(BLOCK, -1) / 127
    if (
        arrived[:, -1].isfinite().any()
        or residual[:, finite.stop :].any()
        or not (residual[:, finite].abs() <= 0.501 * step).all()
        or not ((arrived + residual - sent)[:, finite].abs() <= 1e-4 * step).all()
    ):
        raise ArithmeticError("their messages or residuals are wrong")


@cache
def fastest_codec(name: str, device: torch.device) -> Codec:
    """Compiles and tries the kernels now, and not in a backward."""
    library, module = _KERNELS.get(device.type, ("", ""))
    if name != "int8" or not library or find_spec(library) is None:
        return CODECS[name]
    try:
        check(codec := FusedInt8(import_module(module)), device)
    except Exception as error:  # each compiler fails in its own way
        warnings.warn(f"int8 runs unfused, and slower: the {library} kernels failed ({error}).", stacklevel=2)
        return CODECS[name]
    return codec
