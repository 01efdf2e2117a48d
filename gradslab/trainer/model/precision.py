"""The precision of matrix products: TF32 on CUDA, and 16 bits on CPUs that have no instructions for them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_NATIVE = {"bf16": ("avx512_bf16", "amx_bf16"), "fp16": ("amx_fp16",)}


@contextmanager
def tf32_products() -> Iterator[None]:
    """For the whole process: torch has no narrower switch."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def multiplies_in_tf32() -> bool:
    """On CUDA. TORCH_ALLOW_TF32_CUBLAS_OVERRIDE turns it on without our flag."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def needs_widening(dtype: str, device: torch.device) -> bool:
    """Whether products in `dtype` would be emulated, which is up to 100 times slower than fp32.

    Decided from the CPU's features rather than by timing, so that a resumed run rounds as before.
    """
    if dtype == "fp32" or device.type != "cpu":
        return False
    ceiling = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL").upper()
    if ceiling not in ("ALL", "DEFAULT") or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return True
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return not any(features.get(name) for name in _NATIVE[dtype])


class WideLinear(torch.nn.Linear):
    """A linear layer with 16-bit inputs, outputs and saved tensors, multiplied in fp32.

    Hardware with 16-bit products also sums them in fp32, so the result is the same up to rounding.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _WideProduct.apply(input, self.weight, self.bias)


class _WideProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        wide_bias = None if bias is None else bias.float()
        return torch.nn.functional.linear(x.float(), weight.float(), wide_bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = upstream.flatten(0, -2).float()
        x_gradient = (rows @ weight.float()).to(x.dtype).view(x.shape)
        # These two stay fp32. Autograd narrows them unless the parameter accumulates in fp32.
        weight_gradient = rows.t() @ x.flatten(0, -2).float()
        return x_gradient, weight_gradient, rows.sum(0) if ctx.needs_input_grad[2] else None
