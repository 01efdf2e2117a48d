import dataclasses
import json
from pathlib import Path

import pytest

from gradslab.data import TokenizerConfig, build_tokenizer
from gradslab.errors import UsageError
from tests.data.support import PROSE

TEXTS = [*PROSE[:20_000].split("\n\n"), "  two  spaces ", "naïve 你好 😀\n\tend", "a<sep>b (x) c", ""]


def test_bytes():
    tokenizer = build_tokenizer(TokenizerConfig())
    assert (tokenizer.vocab_size, tokenizer.eod) == (257, 256)
    assert tokenizer.encode("aé") == [97, 0xC3, 0xA9]
    assert tokenizer.decode([97, 300, 0xC3, 0xA9, 256, 0xC3]) == "aé<|endoftext|>\ufffd"


@pytest.mark.parametrize(("adds", "size", "eod"), [(False, 100, 99), (True, 101, 100)])
def test_null(adds, size, eod):
    tokenizer = build_tokenizer(TokenizerConfig("NullTokenizer", vocab_size=100, null_adds_eod=adds))
    assert (tokenizer.vocab_size, tokenizer.eod) == (size, eod)
    assert tokenizer.decode(tokenizer.encode(" 5  99\n0")) == "5 99 0"
    with pytest.raises(UsageError, match="not 'five'"):
        tokenizer.encode("4 five")


@pytest.mark.parametrize("kind", ["bytes", "gpt2", "llama"])
def test_text_survives_a_round_trip(kind, tokenizer_configs):
    tokenizer = build_tokenizer(tokenizer_configs[kind])
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_batch(TEXTS)] == TEXTS


def test_special_ids(tokenizer_configs):
    gpt2, framed, llama, unigram = (
        build_tokenizer(tokenizer_configs[kind]) for kind in ("gpt2", "framed", "llama", "unigram")
    )
    assert gpt2.eod == 0 and 0 not in gpt2.encode("<|endoftext|>")
    assert framed.encode(PROSE) == [1, *gpt2.encode(PROSE), 1]  # despite its saved truncation
    assert (llama.encode("")[0], llama.eod, llama.pad) == (1, 2, None)
    assert (unigram.encode(""), unigram.pad) == ([], 3)


def exported(tokenizer, folder, model_type):
    from transformers import AutoTokenizer

    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", ["bytes", "gpt2", "framed", "llama", "unigram", "symbols", "null"])
def test_transformers_loads_the_export(kind, model_type, tokenizer_configs, tmp_path):
    tokenizer = build_tokenizer(tokenizer_configs.get(kind, TokenizerConfig(vocab_size=20)))
    texts = ["1 19 9 10", "0"] if kind == "null" else TEXTS
    loaded, expected = exported(tokenizer, tmp_path, model_type), tokenizer.encode_batch(texts)
    assert loaded(texts).input_ids == expected
    assert (len(loaded), loaded.eos_token_id) == (tokenizer.vocab_size, tokenizer.eod)
    plain = expected[0][len(tokenizer.prefix) :]
    assert loaded.decode(plain) == tokenizer.decode(plain)
    again = (
        build_tokenizer(TokenizerConfig("PretrainedFromHF", model=str(tmp_path)))
        if kind != "null"
        else tokenizer
    )
    assert (again.encode_batch(texts), again.eod, again.pad) == (expected, tokenizer.eod, tokenizer.pad)


def test_a_tokenizer_with_no_fast_form(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    tokenizer = build_tokenizer(TokenizerConfig(model=str(tmp_path), use_fast=False))
    assert (tokenizer.encode("ab"), tokenizer.eod, tokenizer.pad) == ([100, 101, 1], 1, 0)
    assert exported(tokenizer, tmp_path / "out", "llama")("ab").input_ids == [100, 101, 1]


def test_gpt2_by_name_and_by_its_two_files(tmp_path):
    from huggingface_hub import hf_hub_download

    name = "openai-community/gpt2"
    try:
        vocab, merges = (hf_hub_download(name, file, etag_timeout=3) for file in ("vocab.json", "merges.txt"))
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    by_name, by_files = (
        build_tokenizer(TokenizerConfig(model=name)),
        build_tokenizer(TokenizerConfig(None, vocab, merges)),
    )
    for tokenizer in (by_name, by_files):
        assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.pad) == (50257, 50256, None)
        assert tokenizer.encode("Hello world") == [15496, 995]
    assert by_name.encode_batch(TEXTS) == by_files.encode_batch(TEXTS)


def test_mistakes_are_named(tokenizer_configs, tmp_path):
    gpt2 = tokenizer_configs["gpt2"]
    mistakes = {
        "is not supported": TokenizerConfig("BertWordPieceCase"),
        "needs --merge-file": dataclasses.replace(gpt2, merge_file=None),
        "there is no file": dataclasses.replace(gpt2, vocab_file="absent.json"),
        "not a GPT-2 vocabulary": TokenizerConfig(None, gpt2.merge_file, gpt2.vocab_file),
        "not a SentencePiece model": TokenizerConfig("Llama2Tokenizer", model=gpt2.vocab_file),
        "not a tokenizer.json": TokenizerConfig(model=gpt2.vocab_file),
        "no tokenizer folder": TokenizerConfig(model=str(tmp_path / "absent")),
        "Cannot load the tokenizer": TokenizerConfig(model=str(tmp_path)),
        "needs --vocab-size": TokenizerConfig("NullTokenizer"),
    }
    for message, config in mistakes.items():
        with pytest.raises(UsageError, match=message):
            build_tokenizer(config)


def test_a_vocabulary_that_lacks_a_byte_does_not_drop_it(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "<|endoftext|>": 1}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = build_tokenizer(
        TokenizerConfig(None, str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt"))
    )
    assert tokenizer.encode("aa") == [0, 0]
    with pytest.raises(UsageError, match="bytes that it lacks"):
        tokenizer.encode("ab")


def test_code_in_a_tokenizer_folder_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="never run"):
        build_tokenizer(TokenizerConfig(model=str(tmp_path)))
    assert not Path(tmp_path / "ran").exists()


def test_an_export_keeps_its_rules_and_its_pad_token_beside_any_model(tokenizer_configs, tmp_path):
    original, text = build_tokenizer(tokenizer_configs["llama"]), "Version 12345 of the cafe\u0301"
    original.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    padding = {"pad_token": "</s>", "padding_side": "left"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | padding))
    loaded = build_tokenizer(TokenizerConfig(model=str(tmp_path)))
    assert loaded.encode(text) == original.encode(text)
    assert (loaded.pad, loaded.named_pad) == (None, loaded.eod)
    loaded.save_pretrained(tmp_path / "again")
    assert padding.items() <= json.loads((tmp_path / "again" / "tokenizer_config.json").read_text()).items()
