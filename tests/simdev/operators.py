"""Which kernel of kernels.h serves each operator, and the few that differ between CUDA and Ascend."""

import math
from collections import defaultdict

import torch

from tests.simdev import flash
from tests.simdev.native import host

aten = torch.ops.aten

_IN_CPP = {"empty.memory_format", "empty_strided"}
_KINDS = {
    "metadata": "as_strided view view_as_real view_as_complex unfold _reshape_alias set_ is_set_to resize_",
    # The size of the result, or a number that the kernel needs, has to reach the host.
    "waiting": "_local_scalar_dense equal nonzero masked_select bincount repeat_interleave _unique _unique2 "
    "unique_dim unique_consecutive unique_dim_consecutive masked_fill_.Tensor index_fill_.int_Tensor",
    "indexing": "index _index_put_impl_",
    "cat": "cat",
    "fused": "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_",
}
_OUT_DTYPE = {"mm.dtype", "mm.dtype_out", "addmm.dtype", "addmm.dtype_out"}
_ASCEND_LACKS = {
    *("_fused_adam_", "_fused_adam_.tensor_lr", "_fused_adamw_.tensor_lr"),
    *("_fused_adagrad_", "_fused_adagrad_.tensor_lr"),
}
"""These fall back to the CPU, without an error."""

_libraries = []


def register(rules):
    kind_of = {name: kind for kind, names in _KINDS.items() for name in names.split()}
    if rules == "ascend":
        kind_of["index_fill_"] = "waiting"
        special = {"_fused_adamw_": _ascend_adamw}
        special |= dict.fromkeys(("_fused_sgd_", "_fused_sgd_.tensor_lr"), _ascend_sgd)
    else:
        special = {name: _mm if name.startswith("mm") else _addmm for name in _OUT_DTYPE}
        special |= {"_flash_attention_forward": flash.forward, "_flash_attention_backward": flash.backward}
    left_out = _IN_CPP | _OUT_DTYPE | set(special) | (_ASCEND_LACKS if rules == "ascend" else set())

    by_kind = defaultdict(list)
    for name in (_operators("CPU") | {"convolution", "convolution_backward"}) - left_out:
        if not name.startswith("_foreach_"):
            by_kind[kind_of.get(name) or kind_of.get(name.partition(".")[0], "plain")].append(name)
    by_kind["foreach"] = [
        name for name in _operators("") if name.startswith("_foreach_") and not name.endswith("out")
    ]
    for kind, names in by_kind.items():
        torch.ops.sim.register_kernels(kind, names)

    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name, kernel in special.items():
        library.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("scaled_dot_product_attention", _attention, key)
        library.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)


def _operators(key):
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _can_swap_data(tensor, data):
    """As between the CPU and CUDA, or `module.to` would make new parameters and undo their ties."""
    return all(each.layout == torch.strided and each.device.type in ("cpu", "sim") for each in (tensor, data))


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **gqa):
    """One launch, as on CUDA. With dropout it is spelled out, as on the CPU, and draws the same numbers."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.full_like(attn_mask, -math.inf, dtype=query.dtype).masked_fill_(attn_mask, 0)
    plain_mask = attn_mask is None or (attn_mask.dim() in (2, 4) and not attn_mask.requires_grad)
    if dropout_p or query.dim() != 4 or not plain_mask or any(t.stride(-1) != 1 for t in (query, key, value)):
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **gqa
        )[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
    )[0]


def _mm(left, right, out_dtype, *, out=None):
    return _addmm(left.new_empty((), dtype=out_dtype), left, right, out_dtype, beta=0, out=out)


def _addmm(bias, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    widens = out_dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
    if left.dtype != right.dtype or not (widens or out_dtype == left.dtype):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if out is None:
        out = left.new_empty(left.shape[0], right.shape[1], dtype=out_dtype)
    if out.dtype != out_dtype or bias.dtype not in (out_dtype, left.dtype):
        raise RuntimeError("out must have out_dtype, and self either that or the inputs' type")
    if len({tensor.device for tensor in (bias, left, right, out)}) > 1:
        raise RuntimeError("Expected all tensors to be on the same device")
    torch.ops.sim.launch("addmm", 1)
    wide = (host(tensor).to(out_dtype) for tensor in (bias, left, right))
    result = torch.addmm(*wide, beta=beta, alpha=alpha)
    host(out.resize_(result.shape)).copy_(result)
    return out


def _on_host(lists):
    return [[host(tensor) for tensor in tensors] for tensors in lists]


def _ascend_adamw(*lists, grad_scale=None, found_inf=None, **options):
    """op-plugin's kernel takes both tensors and uses neither. It launches twice for each parameter."""
    torch.ops.sim.launch("_fused_adamw_", 2 * len(lists[0]))
    torch._fused_adamw_(*_on_host(lists), **options)


def _ascend_sgd(*lists, lr, grad_scale=None, found_inf=None, **options):
    """op-plugin's kernel honours both tensors, but reads `found_inf` and a tensor `lr` on the host."""
    if found_inf is not None and found_inf.item() == 1:
        return
    if options["momentum"] <= 0:
        raise RuntimeError(f"momentum must be positive, but got {options['momentum']}")
    torch.ops.sim.launch("_fused_sgd_", 1)
    scale = None if grad_scale is None else host(grad_scale)
    torch._fused_sgd_(*_on_host(lists), lr=float(lr), grad_scale=scale, **options)
