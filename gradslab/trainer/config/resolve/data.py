"""The tokenizer's and the corpora's settings."""

import json
import os
from dataclasses import fields
from pathlib import Path

from gradslab.data import DataConfig, TokenizerConfig
from gradslab.errors import UsageError
from gradslab.trainer.config.dialects import DIALECTS, HEAD
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.common import Notify, at_most_one

_SETS = ("train", "valid", "test")


def _anchored(name: str | None) -> str | None:
    """Checkpoints keep these paths, and may be read from another working directory."""
    return os.path.abspath(name) if name and os.path.exists(name) else name


def resolve_tokenizer(flags: Flags, saved: dict | None = None) -> TokenizerConfig:
    """The tokenizer that the flags name; else the `saved` one, else that of --init-from-hf."""
    named = any((flags.tokenizer_type, flags.vocab_file, flags.merge_file, flags.tokenizer_model))
    if saved and not named:
        return TokenizerConfig(**{field.name: saved[field.name] for field in fields(TokenizerConfig)})
    imported = flags.given.get("init_from_hf")
    if imported and not named:
        return TokenizerConfig(type="HuggingFaceTokenizer", model=_anchored(imported))
    return TokenizerConfig(
        type=flags.tokenizer_type,
        vocab_file=_anchored(flags.vocab_file),
        merge_file=_anchored(flags.merge_file),
        model=_anchored(flags.tokenizer_model),
        vocab_size=flags.vocab_size,
        use_fast=flags.fast_tokenizer,
        null_adds_eod=saved["null_adds_eod"] if saved else DIALECTS[flags.dialect] is not HEAD,
    )


def _read(flag: str, path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{flag} {path} is not UTF-8 text. Save it so.") from None


def _blend(flags: Flags) -> tuple[str, ...]:
    at_most_one(flags, "data_path", "data_args_path")
    if not flags.data_args_path:
        return tuple(flags.data_path)
    if not (words := _read("--data-args-path", flags.data_args_path).split()):
        raise UsageError(f"--data-args-path {flags.data_args_path} is empty. Put the data's paths in it.")
    return tuple(words)


def _blends_by_set(flags: Flags) -> list[tuple[str, ...]]:
    keys = [f"{name}_data_path" for name in _SETS]
    for key in keys:
        at_most_one(flags, key, "per_split_data_args_path")
    if not (path := flags.per_split_data_args_path):
        return [tuple(getattr(flags, key)) for key in keys]
    try:
        blends = json.loads(_read("--per-split-data-args-path", path))
        listed = [blends[name] or [] for name in _SETS]
        found = [tuple(blend.split() if isinstance(blend, str) else map(str, blend)) for blend in listed]
    except (json.JSONDecodeError, RecursionError, KeyError, TypeError):
        found = []
    if not any(found):
        raise UsageError(
            f"--per-split-data-args-path {path} should hold JSON such as"
            ' {"train": "0.7 a 0.3 b", "valid": ["c"], "test": null}.'
        )
    return found


def resolve_data(flags: Flags, notify: Notify) -> DataConfig:
    if len(flags.json_keys) > 1:
        raise UsageError("A run trains on one field. Give --json-keys one name.")
    # MindSpeed-LLM prepares raw data as its preprocess_data.py does, where the end id is optional.
    append_eod = flags.append_eod or not (DIALECTS[flags.dialect].mindspeed or "handler_name" in flags.given)
    train, valid, test = _blends_by_set(flags)
    config = DataConfig(
        text_key=flags.json_keys[0] if flags.json_keys else "text",
        append_eod=append_eod,
        data_path=_blend(flags),
        train_data_path=train,
        valid_data_path=valid,
        test_data_path=test,
        # Scripts that keep their flags in a shell array pass the quotes on.
        split=flags.split and flags.split.strip("'\""),
        seq_length=flags.seq_length,
        seed=flags.seed,
        mock=flags.mock_data,
        cache_path=flags.data_cache_path,
        rules=DIALECTS[flags.dialect].rules,
    )
    raw = [path for path in config.sources if os.path.exists(path) and not _is_indexed(path)]
    if raw and not append_eod:
        notify(f"As in MindSpeed-LLM, no end id separates the documents of {raw[0]}. --append-eod adds one.")
    if not raw and (
        idle := [flags.spellings[key] for key in ("json_keys", "append_eod") if key in flags.given]
    ):
        notify(f"Without effect here: {' '.join(idle)}. The run has no raw data to tokenize.")
    return config


def _is_indexed(path: str) -> bool:
    return path.endswith((".bin", ".idx")) or os.path.exists(f"{path}.idx")
