"""How much memory a run needs, from its config alone."""

from statistics import median_high, median_low

import torch

from gradslab.bucket_sizes import UNIT_PARTS, untimed_bucket_mb
from gradslab.trainer.config.schema import DiLoCoConfig, TrainConfig
from gradslab.trainer.model.attention import PIECE, may_use_flash
from gradslab.trainer.model.gpt import recomputed_chunks
from gradslab.trainer.model.loss import plan_loss
from gradslab.trainer.model.precision import DTYPES, needs_widening

CPU_RUNTIME = 300 * 2**20
"""Python, torch and their work space, for each rank."""
COMMUNICATOR = 600 * 10**6
"""NCCL's buffers for a model's own communicator, which are reported to take 0.5 to 0.7 GB."""
_DEVICE_BATCH = 2**25
"""The elements that an accelerator updates, or compresses, at a time."""


def estimate(config: TrainConfig, device: torch.device, local_ranks: int) -> dict[str, int]:
    """A rank's bytes at the peak of a step, by kind. What a host stores once is divided among its ranks."""
    if (diloco := config.diloco) is not None:
        memory = estimate(config.one_replica, device, min(local_ranks, diloco.replica_size))
        return memory | {"DiLoCo": _outer_state(config, diloco, device)}
    parallel, width = config.parallel, _element_size(config)
    owned = config.model.parameters // config.shard_group_size
    master = 0 if width == 4 else 2.5 if config.optimizer.reuse_fp32_param else 4
    kept = int(owned * master) + _optimizer_state(config)
    activations = _activations(config, device)
    memory = {
        "weights": _weights(config, device, local_ranks) * width,
        "gradients": _gradients(config, device, local_ranks),
        # The update's temporaries take the place of the activations, which are freed by then.
        "optimizer": kept + max(_in_update(config, device, owned) - activations, 0),
        "activations": activations,
        "runtime": CPU_RUNTIME if device.type == "cpu" else _for_communication(config),
    }
    if device.type == "cpu" and parallel.shards_gradients and not _over_shm(config, device, local_ranks):
        # The shards are freed in each step, and glibc's heap grows by a third to all of their size.
        memory["runtime"] += owned * (4 if parallel.fp32_gradients else width) * 2 // 3
    if device.type == "cpu" and config.checkpoint.save and config.checkpoint.async_save:
        saved = (
            config.model.parameters * width + kept * config.shard_group_size * config.checkpoint.save_optim
        )
        memory["saving"] = saved // config.batch.ranks
    # Each rank starts with whole weights, even where the host then stores them once.
    beyond = config.model.parameters * width + memory["runtime"] - sum(memory.values())
    if beyond > 0 and not parallel.shards_weights:
        memory["start"] = beyond
    return memory


def _outer_state(config: TrainConfig, diloco: DiLoCoConfig, device: torch.device) -> int:
    """Shared weights, momentum and error feedback, fragments in flight, and own weights in an evaluation."""
    parameters, schedule = config.model.parameters, diloco.schedule
    in_flight = (schedule.delay + 1) / schedule.interval + 1 / schedule.fragments
    outer = 4 * parameters // diloco.replica_size * (2 + (diloco.compression == "int8") + in_flight)
    put_aside = parameters // (config.shard_group_size if config.parallel.shards_weights else 1)
    linked = device.type != "cpu" and config.batch.ranks > 1
    return int(outer) + put_aside * _element_size(config) + 2 * COMMUNICATOR * linked


def _weights(config: TrainConfig, device: torch.device, local_ranks: int) -> int:
    """Elements."""
    parallel, model = config.parallel, config.model
    if parallel.shards_weights:
        block, table = sum(model.block_matrices), model.padded_vocab_size * model.hidden_size
        # The unit in use and the next. A tied table is needed at both ends.
        return model.parameters // config.shard_group_size + block + max(block, table)
    shared = parallel.shard and parallel.share_weights is not False and _over_shm(config, device, local_ranks)
    return model.parameters // (local_ranks if shared and parallel.instances == 1 else 1)


def _gradients(config: TrainConfig, device: torch.device, local_ranks: int) -> int:
    parallel, parameters = config.parallel, config.model.parameters
    width = 4 if parallel.fp32_gradients else _element_size(config)
    residuals = 4 * parameters * (parallel.compression == "int8")
    if parallel.shards_gradients:
        pool = min(_pool(config, device, local_ranks, width), parameters)
        return (parameters // config.shard_group_size + pool) * width + residuals
    coalesced = parallel.ddp_impl == "local" and not parallel.contiguous and config.batch.ranks > 1
    return parameters * width * (1 + coalesced) + residuals


def _bucket_bytes(config: TrainConfig, device: torch.device) -> int:
    parallel = config.parallel
    usual = untimed_bucket_mb(device.type, parallel.shards_gradients, parallel.shards_weights)
    return int((parallel.bucket_cap_mb or usual) * 2**20)


def _pool(config: TrainConfig, device: torch.device, local_ranks: int, width: int) -> int:
    """The elements in which the buckets of sharded gradients take turns."""
    if config.parallel.shards_weights:
        units = _units(config, device)
        return max(*units, 2 * median_high(units))
    cap = _bucket_bytes(config, device) // width
    largest, usual = max(_largest_matrix(config), cap), 2 * max(median_low(config.model.block_matrices), cap)
    # Ranks that sum in place need no room for others beside the largest.
    lean = config.parallel.instances > 1 or _over_shm(config, device, local_ranks)
    return max(largest, usual) if lean else largest + usual


def _units(config: TrainConfig, device: torch.device) -> list[int]:
    """The elements of each unit of sharded weights, which is also a bucket of their gradients."""
    model, largest = config.model, config.model.parameters // UNIT_PARTS
    pack = min(_bucket_bytes(config, device) // _element_size(config), largest)
    limit, matrices = pack if config.parallel.bucket_cap_mb else largest, model.block_matrices
    if (block := sum(matrices)) <= limit:
        packed = min(max(pack // block, 1), model.num_layers)
        layers = [packed * block] * (model.num_layers // packed)
    else:
        halves = [[sum(half)] if sum(half) <= limit else half for half in (matrices[:2], matrices[2:])]
        layers = [0, *halves[0], *halves[1]] * model.num_layers  # The norms are a unit too.
    tables = [model.padded_vocab_size * model.hidden_size] * (1 if model.tied else 2)
    return [0, *tables, *layers]


def _optimizer_state(config: TrainConfig) -> int:
    model, options, owners = config.model, config.optimizer, config.shard_group_size
    if options.optimizer == "sgd":
        return 4 * (model.parameters // owners) * (options.sgd_momentum > 0)
    matrices = model.num_layers * sum(model.block_matrices) if options.optimizer == "muon" else 0
    # Muon's matrices are dealt out whole, so some rank has about half of one above its share.
    uneven = max(model.block_matrices) // 2 if matrices and owners > 1 else 0
    return 8 * ((model.parameters - matrices) // owners) + 4 * (matrices // owners + uneven)


def _in_update(config: TrainConfig, device: torch.device, owned: int) -> int:
    if config.optimizer.optimizer == "muon":
        largest = max(config.model.block_matrices)
        return 8 * max(min(owned, 2**23 if device.type == "cpu" else _DEVICE_BATCH), largest) + 12 * largest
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
    tokens, widen = (
        config.batch.micro_batch_size * config.data.seq_length,
        needs_widening(config.compute.dtype, device),
    )
    loss = plan_loss(tokens, model.padded_vocab_size, model.hidden_size, width, widen, device)
    temporary = _gradient_temporary(config, device)
    in_loss = loss.peak_bytes + (0 if loss.chunk or widen else temporary)
    # The output layer's gradient waits for the embedding's.
    waiting = 4 * model.padded_vocab_size * model.hidden_size * bool(loss.chunk and model.tied)
    return tokens * kept + max(tokens * in_block + temporary + waiting, in_loss)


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
    length, inside = config.data.seq_length, 0
    windowed = 0 < (model.window or 0) < length
    dtype = DTYPES[config.compute.dtype]
    flash = device.type == "cuda" and may_use_flash(dtype, model.head_size, model.attention_dropout, device)
    if on_cpu and model.attention_dropout > 0:
        # Nor attention with dropout: the weights, the mask and their product are whole fp32 matrices.
        seen = max(min((window or length) + PIECE, length) for window in model.windows)
        mixing, inside = queries * width, 12 * (model.num_heads * seen + queries)
    elif needs_widening(config.compute.dtype, device):
        mixing, inside = queries * width, 8 * (queries + keys)
    elif not flash:
        # Pieces keep their outputs beside the joined one. An accelerator repeats grouped keys and values.
        in_pieces = windowed or config.batch.reset_attention_mask
        inside = queries * width * (in_pieces + 2 * (not on_cpu and queries != keys))
    return norms + mlp + dropout + mixing, inside
