"""Fits a command line to the checkpoint that it starts from, or refuses it."""

from dataclasses import asdict, replace
from pathlib import Path

from gradslab.data import Tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve import resolve
from gradslab.trainer.config.resolve.common import Notify
from gradslab.trainer.config.schedule import Schedule
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.megatron.checkpoint import MegatronCheckpoint
from gradslab.trainer.record import changes, corpora_of, grouping_of
from gradslab.trainer.resume import Origin

_FREE_TO_CHANGE = {
    *("hidden_dropout", "attention_dropout", "embedding_dropout", "norm_epsilon", "z_loss"),
    *("rotary_base", "rope_scaling", "rope_interpolation", "window", "full_layers"),
}
_FLAGS = {
    "num_layers": "--num-layers",
    "hidden_size": "--hidden-size",
    "num_heads": "--num-attention-heads",
    "num_kv_heads": "--group-query-attention --num-query-groups",
    "head_size": "--kv-channels",
    "ffn_hidden_size": "--ffn-hidden-size",
    "vocab_size": "the tokenizer",
    "padded_vocab_size": "the tokenizer, --make-vocab-size-divisible-by or --padded-vocab-size",
    "max_positions": "--max-position-embeddings",
    "position_table": "--position-embedding-type",
    "rotary_size": "--position-embedding-type, --rotary-percent",
    "rotary_interleaved": "--rotary-interleaved",
    "normalization": "--normalization",
    "norm_offset": "--apply-layernorm-1p",
    "activation": "--swiglu, --squared-relu or --no-bias-gelu-fusion",
    "bias": "--disable-bias-linear",
    "qkv_bias": "--add-qkv-bias",
    "out_bias": "--add-dense-bias",
    "qk_norm": "--qk-layernorm",
    "tied": "--untie-embeddings-and-output-weights",
}


def resolve_from(
    flags: Flags, origin: Origin | None, save: str | None, ranks: int, local_ranks: int, notify: Notify
) -> tuple[TrainConfig, Tokenizer]:
    """The run that starts from `origin`, and saves in the folder `save`."""
    config, tokenizer = resolve(flags, ranks, notify, origin.record if origin else None, local_ranks)
    config = replace(config, checkpoint=replace(config.checkpoint, save=save))
    if origin is None:
        return config, tokenizer
    config = replace(config, model=_fit_model(config, origin, flags, tokenizer.vocab_size, notify))
    corpora = origin.record.get("corpora")
    if corpora and not config.data.sources and not origin.weights_only:
        raise UsageError(
            f"{origin.checkpoint.path} was trained on {corpora}, and this run names no data. Add --data-path."
        )
    if corpora and not (origin.megatron or origin.weights_only) and _same_names(corpora, corpora_of(config)):
        # Later rules may take other files from a folder, and the run's place is one in the old data.
        config = replace(config, data=replace(config.data, readers=origin.record.get("readers", 1)))
    return _fit_optimizer(config, origin) if origin.loads_optimizer(config) else config, tokenizer


def _same_names(one: str, other: str) -> bool:
    """Data that has moved to another folder is the same data."""
    return [Path(word).name for word in one.split()] == [Path(word).name for word in other.split()]


def _fit_model(config: TrainConfig, origin: Origin, flags: Flags, ids: int, notify: Notify) -> ModelConfig:
    saved, path = ModelConfig.from_json(origin.record["model"]), origin.checkpoint.path
    model = replace(config.model, hub=saved.hub or config.model.hub)
    source = config.tokenizer.model
    if saved.hub and source and source == origin.record["tokenizer"]["model"] and ids < saved.vocab_size:
        # An imported model counts every row as an id, and its tokenizer may have fewer, as Qwen's do.
        model = replace(model, vocab_size=saved.vocab_size)
    rows, padding_is_free = saved.padded_vocab_size, "pad_vocab_size_to" not in flags.given
    if origin.megatron:
        # It does not save the number of ids.
        saved, model = replace(saved, vocab_size=ids), replace(model, vocab_size=ids)
        padding_is_free &= _pads_to(rows, ids, origin.megatron, flags)
    if padding_is_free and model.padded_vocab_size != rows and saved.vocab_size == model.vocab_size:
        notify(
            f"The vocabulary is padded to {rows} rows, as in {path}, and not to {model.padded_vocab_size}."
        )
        model = replace(model, padded_vocab_size=rows)
    changed = changes(asdict(saved), asdict(model))
    changed = {key: change for key, change in changed.items() if key not in ("init_std", "hub")}
    free = _FREE_TO_CHANGE | (set() if model.position_table else {"max_positions"})
    if origin.megatron and {saved.activation, model.activation} == {"gelu", "gelu_tanh"}:
        free |= {"activation"}  # to Megatron it is a choice of kernel
    if fixed := [f"{text} ({_FLAGS.get(key, key)})" for key, text in changed.items() if key not in free]:
        raise UsageError(
            f"The flags describe another model than that of {path}: {'; '.join(fixed)}. Correct them, or"
            " replace them with --use-checkpoint-args."
        )
    if changed:
        notify(f"The model differs from that of {path}: {'; '.join(changed.values())}.")
    return model


def _pads_to(rows: int, ids: int, checkpoint: MegatronCheckpoint, flags: Flags) -> bool:
    """Whether these flags gave `rows` in the saved run, at its tensor-parallel size and with its end id."""
    multiple = flags.make_vocab_size_divisible_by * checkpoint.arguments.get("tensor_model_parallel_size", 1)
    return rows % multiple == 0 and 0 <= rows - ids <= multiple


def _fit_optimizer(config: TrainConfig, origin: Origin) -> TrainConfig:
    record, path = origin.record, origin.checkpoint.path
    if not origin.checkpoint.has_optimizer:
        raise UsageError(f"{path} was saved without the optimizer. Add --no-load-optim or --finetune.")
    if record["optimizer"] != config.optimizer.optimizer:
        raise UsageError(f"{path} has --optimizer {record['optimizer']}. Use that, or add --no-load-optim.")
    for flag, given in grouping_of(config).items():
        if record.get("grouping", {}).get(flag, given) != given:
            raise UsageError(
                f"{path} was trained {'without' if given else 'with'} {flag}, which changes the optimizer's"
                f" groups. {'Remove' if given else 'Add'} that flag, or add --no-load-optim."
            )
    if origin.megatron and config.optimizer.optimizer == "muon":
        raise UsageError(f"The state of Megatron's muon in {path} cannot be read. Add --no-load-optim.")
    if origin.megatron:
        origin.megatron.check_optimizer()
    was_pooled = record.get("sharding_strategy", "optim").startswith("optim_grads")
    alike = record["ranks"] == config.batch.ranks and was_pooled == config.parallel.shards_gradients
    if config.parallel.bucket_cap_mb is None and alike and not config.parallel.shards_weights:
        # The buckets decide the order of the sums, and so the last bit. Sharded weights go by units, which
        # a given size would split.
        config = replace(config, parallel=replace(config.parallel, bucket_cap_mb=record["bucket_cap_mb"]))
    # Megatron saves only a part of the schedule.
    saved = asdict(config.schedule) | record["schedule"]
    if config.checkpoint.use_checkpoint_schedule:
        return replace(config, schedule=Schedule(**saved))
    changed = changes(saved, asdict(config.schedule))
    if changed and not config.checkpoint.override_schedule:
        hint = " (by default the decay follows the run's length)" if "decay_samples" in changed else ""
        raise UsageError(
            f"The schedule differs from that of {path}: {'; '.join(changed.values())}{hint}. Add"
            " --override-opt_param-scheduler to take the command line's, or"
            " --use-checkpoint-opt_param-scheduler to keep the checkpoint's."
        )
    return config
