import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from gradslab.data import DataConfig, TokenizerConfig, build_datasets, build_tokenizer, provenance
from gradslab.errors import UsageError
from tests.data.support import GOLDEN, PROSE, flags_of, preprocess, write_corpus, write_jsonl
from tests.trainer.harness import command, pretrain

STORED = Path(__file__).parents[1] / "stored" / "dataset_1" / "bytes_text_document"
KINDS = ["bytes", "gpt2", "llama", "unigram", "symbols"]


@pytest.fixture(scope="module")
def prefixes(tokenizer_configs, tmp_path_factory):
    def tokenized(kind):
        source = write_jsonl(tmp_path_factory.mktemp(kind) / "a.jsonl", [PROSE[:500]] * 3)
        return preprocess(source, "--append-eod", *flags_of(tokenizer_configs[kind])).name

    return {kind: tokenized(kind) for kind in KINDS}


def notices_of(config, *data_path, **paths):
    notices = []
    data = DataConfig(data_path=tuple(map(str, data_path)), seq_length=4, seed=1, split="1", **paths)
    assert build_datasets(data, build_tokenizer(config), (1, 0, 0), notices.append)[0]
    return notices


def copy(prefix, folder):
    return shutil.copytree(Path(prefix).parent, folder) / Path(prefix).name


def test_only_its_own_tokenizer_opens_a_dataset(prefixes, tokenizer_configs):
    for written in KINDS:
        assert notices_of(tokenizer_configs[written], prefixes[written]) == []
        for other in set(KINDS) - {written}:  # three of them have the same size
            with pytest.raises(UsageError, match=r"was tokenized by .* but this run has"):
                notices_of(tokenizer_configs[other], prefixes[written])


@pytest.mark.parametrize("kind", KINDS)
def test_an_exported_tokenizer_is_the_same_one(kind, prefixes, tokenizer_configs, tmp_path):
    build_tokenizer(tokenizer_configs[kind]).save_pretrained(tmp_path / "exported")
    exported = TokenizerConfig(model=str(tmp_path / "exported"))
    assert notices_of(exported, copy(prefixes[kind], tmp_path / "moved")) == []
    again = preprocess(write_jsonl(tmp_path / "a.jsonl", [PROSE[:500]]), *flags_of(exported)).name
    assert notices_of(tokenizer_configs[kind], again) == []


def test_the_same_ids_used_otherwise_get_a_notice(prefixes, tokenizer_configs, tmp_path):
    without_bos = TokenizerConfig(model=tokenizer_configs["llama"].model)
    assert "turn a text into different" in notices_of(without_bos, prefixes["llama"])[0]
    build_tokenizer(tokenizer_configs["gpt2"]).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({**settings, "eos_token": "<|added|>"}))
    assert (
        "end with id 0, not with 700" in notices_of(TokenizerConfig(model=str(tmp_path)), prefixes["gpt2"])[0]
    )


def test_every_member_of_a_blend_and_every_set_is_checked(prefixes, tokenizer_configs):
    for config in (tokenizer_configs["gpt2"], TokenizerConfig(vocab_size=700)):
        with pytest.raises(UsageError, match="ByteTokenizer"):
            notices_of(config, 1, prefixes["gpt2"], 1, prefixes["bytes"])
        with pytest.raises(UsageError, match="ByteTokenizer"):
            notices_of(config, train_data_path=(prefixes["gpt2"],), test_data_path=(prefixes["bytes"],))


def test_an_imported_model_refuses_data_of_another_tokenizer(prefixes, tokenizer_configs, tmp_path, capsys):
    short = "--train-iters 1 --split 1"
    assert pretrain(short, f"--save {tmp_path}/run", *flags_of(tokenizer_configs["gpt2"])) == 0
    assert command(f"export --load {tmp_path}/run --out {tmp_path}/hf") == 0
    assert pretrain(short, f"--init-from-hf {tmp_path}/hf --data-path", prefixes["gpt2"]) == 0
    assert pretrain(short, f"--init-from-hf {tmp_path}/hf --data-path", prefixes["bytes"]) == 2
    assert "was tokenized by ByteTokenizer" in capsys.readouterr().err


def test_bare_ids_fit_any_tokenizer_but_not_another_end_id(prefixes, tmp_path):
    assert notices_of(TokenizerConfig(vocab_size=257), prefixes["bytes"]) == []
    assert "end with id 256" in notices_of(TokenizerConfig(vocab_size=512), prefixes["bytes"])[0]
    ids = preprocess(
        write_jsonl(tmp_path / "a.jsonl", ["1 2 3 4 5"]), "--vocab-size", 257, "--append-eod"
    ).name
    assert notices_of(TokenizerConfig(), ids) == []
    with pytest.raises(UsageError, match="NullTokenizer with 257 ids"):
        notices_of(TokenizerConfig(vocab_size=257, null_adds_eod=True), ids)


@pytest.mark.parametrize("run_bytes", [provenance.RUN_BYTES, 16], ids=["whole", "in runs"])
def test_a_record_does_not_vouch_for_rewritten_files(tmp_path, monkeypatch, run_bytes):
    monkeypatch.setattr(provenance, "RUN_BYTES", run_bytes)
    prefix = preprocess(write_jsonl(tmp_path / "a.jsonl", [PROSE])).name
    (np.fromfile(prefix + ".bin", np.uint16) // 2).tofile(prefix + ".bin")
    with pytest.raises(UsageError, match=r"is stale.*delete that file"):
        notices_of(TokenizerConfig(), prefix)
    write_corpus(prefix, [20])  # gradslab's own writer removes the record
    assert notices_of(TokenizerConfig(), prefix) == []


def test_megatrons_datasets_have_no_record():
    assert notices_of(TokenizerConfig(vocab_size=50257), GOLDEN / "u16a") == []


def test_a_shell_pattern_names_the_record_too():
    assert notices_of(TokenizerConfig(), *sorted(STORED.parent.iterdir())) == []


def test_version_1_is_still_read(tokenizer_configs):
    assert notices_of(TokenizerConfig(), STORED) == []
    with pytest.raises(UsageError, match="tokenized by ByteTokenizer with 257 ids"):
        notices_of(tokenizer_configs["gpt2"], STORED)


def test_a_record_that_cannot_be_read_is_not_passed_over(tmp_path):
    prefix = copy(STORED, tmp_path / "copy")
    path = prefix.with_suffix(provenance.SUFFIX)
    good = path.read_text()
    path.write_bytes(good.replace("\n", "\r\n").encode("utf-8-sig"))
    assert notices_of(TokenizerConfig(), prefix) == []
    for text in (
        "",
        "[]",
        good[:50],
        good.replace("257", '"257"'),
        good.replace('"version": 1', '"version": 2'),
    ):
        path.write_text(text)
        with pytest.raises(UsageError, match="Upgrade" if '"version": 2' in text else "cannot be read"):
            notices_of(TokenizerConfig(), prefix)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(UsageError, match="not a regular file"):
        notices_of(TokenizerConfig(), prefix)
