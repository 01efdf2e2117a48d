"""Narrow encodings of fp32 gradients for the wire. A NaN or infinity always decodes as one.

Values lie along the last dimension, so a matrix gives a message for each row, with no more kernels than one.
"""

from abc import ABC, abstractmethod

import torch
from torch.nn import functional

from gradslab.tensors import round_up

BLOCK = 256
ENCODED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Codec(ABC):
    uses_residual = False

    @abstractmethod
    def size(self, numel: int) -> int:
        """Bytes of the message for `numel` values: a multiple of 4."""

    @abstractmethod
    def encode(self, values: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        """The message, as uint8. `residual` is added first, and replaced by what the message loses."""

    @abstractmethod
    def decode(self, message: torch.Tensor, numel: int) -> torch.Tensor:
        """fp32 values, in a new tensor."""

    def decode_sum(
        self, messages: torch.Tensor, out: torch.Tensor, scale: float = 1.0, add: bool = False
    ) -> None:
        """Set `out` to `scale` times the sum over the first dimension, which with `add` includes `out`."""
        decoded = self.decode(messages, out.shape[-1])
        total = decoded[0] if len(decoded) == 1 else decoded.sum(0)
        if add and scale == 1:
            out.add_(total)
        else:
            torch.mul(total.add_(out) if add else total, scale, out=out)


class Bfloat16(Codec):
    def size(self, numel: int) -> int:
        return round_up(2 * numel, 4)

    def encode(self, values: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        return _padded(values, 2).bfloat16().view(torch.uint8)

    def decode(self, message: torch.Tensor, numel: int) -> torch.Tensor:
        return message.view(torch.bfloat16)[..., :numel].float()


class Blockwise(Codec):
    """An fp32 scale for each block of values, then the scaled values in a narrow type."""

    def __init__(self, dtype: torch.dtype, largest: float) -> None:
        self._dtype, self._largest = dtype, largest
        self.uses_residual = not dtype.is_floating_point

    def size(self, numel: int) -> int:
        return round_up(numel, BLOCK) // BLOCK * (4 + BLOCK * self._dtype.itemsize)

    def _fields(self, message: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        edge = 4 * (message.shape[-1] // self.size(BLOCK))
        scales, narrow = message[..., :edge].view(torch.float32), message[..., edge:].view(self._dtype)
        return scales.unsqueeze(-1), _in_blocks(narrow)

    def encode(self, values: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        *rows, numel = values.shape
        message = values.new_empty(*rows, self.size(numel), dtype=torch.uint8)
        scales, narrow = self._fields(message)
        blocks = _in_blocks(_padded(values if residual is None else residual.add_(values), BLOCK))
        scratch = blocks.abs()
        torch.amax(scratch, dim=-1, keepdim=True, out=scales)
        scales.div_(self._largest).clamp_(min=torch.finfo(torch.float32).tiny)
        torch.div(blocks, scales, out=scratch)
        narrow.copy_(scratch.round_() if self.uses_residual else scratch)
        if residual is not None:
            # A NaN travels in its block's scale, and must not stay behind to spoil later steps.
            lost = blocks.addcmul_(scratch, scales, value=-1).flatten(-2)[..., :numel]
            torch.nan_to_num(lost, 0.0, 0.0, 0.0, out=residual)
        return message

    def decode(self, message: torch.Tensor, numel: int) -> torch.Tensor:
        scales, narrow = self._fields(message)
        return narrow.float().mul_(scales).flatten(-2)[..., :numel]


def _in_blocks(values: torch.Tensor) -> torch.Tensor:
    return values.view(*values.shape[:-1], values.shape[-1] // BLOCK, BLOCK)


def _padded(values: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -values.shape[-1] % multiple
    return functional.pad(values, (0, missing)) if missing else values


CODECS: dict[str, Codec] = {
    "bf16": Bfloat16(),
    # Scales keep large gradients from overflowing fp16, and small ones from vanishing.
    "fp16": Blockwise(torch.float16, 2.0**15),
    "int8": Blockwise(torch.int8, 127.0),
}
