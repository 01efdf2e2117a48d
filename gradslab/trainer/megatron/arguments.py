"""What a checkpoint's arguments say about its run, in the words of the trainer's own record."""

from argparse import ArgumentTypeError
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gradslab.data import TokenizerConfig
from gradslab.errors import UsageError
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.flags.model import MODEL
from gradslab.trainer.config.flags.model_foreign import REFUSED
from gradslab.trainer.config.resolve.model import resolve_model
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.megatron import names
from gradslab.trainer.record import Progress

Arguments = dict[str, Any]

_RENAMED = {"bias_gelu_fusion": "gelu_fusion", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
_NOT_BUILT = """
    activation_func_clamp_value add_rmsnorm_offset apply_residual_connection_post_layernorm
    attention_output_gate attn_logit_softcapping cla_share_factor dim_model_base embedding_multiplier_scale
    geglu gelu_tanh glu_linear_offset input_embeddings_multiplier input_embeds_norm interleave_sliding_window
    no_rope_freq output_logit_softcapping output_multiplier_scale partial_rotary_factor qk_l2_norm
    query_pre_attn_scalar quick_geglu scale_depth scale_emb share_kvstates softmax_type swiglu_limit
    use_mup"""
"""Settings that change the model and leave no trace in its tensors."""
_SCHEDULE = {
    "lr": ("max_lr", "start_lr"),
    "min_lr": ("min_lr",),
    "warmup_samples": ("lr_warmup_steps", "warmup_steps"),
    "decay_samples": ("lr_decay_steps", "decay_steps"),
    "decay_style": ("lr_decay_style", "decay_style"),
    "start_weight_decay": ("start_wd",),
    "end_weight_decay": ("end_wd",),
    "weight_decay_style": ("wd_incr_style",),
    "weight_decay_samples": ("wd_incr_steps",),
}


def arguments_of(common: dict[str, Any]) -> Arguments:
    """Empty where a converter saved none."""
    saved = common.get("args")
    return saved if isinstance(saved, dict) else getattr(saved, "fields", None) or {}


def was_trained(arguments: Arguments) -> bool:
    """Otherwise a converter wrote the checkpoint, and left many arguments at their defaults."""
    return bool(arguments.get("consumed_train_samples"))


def check_supported(arguments: Arguments, path: Path) -> None:
    neutral = {flag.key: flag.neutral for flag in REFUSED}
    found = [
        key for key in _NOT_BUILT.split() if arguments.get(key) and str(arguments[key]) not in neutral[key]
    ]
    if arguments.get("schedules_method") == "dualpipev":  # its stages hold the layers in another order
        found.append("schedules_method dualpipev")
    if found:
        raise UsageError(f"{path} was made with --{found[0].replace('_', '-')}, which is not supported.")


def _model_settings(arguments: Arguments, path: Path) -> dict[str, Any]:
    """Megatron keeps a flag's value under the flag's name."""
    settings: dict[str, Any] = {}
    for flag, name in [(each, name) for each in MODEL for name in each.names]:
        if (key := name[2:].replace("-", "_")) not in arguments:
            continue
        value = arguments[key]
        if flag.parse is None and value:
            settings[flag.key] = flag.sets
        elif flag.parse is None:  # another switch may have set the same key
            settings.setdefault(flag.key, not flag.sets if isinstance(flag.sets, bool) else flag.default)
        elif not value and not isinstance(value, float):
            settings.setdefault(flag.key, flag.default)
        elif isinstance(value, int | float | str | list | tuple):
            text = str(tuple(value) if isinstance(value, list) and key == "window_size" else value)  # YAML
            try:
                settings[flag.key] = flag.parse(text)
            except ArgumentTypeError as error:
                raise UsageError(f"{path} was made with {name} {text}: {error}.") from None
    return settings | {ours: arguments[key] for key, ours in _RENAMED.items() if key in arguments}


def saved_model(arguments: Arguments, shapes: names.Shapes, flags: Flags, path: Path) -> ModelConfig:
    """The tensors tell most of it, and the arguments the rest. `flags` stand in where those are silent."""
    settings = _model_settings(arguments, path)
    if not was_trained(arguments):
        stated = flags.given.keys() - {"num_attention_heads"}
        settings = {key: value for key, value in settings.items() if key not in stated}

    def has(name: str) -> bool:
        return f"blocks.0.{name}" in shapes

    heads = settings.get("num_attention_heads", flags.num_attention_heads)
    rows, width = shapes[names.EMBEDDING]
    queries = shapes["blocks.0.attention.out.weight"][1]
    keys = (shapes["blocks.0.attention.qkv.weight"][0] - queries) // 2
    if queries % heads or keys * heads % queries:
        raise UsageError(f"The attention of {path} cannot have {heads} heads. Correct --num-attention-heads.")
    gated = has("mlp.gate.weight") or names.is_gated("blocks.0.mlp.up.weight", shapes)
    positions = shapes.get("positions.weight")
    settings |= {
        "num_layers": sum(name.endswith("qkv.weight") for name in shapes),
        "hidden_size": width,
        "kv_channels": queries // heads,
        "num_key_value_heads": keys * heads // queries,
        "ffn_hidden_size": shapes["blocks.0.mlp.down.weight"][1],
        "pad_vocab_size_to": rows,
        "normalization": "LayerNorm" if has("attention_norm.bias") else "RMSNorm",
        "swiglu": gated,
        "bias": has("mlp.down.bias"),
        "qkv_bias": has("attention.qkv.bias"),
        "out_bias": has("attention.out.bias"),
        "qk_layernorm": has("attention.query_norm.weight"),
        "tied": names.OUTPUT not in shapes,
    } | ({"max_position_embeddings": positions[0]} if positions else {})
    model = resolve_model(flags.without(*settings).with_defaults(**settings), 1, lambda notice: None)
    return replace(model, vocab_size=rows, position_table=positions is not None)


def saved_run(common: dict[str, Any], iteration: int) -> dict[str, Any]:
    """All of the record but the model."""
    arguments = arguments_of(common)
    scheduler = common.get("opt_param_scheduler") or common.get("lr_scheduler") or {}
    schedule = {ours: scheduler[key] for ours, keys in _SCHEDULE.items() for key in keys if key in scheduler}
    if schedule.get("weight_decay_style") == "constant":
        schedule.pop("weight_decay_samples", None)
    for part in ("warmup", "decay"):
        if tokens := arguments.get(f"lr_{part}_tokens"):
            schedule[f"{part}_samples"] = tokens / arguments["seq_length"]
    progress = Progress(
        iteration,
        arguments.get("consumed_train_samples", 0),
        arguments.get("consumed_valid_samples", 0),
        scheduler.get("num_steps", 0),
        (scheduler.get("num_tokens") or 0) // (arguments.get("seq_length") or 1),
    )
    trained = arguments if was_trained(arguments) else {}
    tokenizer = TokenizerConfig(
        type=arguments.get("tokenizer_type"),
        vocab_file=arguments.get("vocab_file"),
        merge_file=arguments.get("merge_file"),
        model=arguments.get("tokenizer_model") or arguments.get("tokenizer_name_or_path"),
        vocab_size=arguments.get("vocab_size"),
        # Version 0.18, which brought this argument, stopped adding an end id.
        null_adds_eod="null_tokenizer_eod_id" not in arguments,
    )
    return {
        "dtype": "bf16" if arguments.get("bf16") else "fp16" if arguments.get("fp16") else "fp32",
        "tokenizer": asdict(tokenizer),
        "corpora": " ".join(_paths(trained.get("data_path") or trained.get("train_data_path"))[:6]),
        "schedule": schedule,
        "optimizer": str(arguments.get("optimizer", "adam")).replace("fused_", "").replace("adamw", "adam"),
        "ranks": trained.get("data_parallel_size"),
        "micro_batch_flag": trained.get("micro_batch_size"),
        "micro_batch_size": trained.get("micro_batch_size"),
        "global_batch_size": trained.get("global_batch_size"),
        "bucket_cap_mb": None,
        "progress": asdict(progress),
    }


def _paths(saved: Any) -> list[str]:
    return saved.split() if isinstance(saved, str) else [str(each) for each in saved or ()]


def order_changes(arguments: Arguments, config: TrainConfig) -> list[str]:
    """The settings that the order of the samples depends on, and that differ from the saved run's."""
    data, batch = config.data, config.batch
    saved = dict(arguments)
    if saved.get("train_iters") and not saved.get("train_samples"):
        saved["train_samples"] = saved["train_iters"] * (saved.get("global_batch_size") or 0)
    now: dict[str, Any] = {
        "seed": data.seed,
        "seq_length": data.seq_length,
        "split": data.split,
        "dataloader_type": batch.dataloader_type,
        "train_samples": batch.train_samples,
    }
    if batch.dataloader_type == "cyclic":
        now |= {"data_parallel_size": batch.ranks, "micro_batch_size": batch.micro_batch_size}
    for key, paths in (("data_path", data.data_path), ("train_data_path", data.train_data_path)):
        # Data that has moved to another folder is the same data.
        saved[key], now[key] = (
            " ".join(Path(path).name for path in _paths(each)) for each in (saved.get(key), paths)
        )
    return [
        f"{key} was {saved[key]} and is {value}"
        for key, value in now.items()
        if saved.get(key) and value is not None and saved[key] != value
    ]
