"""int8's two passes, compiled by Numba. No fastmath: a fused multiply-add would change the decoded bits."""

from typing import Any

import numba
import numpy as np
import torch

from gradslab.comm.codecs import BLOCK

_TINY = np.finfo(np.float32).tiny
_kernel = numba.njit(nogil=True, cache=True, error_model="numpy")


@_kernel
def _encode(values: Any, residual: Any, scales: Any, narrow: Any) -> None:
    block = np.empty(BLOCK, np.float32)
    bits = block.view(np.int32)
    for index in range(len(scales)):
        place = slice(index * BLOCK, (index + 1) * BLOCK)
        given, lost, rounded = values[place], residual[place], narrow[place]
        for i in range(len(given)):
            block[i] = lost[i] + given[i]
        block[len(given) :] = 0
        # As integers, magnitudes keep their order, a NaN is the largest, and the loop is vectorised.
        largest = np.int32(0)
        for i in range(BLOCK):
            largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
        scale = np.int32(largest).view(np.float32) / np.float32(127)
        scales[index] = scale = _TINY if scale < _TINY else scale
        if not np.isfinite(scale):  # it travels in the scale, and must not spoil later steps
            rounded[:], lost[:] = 0, 0
            continue
        for i in range(len(given)):
            level = np.rint(block[i] / scale)
            rounded[i], lost[i] = np.int32(level), block[i] - level * scale
        rounded[len(given) :] = 0
        if not np.isfinite(scale * np.float32(127)):  # the largest value decodes as infinity
            lost[:] = 0


@_kernel
def _decode_sum(scales: Any, narrow: Any, out: Any, factor: Any, add: bool) -> None:
    total, edge = np.empty(BLOCK, np.float32), 4 * ((len(out) + BLOCK - 1) // BLOCK)
    for index in range(edge // 4):
        start = index * BLOCK
        total[:] = 0
        for sender in range(len(narrow)):
            scale, rounded = scales[sender, index], narrow[sender, edge + start : edge + start + BLOCK]
            for i in range(BLOCK):
                total[i] += np.float32(rounded[i]) * scale
        place = out[start : start + BLOCK]
        for i in range(len(place) if add else 0):
            total[i] += place[i]
        for i in range(len(place)):
            place[i] = total[i] * factor


def encode(values: torch.Tensor, residual: torch.Tensor, messages: torch.Tensor) -> None:
    edge = 4 * (messages.shape[1] // (4 + BLOCK))
    for given, lost, message in zip(values.detach().numpy(), residual.numpy(), messages.numpy(), strict=True):
        _encode(given, lost, message[:edge].view(np.float32), message[edge:].view(np.int8))


def decode_sum(messages: torch.Tensor, out: torch.Tensor, scale: float, add: bool) -> None:
    for row, place in enumerate(out.detach().numpy()):
        senders = np.ascontiguousarray(messages.numpy()[:, row])
        _decode_sum(senders.view(np.float32), senders.view(np.int8), place, np.float32(scale), add)
