"""How much memory a run needs, from its config alone."""

import torch

from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.model.gpt import recomputed_chunks
from gradslab.trainer.model.precision import needs_widening

CPU_RUNTIME = 300 * 2**20
"""Python, torch and their work space, for each rank."""
COMMUNICATOR = 600 * 10**6
"""NCCL's buffers for a model's own communicator, which are reported to take 0.5 to 0.7 GB."""
_DEVICE_BATCH = 2**25
"""The elements that an accelerator updates, or compresses, at a time."""


def estimate(config: TrainConfig, device: torch.device, local_ranks: int) -> dict[str, int]:
    """A rank's bytes at the peak of a step, by kind. What a host stores once is divided among its ranks."""
    parallel, parameters = config.parallel, config.model.parameters
    width = _element_size(config)
    gradient = 4 if parallel.fp32_gradients else width
    states = 8 if config.optimizer.optimizer == "adam" else 4 * (config.optimizer.sgd_momentum > 0)
    master = 0 if width == 4 else 2.5 if config.optimizer.reuse_fp32_param else 4
    shared = parallel.shard and parallel.share_weights is not False and _over_shm(config, device, local_ranks)
    coalesced = parallel.ddp_impl == "local" and not parallel.contiguous and config.batch.ranks > 1
    owned = parameters // (config.batch.ranks if parallel.shard else 1)
    activations = _activations(config, device)
    return {
        "weights": parameters * width // (local_ranks if shared else 1),
        "gradients": parameters * (gradient * (1 + coalesced) + 4 * (parallel.compression == "int8")),
        # The update's temporaries take the place of the activations, which are freed by then.
        "optimizer": int(owned * (states + master)) + max(_in_update(config, device, owned) - activations, 0),
        "activations": activations,
        "runtime": CPU_RUNTIME if device.type == "cpu" else _for_communication(config),
    }


def _in_update(config: TrainConfig, device: torch.device, owned: int) -> int:
    if device.type == "cpu" or _element_size(config) == 4:
        return 0
    return min(owned, _DEVICE_BATCH) * (16 if config.optimizer.reuse_fp32_param else 8)


def _for_communication(config: TrainConfig) -> int:
    """On an accelerator. The default group's communicator exists before free memory is measured."""
    parallel = config.parallel
    through_gradslab = parallel.ddp_impl == "local" or parallel.compression or parallel.collective == "ring"
    if config.batch.ranks == 1 or not through_gradslab:
        return 0
    return COMMUNICATOR + 16 * min(_largest_matrix(config), _DEVICE_BATCH) * bool(parallel.compression)


def _largest_matrix(config: TrainConfig) -> int:
    return max(*config.model.block_matrices, config.model.padded_vocab_size * config.model.hidden_size)


def _over_shm(config: TrainConfig, device: torch.device, local_ranks: int) -> bool:
    parallel = config.parallel
    chosen = parallel.collective == "shm" or (parallel.collective == "auto" and not parallel.compression)
    return chosen and device.type == "cpu" and local_ranks == config.batch.ranks


def _element_size(config: TrainConfig) -> int:
    return 4 if config.compute.dtype == "fp32" else 2


def _activations(config: TrainConfig, device: torch.device) -> int:
    """What forward keeps for backward, and the largest temporaries on top of that."""
    model, width = config.model, _element_size(config)
    block, attention = _kept_by_block(config, device)
    selective = config.compute.recompute_granularity == "selective"
    chunks = recomputed_chunks(model, config.compute)
    whole_layers = model.num_layers - sum(map(len, chunks))
    kept = (
        whole_layers * (block + (0 if selective else attention))
        + (len(chunks) + 3) * model.hidden_size * width
    )
    redone = max(map(len, chunks), default=0) * (block + attention) + selective * attention
    in_block = redone + max(2 * model.up_size * width, attention * 2 // 3)
    # The log-probabilities, their gradient and that of the logits, all in fp32.
    in_loss = 12 * model.padded_vocab_size
    tokens = config.batch.micro_batch_size * config.data.seq_length
    return tokens * (kept + max(in_block, in_loss)) + _gradient_temporary(config, device)


def _gradient_temporary(config: TrainConfig, device: torch.device) -> int:
    """One weight's gradient on its way to the buffer, unless backward writes it there."""
    parallel, width = config.parallel, _element_size(config)
    fused = parallel.ddp_impl == "local" and parallel.fuse_gradients
    if not fused or needs_widening(config.compute.dtype, device):
        return 4 * _largest_matrix(config)
    if width == 2 and parallel.fp32_gradients and device.type != "cuda":  # no 16-bit product into fp32
        return 2 * _largest_matrix(config)
    # Embeddings are fused on CPUs only.
    return 0 if device.type == "cpu" else width * config.model.padded_vocab_size * config.model.hidden_size


def _kept_by_block(config: TrainConfig, device: torch.device) -> tuple[int, int]:
    """Bytes a token in one block: outside the attention kernel, and inside it."""
    model, width, on_cpu = config.model, _element_size(config), device.type == "cpu"
    hidden, (queries, keys, _) = model.hidden_size, model.qkv_sizes
    # A CPU has no fused RMSNorm, and keeps two fp32 steps of it.
    norms = 2 * hidden * (width + (8 if on_cpu and model.normalization == "RMSNorm" else width))
    if model.qk_norm:
        norms += (queries + keys) * (8 if on_cpu and model.normalization == "RMSNorm" else width)
    mlp = (model.up_size + model.ffn_hidden_size * (2 if model.activation == "swiglu" else 1)) * width
    dropout = 2 * hidden * (width if on_cpu else 1) * (model.hidden_dropout > 0)
    mixing = (2 * queries + 2 * keys + (queries + keys) * (model.rotary_size > 0)) * width
    masked = config.batch.reset_attention_mask or 0 < (model.window or 0) < config.data.seq_length
    inside = config.data.seq_length * width * masked
    if on_cpu and model.attention_dropout > 0:
        # Nor attention with dropout: the weights, the mask and their product are whole fp32 matrices.
        mixing, inside = queries * width, 12 * (model.num_heads * config.data.seq_length + queries)
    elif needs_widening(config.compute.dtype, device):
        mixing, inside = queries * width, 2 * inside + 8 * (queries + keys)
    elif not on_cpu and queries != keys and (width == 4 or masked):
        # Only flash attention takes grouped queries, and it takes neither fp32 nor a mask. What is left
        # repeats the keys and values, and keeps whole fp32 matrices of weights.
        weights = model.num_heads * config.data.seq_length * (9 if model.attention_dropout > 0 else 4)
        mixing, inside = queries * width, weights + 12 * queries
    return norms + mlp + dropout + mixing, inside
