"""Each tokenizer as a tokenizer.json, which transformers loads with no custom code."""

import json
from pathlib import Path
from typing import Any

from gradslab.errors import UsageError
from gradslab.optional import require

END_OF_TEXT = "<|endoftext|>"
SPACE = "\u2581"  # SentencePiece's stand-in for a space


def _library() -> Any:
    return require("tokenizers", "Exporting a tokenizer")


def save(
    backend: Any,
    folder: Path,
    eod: int,
    bos: int | None = None,
    pad: int | None = None,
    settings: dict[str, Any] | None = None,
) -> None:
    roles = {"eos_token": eod, "bos_token": bos, "pad_token": pad}
    tokens = {role: backend.id_to_token(token) for role, token in roles.items() if token is not None}
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **tokens,
        **(settings or {}),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def byte_spellings() -> list[str]:
    """The byte-level alphabet keeps visible Latin-1 characters, and moves the rest past 255 in order."""
    moved = map(chr, range(256, 512))
    return [each if each.isprintable() and each != " " else next(moved) for each in map(chr, range(256))]


def from_bytes() -> Any:
    library = _library()
    vocab = {spelling: byte for byte, spelling in enumerate(byte_spellings())}
    backend = library.Tokenizer(library.models.BPE({**vocab, END_OF_TEXT: 256}, []))
    backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = library.decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])
    return backend


def from_numbers(count: int) -> Any:
    library = _library()
    backend = library.Tokenizer(library.models.WordLevel({str(token): token for token in range(count)}))
    backend.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([library.AddedToken(str(count - 1), single_word=True, special=True)])
    return backend


def from_sentencepiece(serialized: bytes, prefix: tuple[int, ...]) -> Any:
    library = _library()
    schema = require("sentencepiece.sentencepiece_model_pb2", "Exporting a SentencePiece model", "protobuf")
    proto = schema.ModelProto.FromString(serialized)
    backend = library.Tokenizer(_sentencepiece_model(library, proto))
    backend.normalizer = _sentencepiece_normalizer(library, proto.normalizer_spec)
    decoders = library.decoders
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", 1, 0)] if proto.normalizer_spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence(steps + strip)
    backend.add_special_tokens(
        [item.piece for item in proto.pieces if item.type in (item.CONTROL, item.UNKNOWN)]
    )
    if symbols := [item.piece for item in proto.pieces if item.type == item.USER_DEFINED]:
        # As added tokens they would be normalized too, and so gain a leading space.
        escaped = (
            "".join(f"\\x{{{ord(each):x}}}" for each in symbol) for symbol in sorted(symbols, reverse=True)
        )
        backend.pre_tokenizer = library.pre_tokenizers.Split(library.Regex("|".join(escaped)), "isolated")
    if prefix:
        bos = proto.pieces[prefix[0]].piece
        backend.post_processor = library.processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos} $B", special_tokens=[(bos, prefix[0])]
        )
    return backend


def _sentencepiece_model(library: Any, proto: Any) -> Any:
    spec = proto.trainer_spec
    if spec.model_type not in (spec.UNIGRAM, spec.BPE, spec.CHAR) or spec.treat_whitespace_as_suffix:
        raise UsageError(
            "This SentencePiece model splits whole words or puts spaces last, which has no Hugging Face form."
        )
    unknown = next(number for number, item in enumerate(proto.pieces) if item.type == item.UNKNOWN)
    if spec.model_type == spec.UNIGRAM:
        scored = [(item.piece, item.score) for item in proto.pieces]
        return library.models.Unigram(scored, unknown, spec.byte_fallback)
    # SentencePiece joins whichever neighbours form the piece with the best score.
    joinable = [item for item in proto.pieces if item.type == item.NORMAL]
    known = {item.piece for item in joinable}
    merges = [
        (item.piece[:cut], item.piece[cut:])
        for item in sorted(joinable, key=lambda item: -item.score)
        for cut in range(1, len(item.piece))
        if item.piece[:cut] in known and item.piece[cut:] in known
    ]
    return library.models.BPE(
        {item.piece: number for number, item in enumerate(proto.pieces)},
        merges,
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=any(item.type == item.USER_DEFINED for item in proto.pieces),
    )


def _sentencepiece_normalizer(library: Any, spec: Any) -> Any:
    normalizers = library.normalizers
    steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(library.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
