"""From Megatron's tokenizer flags to a tokenizer."""

import os
from dataclasses import dataclass

from gradslab.data.subword import SentencePieceTokenizer, load_gpt2, load_hugging_face
from gradslab.data.tokenizer import ByteTokenizer, NullTokenizer, Tokenizer
from gradslab.errors import UsageError

TOKENIZER_TYPES = (
    "ByteTokenizer",
    "GPT2BPETokenizer",
    "GPTSentencePieceTokenizer",
    "SentencePieceTokenizer",
    "Llama2Tokenizer",
    "HuggingFaceTokenizer",
    "PretrainedFromHF",
    "NullTokenizer",
)


@dataclass(frozen=True)
class TokenizerConfig:
    type: str | None = None  # None: whatever the other fields suggest, else bytes
    vocab_file: str | None = None
    merge_file: str | None = None
    model: str | None = None  # a SentencePiece file, or a Hugging Face name, folder or tokenizer.json
    vocab_size: int | None = None  # for NullTokenizer
    use_fast: bool = True
    null_adds_eod: bool = False  # Megatron up to core 0.16 puts the end id after `vocab_size` others


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    kind = _canonical(config.type) if config.type else _infer(config)
    if kind == "ByteTokenizer":
        return ByteTokenizer()
    if kind == "NullTokenizer":
        if config.vocab_size is None or not 0 < config.vocab_size < 2**31:
            raise UsageError("NullTokenizer needs --vocab-size, from 1 to 2**31 - 1.")
        return NullTokenizer(config.vocab_size + config.null_adds_eod)
    if kind == "GPT2BPETokenizer":
        vocab_file = _file(config.vocab_file, "--vocab-file", kind)
        return load_gpt2(vocab_file, _file(config.merge_file, "--merge-file", kind))
    if kind in ("HuggingFaceTokenizer", "PretrainedFromHF"):
        if not config.model:
            raise UsageError(f"{kind} needs a name or folder: --tokenizer-model or --tokenizer-name-or-path.")
        return load_hugging_face(config.model, config.use_fast)
    path = _file(config.model, "--tokenizer-model", kind)
    return SentencePieceTokenizer(kind, path, add_bos=kind == "Llama2Tokenizer")


def _canonical(given: str) -> str:
    names = {name.lower().removesuffix("tokenizer"): name for name in TOKENIZER_TYPES}
    names["bytes"] = "ByteTokenizer"
    if found := names.get(given.lower().removesuffix("tokenizer")):
        return found
    raise UsageError(
        f"--tokenizer-type {given} is not supported. Choose from {', '.join(TOKENIZER_TYPES)}. For data "
        "that is already tokenized, NullTokenizer with --vocab-size is enough."
    )


def _infer(config: TokenizerConfig) -> str:
    if config.model:
        is_sentencepiece = config.model.endswith((".model", ".spm")) and not os.path.isdir(config.model)
        return "GPTSentencePieceTokenizer" if is_sentencepiece else "HuggingFaceTokenizer"
    if config.vocab_file or config.merge_file:
        return "GPT2BPETokenizer"
    return "ByteTokenizer" if config.vocab_size is None else "NullTokenizer"


def _file(path: str | None, flag: str, kind: str) -> str:
    if not path:
        raise UsageError(f"{kind} needs {flag}.")
    if not os.path.isfile(path):
        raise UsageError(f"{flag}: there is no file {path}.")
    return path
