"""Tokenizers from the `tokenizers` and `sentencepiece` libraries."""

import json
import os
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradslab.data import hf_export
from gradslab.data.tokenizer import Ids, Tokenizer
from gradslab.errors import UsageError
from gradslab.optional import require

END_TOKENS = (hf_export.END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
LEAD_IN = "a"
KEPT_SETTINGS = ("chat_template", "pad_token", "unk_token", "padding_side")


class SubwordTokenizer(Tokenizer):
    @abstractmethod
    def _encode(self, texts: list[str]) -> list[list[int]]: ...

    def encode_pieces(self, texts: Sequence[str], continued: Sequence[bool]) -> Sequence[Ids]:
        if not any(continued):
            return self._encode(list(texts))
        # Many tokenizers treat the start of a text specially. A word put first takes that on itself.
        led = [LEAD_IN + text if rest else text for text, rest in zip(texts, continued, strict=True)]
        lead, *rows = self._encode([LEAD_IN, *led])
        for number, row in enumerate(rows):
            if continued[number]:
                apart = row[: len(lead)] == lead
                rows[number] = row[len(lead) :] if apart else self._encode([texts[number]])[0]
        return rows


class FastTokenizer(SubwordTokenizer):
    """A `tokenizers.Tokenizer`."""

    def __init__(self, name: str, backend: Any, eod: int) -> None:
        backend.no_truncation()  # a saved tokenizer may carry its model's limits
        backend.no_padding()
        self.name, self.eod, self._backend = name, eod, backend
        self.vocab_size = max(backend.get_vocab(with_added_tokens=True).values()) + 1
        self.added_tokens = self.vocab_size - backend.get_vocab_size(with_added_tokens=False)
        self.prefix, self.suffix = _frame(backend.encode(LEAD_IN).ids, self._encode([LEAD_IN])[0])
        self.settings: dict[str, Any] = {}  # for tokenizer_config.json

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        try:
            return [encoding.ids for encoding in encode(texts, add_special_tokens=False)]
        except Exception as error:  # the library raises plain Exception
            raise UsageError(
                f"{self.name} cannot encode this text ({error}). Use another tokenizer."
            ) from None

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def _save(self, folder: Path) -> None:
        hf_export.save(self._backend, folder, self.eod, self.bos, self.pad, self.settings)

    def spellings(self) -> list[str | None]:
        return list(map(self._backend.id_to_token, range(self.vocab_size)))

    def identity(self) -> object:
        return self._backend.to_str(), self.eod

    def use_one_thread(self) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


class SlowTokenizer(SubwordTokenizer):
    """A transformers tokenizer that has no `tokenizers` form."""

    def __init__(self, name: str, loaded: Any, eod: int) -> None:
        self.name, self.eod, self._loaded = name, eod, loaded
        self.vocab_size = max(len(loaded), max(loaded.get_vocab().values()) + 1)
        self.added_tokens = self.vocab_size - loaded.vocab_size
        self.prefix, self.suffix = _frame(loaded.encode(LEAD_IN), self._encode([LEAD_IN])[0])

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [self._loaded.encode(text, add_special_tokens=False, verbose=False) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return self._loaded.decode(ids)

    def _save(self, folder: Path) -> None:
        self._loaded.save_pretrained(folder)

    def spellings(self) -> list[str | None]:
        by_id = {number: token for token, number in self._loaded.get_vocab().items()}
        return list(map(by_id.get, range(self.vocab_size)))

    def identity(self) -> object:
        return type(self._loaded).__name__, self.name, sorted(self._loaded.get_vocab().items()), self.eod


class SentencePieceTokenizer(SubwordTokenizer):
    def __init__(self, name: str, path: str, add_bos: bool) -> None:
        sentencepiece = require("sentencepiece", name)
        try:
            self._model = sentencepiece.SentencePieceProcessor(model_file=path)
        except (OSError, RuntimeError, ValueError):
            raise UsageError(
                f"{path} is not a SentencePiece model. For a tokenizer.json or a Hugging Face folder, use "
                "--tokenizer-type HuggingFaceTokenizer."
            ) from None
        self.name, self.vocab_size, self.eod = name, self._model.get_piece_size(), self._model.eos_id()
        self.bos, self.pad = (None if id < 0 else id for id in (self._model.bos_id(), self._model.pad_id()))
        if self.eod < 0:
            raise UsageError(f"{path} has no end-of-sentence piece to end documents. Train it with eos_id.")
        self.prefix = (self.bos,) if add_bos and self.bos is not None else ()
        self._threads = -1

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._model.encode(texts, num_threads=self._threads)

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)

    def _save(self, folder: Path) -> None:
        converted = hf_export.from_sentencepiece(self._model.serialized_model_proto(), self.prefix)
        hf_export.save(converted, folder, self.eod, self.bos, self.pad)

    def spellings(self) -> list[str | None]:
        return self._model.id_to_piece(list(range(self.vocab_size)))

    def identity(self) -> object:
        return self._model.serialized_model_proto(), self.prefix

    def use_one_thread(self) -> None:
        self._threads = 1


def load_gpt2(vocab_file: str, merge_file: str) -> Tokenizer:
    """As in Megatron, "<|endoftext|>" inside a text is ordinary text."""
    tokenizers = require("tokenizers", "GPT2BPETokenizer")
    try:
        vocab = json.loads(Path(vocab_file).read_bytes())
        lines = Path(merge_file).read_text("utf-8-sig").split("\n")
        merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    except Exception as error:  # the library raises plain Exception
        raise UsageError(
            f"{vocab_file} and {merge_file} are not a GPT-2 vocabulary and its merges ({error}). "
            "--vocab-file takes vocab.json and --merge-file takes merges.txt."
        ) from None
    if hf_export.END_OF_TEXT not in vocab:
        raise UsageError(f"{vocab_file} has no {hf_export.END_OF_TEXT} to end documents with. Add it.")
    if absent := set(tokenizers.pre_tokenizers.ByteLevel.alphabet()) - set(vocab):
        # The library would drop those bytes without a word.
        backend.model.unk_token = f"one of the {len(absent)} bytes that it lacks"
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return FastTokenizer("GPT2BPETokenizer", backend, vocab[hf_export.END_OF_TEXT])


def load_hugging_face(source: str, use_fast: bool) -> Tokenizer:
    """From a hub name, a folder, or a tokenizer.json."""
    name = f"HuggingFaceTokenizer ({source})"
    if os.path.isfile(source):
        return _load_json(name, source)
    if os.path.isdir(source) and not any(Path(source).glob("*config.json")):
        if Path(source, "tokenizer.json").is_file():
            return _load_json(name, os.path.join(source, "tokenizer.json"))
    elif not os.path.isdir(source) and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise UsageError(f"There is no tokenizer folder {source}. Check the path, or give a hub name.")
    transformers = require("transformers", "A Hugging Face tokenizer by name or folder")
    try:
        # For some model types AutoTokenizer passes over the class, and replaces the tokenizer's own rules.
        loader = transformers.PreTrainedTokenizerFast if _is_generic(source) else transformers.AutoTokenizer
        loaded = loader.from_pretrained(source, use_fast=use_fast, trust_remote_code=False)
    except Exception as error:  # hub, file and conversion errors share no base
        raise UsageError(
            f"Cannot load the tokenizer {source}: {str(error).strip().splitlines()[0]} Give a hub name or a "
            "folder with tokenizer.json. Code that comes with a tokenizer is never run."
        ) from None
    if len(loaded) <= len(set(loaded.all_special_ids)):
        raise UsageError(f"{source} has no tokenizer files. Give the folder that holds tokenizer.json.")
    return _adopt(name, loaded)


def _is_generic(source: str) -> bool:
    settings = Path(source, "tokenizer_config.json")
    if not settings.is_file() or not Path(source, "tokenizer.json").is_file():
        return False
    return json.loads(settings.read_bytes()).get("tokenizer_class") == "PreTrainedTokenizerFast"


def _adopt(name: str, loaded: Any) -> Tokenizer:
    eod = loaded.eos_token_id if loaded.eos_token_id is not None else loaded.sep_token_id
    if eod is None:
        eod = _find_end_token(name, loaded.get_vocab())
    tokenizer: Tokenizer
    if hasattr(loaded, "backend_tokenizer"):
        tokenizer = FastTokenizer(name, loaded.backend_tokenizer, eod)
        tokenizer.settings = {key: value for key in KEPT_SETTINGS if (value := getattr(loaded, key))}
    else:
        tokenizer = SlowTokenizer(name, loaded, eod)
    tokenizer.bos, tokenizer.named_pad = loaded.bos_token_id, loaded.pad_token_id
    if loaded.pad_token_id not in (eod, loaded.bos_token_id, loaded.unk_token_id, loaded.sep_token_id):
        tokenizer.pad = loaded.pad_token_id
    return tokenizer


def _load_json(name: str, path: str) -> Tokenizer:
    tokenizers = require("tokenizers", "A tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(Path(path).read_text("utf-8-sig"))
    except Exception as error:  # the library raises plain Exception
        raise UsageError(
            f"{path} is not a tokenizer.json ({error}). For a SentencePiece model, use --tokenizer-type "
            "GPTSentencePieceTokenizer."
        ) from None
    tokenizer = FastTokenizer(name, backend, _find_end_token(path, backend.get_vocab()))
    tokenizer.bos = tokenizer.prefix[0] if tokenizer.prefix else None
    return tokenizer


def _find_end_token(name: str, vocab: dict[str, int]) -> int:
    for token in END_TOKENS:
        if token in vocab:
            return vocab[token]
    raise UsageError(
        f"{name} has no token to end documents with. Give its folder, with eos_token set in "
        "tokenizer_config.json."
    )


def _frame(framed: list[int], bare: list[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The special ids before and after a text, from one text encoded with and without them."""
    start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
    return tuple(framed[:start]), tuple(framed[start + len(bare) :])
