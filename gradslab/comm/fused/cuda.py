"""int8's two passes, in Triton. A program takes one block of one row."""

import torch
import triton
import triton.language as tl

from gradslab.comm.codecs import BLOCK

_OPTIONS = {"num_warps": 2, "enable_fp_fusion": False}
"""A fused multiply-add would change the decoded bits."""


# Triton would compile anew, inside a backward, for a size that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["numel", "row_words", "value_stride", "residual_stride"])
def encode_kernel(  # type: ignore[no-untyped-def]
    values, residual, scales, narrow, numel, row_words, value_stride, residual_stride, BLOCK: tl.constexpr
):
    index, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = index * BLOCK + tl.arange(0, BLOCK)
    inside, lost = columns < numel, residual + row * residual_stride + columns
    block = tl.load(lost, inside, 0.0) + tl.load(values + row * value_stride + columns, inside, 0.0)
    # As integers, magnitudes keep their order and a NaN is the largest. A float maximum would drop it.
    largest = tl.max(block.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
    finite = largest < 0x7F800000
    scale = tl.div_rn(largest.to(tl.float32, bitcast=True), 127.0)
    scale = tl.where(finite, tl.maximum(scale, 1.1754943508222875e-38), scale)
    # Adding 1.5 * 2**23 rounds to the nearest even integer.
    level = tl.where(finite, tl.div_rn(block, scale) + 12582912.0 - 12582912.0, 0.0)
    tl.store(scales + row * row_words + index, scale)
    tl.store(narrow + 4 * (row * row_words + tl.num_programs(0)) + columns, level.to(tl.int8))
    # A value that decodes as infinity leaves nothing behind either.
    tl.store(
        lost, tl.where(finite & (scale * 127.0 <= 3.4028234663852886e38), block - level * scale, 0.0), inside
    )


@triton.jit(do_not_specialize=["numel", "row_words", "senders", "out_stride"])
def decode_sum_kernel(  # type: ignore[no-untyped-def]
    scales, narrow, out, factor, numel, row_words, senders, out_stride, ADD: tl.constexpr, BLOCK: tl.constexpr
):
    index, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = index * BLOCK + tl.arange(0, BLOCK)
    inside, place = columns < numel, out + row * out_stride + columns
    total = tl.zeros([BLOCK], tl.float32)
    for sender in range(senders):
        start = (sender * tl.num_programs(1) + row) * row_words
        rounded = tl.load(narrow + 4 * (start + tl.num_programs(0)) + columns)
        total += rounded.to(tl.float32) * tl.load(scales + start + index)
    if ADD:
        total += tl.load(place, inside, 0.0)
    tl.store(place, total * factor, inside)


def encode(values: torch.Tensor, residual: torch.Tensor, messages: torch.Tensor) -> None:
    (rows, numel), fields = values.shape, (messages.view(torch.float32), messages.view(torch.int8))
    sizes = numel, messages.shape[-1] // 4, values.stride(0), residual.stride(0)
    with torch.accelerator.device_index(values.device.index):
        encode_kernel[triton.cdiv(numel, BLOCK), rows](values, residual, *fields, *sizes, BLOCK, **_OPTIONS)


def decode_sum(messages: torch.Tensor, out: torch.Tensor, scale: float, add: bool) -> None:
    (rows, numel), fields = out.shape, (messages.view(torch.float32), messages.view(torch.int8))
    sizes = numel, messages.shape[-1] // 4, len(messages), out.stride(0)
    with torch.accelerator.device_index(out.device.index):
        grid = triton.cdiv(numel, BLOCK), rows
        decode_sum_kernel[grid](*fields, out, float(scale), *sizes, add, BLOCK, **_OPTIONS)
