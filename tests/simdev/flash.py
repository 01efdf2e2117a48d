"""FlashAttention's operators for packed sequences, with the checks and the meanings that CUDA's have."""

import math

import torch

from tests.simdev.native import host


def _weights(query, key, bounds, longest, causal, left, right):
    if query.dtype not in (torch.float16, torch.bfloat16) or key.dtype != query.dtype:
        raise RuntimeError("FlashAttention only supports fp16 and bf16")
    if query.dim() != 3 or query.shape[2] % 8 or query.shape[1] % key.shape[1]:
        raise RuntimeError("expected (tokens, heads, a multiple of 8), with whole groups of heads")
    if bounds.dtype != torch.int32 or bounds.device != query.device:
        raise RuntimeError("cu_seqlens must be int32, on the device")
    if query.stride(2) != 1 or key.stride(2) != 1:
        raise RuntimeError("the last dimension must be contiguous")
    lengths = host(bounds).diff()
    if lengths.max() > longest or lengths.sum() != len(query):
        raise RuntimeError("CUDA would leave part of the output unwritten")
    owners, places = torch.arange(len(lengths)).repeat_interleave(lengths), torch.arange(len(query))
    back, right = places[:, None] - places, 0 if causal else right
    hidden = owners[:, None] != owners
    hidden |= (back > (math.inf if left in (None, -1) else left)) | (
        -back > (math.inf if right in (None, -1) else right)
    )
    scores = _by_head(query, query) @ _by_head(key, query).mT / math.sqrt(query.shape[2])
    return scores.masked_fill(hidden, -math.inf).softmax(-1)


def _by_head(tensor, query):
    return host(tensor).float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _as(like, by_head):
    """Sums over each group of heads."""
    result = torch.empty_like(like)
    host(result).copy_(by_head.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1))
    return result


def _kept(weights, dropout, state):
    generator = torch.Generator().manual_seed(int(host(state)[0]))
    return (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)


def forward(query, key, value, bounds, _, longest, __, dropout, causal, debug, **window):
    torch.ops.sim.launch("_flash_attention_forward", 1)
    left, right = window.get("window_size_left"), window.get("window_size_right")
    weights = _weights(query, key, bounds, longest, causal, left, right)
    state = query.new_empty(2, dtype=torch.int64)
    state = state.random_() if dropout else state.zero_()
    mixed = _as(query, (weights * _kept(weights, dropout, state)) @ _by_head(value, query))
    log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    return mixed, log_sums, state, state.new_empty(()), query.new_empty(0)


def backward(
    upstream, query, key, value, out, sums, bounds, _, longest, __, dropout, causal, state, ___, **window
):
    torch.ops.sim.launch("_flash_attention_backward", 1)
    left, right = window.get("window_size_left"), window.get("window_size_right")
    weights = _weights(query, key, bounds, longest, causal, left, right)
    kept = _kept(weights, dropout, state)
    above, queries, keys, values = (_by_head(each, query) for each in (upstream, query, key, value))
    for_weights = (above @ values.mT) * kept
    for_scores = (
        weights * (for_weights - (weights * for_weights).sum(-1, keepdim=True)) / math.sqrt(query.shape[2])
    )
    return (
        _as(query, for_scores @ keys),
        _as(key, for_scores.mT @ queries),
        _as(value, (weights * kept).mT @ above),
    )
