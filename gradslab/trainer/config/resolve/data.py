"""The tokenizer's and the corpora's settings."""

import os
from dataclasses import fields

from gradslab.data import DataConfig, TokenizerConfig
from gradslab.trainer.config.dialects import DIALECTS, HEAD
from gradslab.trainer.config.flags import Flags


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


def resolve_data(flags: Flags) -> DataConfig:
    return DataConfig(
        data_path=tuple(flags.data_path),
        train_data_path=tuple(flags.train_data_path),
        valid_data_path=tuple(flags.valid_data_path),
        test_data_path=tuple(flags.test_data_path),
        split=flags.split,
        seq_length=flags.seq_length,
        seed=flags.seed,
        mock=flags.mock_data,
        cache_path=flags.data_cache_path,
        rules=DIALECTS[flags.dialect].rules,
    )
