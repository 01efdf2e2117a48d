import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gradslab.data import IndexedDataset, build_tokenizer, encoding, progress
from gradslab.errors import UsageError
from tests.data.support import (
    CASES,
    GOLDEN,
    PROSE,
    cases,
    flags_of,
    preprocess,
    sequences,
    texts,
    write_jsonl,
)
from tests.ranks import run_ranks

SCRIPT = Path(__file__).parents[2] / "tools" / "preprocess_data.py"


@pytest.mark.parametrize("name", cases("corpus"))
def test_the_files_are_megatrons(name, tmp_path):
    golden = IndexedDataset(GOLDEN / name)
    rows = sequences(golden)
    documents = [rows[start:stop] for start, stop in itertools.pairwise(golden.document_boundaries)]
    eod = CASES[name]["last_sequence"][-1]
    source = write_jsonl(
        tmp_path / "a.json", [[" ".join(map(str, row)) for row in each] for each in documents]
    )
    flags = ["--tokenizer-type", "NullTokenizer", "--vocab-size", eod, "--null-adds-eod"]
    prefix = preprocess(source, *flags).name
    for suffix in (".bin", ".idx"):
        assert Path(prefix + suffix).read_bytes() == (GOLDEN / (name + suffix)).read_bytes()


def test_empty_texts_add_a_boundary_and_no_sequence(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", ["a", "", None, ["b", "", "c", ""], []])
    dataset = preprocess(source, "--append-eod", "--skip-missing-text")
    assert sequences(dataset) == [[97, 256], [98], [99, 256]]
    assert dataset.document_boundaries.tolist() == [0, 1, 1, 1, 3, 3]
    assert "5 documents (3 without text)" in capsys.readouterr().out


def test_several_keys(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "body", "title": "head"}))
    assert texts(preprocess(tmp_path / "a.jsonl", "--json-keys", "title", "text")) == ["body"]
    assert texts(IndexedDataset(tmp_path / "out" / "my_title_document")) == ["head"]


def test_partitions_order_the_records_as_in_megatron(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", "abcde")
    assert texts(preprocess(source, "--partitions", 2)) == list("acebd")
    assert texts(preprocess(source, "--partitions", 2, "--keep-sequential-samples")) == list("abcde")


@pytest.mark.parametrize("kind", ["bytes", "gpt2", "framed", "llama", "unigram"])
def test_a_long_text_in_pieces_gives_the_ids_of_the_whole(kind, tokenizer_configs, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 50)
    monkeypatch.setattr(encoding, "SEARCH_CHARACTERS", 500)
    # A run of characters that the unigram model lacks is one unknown token, and a cut would make it two.
    text = PROSE if kind == "unigram" else PROSE + "没有空格的句子。" * 200 + "\n"
    (tmp_path / "book.txt").write_text(text, "utf-8")
    config = tokenizer_configs[kind]
    assert sequences(preprocess(tmp_path / "book.txt", *flags_of(config))) == [
        build_tokenizer(config).encode(text)
    ]


@pytest.mark.parametrize("kind", ["framed", "llama"])
def test_workers_keep_the_order(kind, tokenizer_configs, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 2000)
    documents = PROSE.split("\n\n")
    source, config = write_jsonl(tmp_path / "a.jsonl", documents), tokenizer_configs[kind]
    found = sequences(preprocess(source, "--workers", 3, *flags_of(config)))
    assert found == build_tokenizer(config).encode_batch(documents)


def test_an_error_in_a_worker_names_the_line_and_keeps_the_old_output(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_PIECES", 10)
    flags = ["--vocab-size", 10, "--workers", 2]
    prefix = preprocess(write_jsonl(tmp_path / "a.jsonl", ["4 2"]), *flags).name
    with pytest.raises(UsageError, match=r"a\.jsonl, line 56: Token id 10 is outside"):
        preprocess(write_jsonl(tmp_path / "a.jsonl", ["1"] * 55 + ["10"] + ["1"] * 50), *flags)
    assert sequences(IndexedDataset(prefix)) == [[4, 2]]
    assert len(list((tmp_path / "out").iterdir())) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--apend-eod"], "Did you mean --append-eod"),
        (["--workers", "0"], "above 0"),
        (["--workers", "1000000"], "too large"),
        (["--partitions", "1000000000"], "too large"),
        (["--encoding", "rot13"], "not an encoding"),
        (["--dataset-impl", "lazy"], "mmap"),
        (["--split-sentences"], "Remove --split-sentences"),
        (["--handler-name", "GeneralInstructionHandler"], "GeneralPretrainHandler"),
        (["--input", "nowhere.jsonl"], "There is no nowhere.jsonl"),
        (["--output-prefix", f"{__file__}/x"], "a file, not a folder"),
        (["--output-prefix", "x" * 250], "Cannot write .* too long"),
    ],
)
def test_wrong_flags(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        preprocess(write_jsonl(tmp_path / "a.jsonl", ["a"]), *flags)


def preprocess_onto_a_full_disk(source):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(UsageError, match=r"Cannot write .*File too large"):
        preprocess(source)


def test_a_full_disk_leaves_nothing(tmp_path):
    run_ranks(1, preprocess_onto_a_full_disk, write_jsonl(tmp_path / "a.jsonl", [PROSE]))
    assert list((tmp_path / "out").iterdir()) == []


def test_a_log_gets_progress_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    preprocess(write_jsonl(tmp_path / "a.jsonl", [PROSE] * 33))
    assert "Read 2 of 2 MB" in capsys.readouterr().err


def test_flags_without_effect_get_one_notice(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])
    assert texts(preprocess(source, "--streaming", "--log-interval", 10, "--dataset-impl", "mmap")) == ["a"]
    assert capsys.readouterr().err == "Without effect here: --log-interval --streaming\n"


@pytest.mark.parametrize("victim", ["terminated", "killed", "worker killed"])
def test_a_stopped_run_leaves_no_dataset_and_no_process(tmp_path, victim):
    source = write_jsonl(tmp_path / "a.jsonl", ["1 2 3 " * 10_000] * 5)
    (tmp_path / "tmp").mkdir()
    environment = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    command = [
        SCRIPT,
        "--output-prefix",
        tmp_path / "out" / "my",
        "--workers=2",
        "--vocab-size=10",
        "--input",
        *[source] * 5000,
    ]
    with subprocess.Popen(
        [sys.executable, *command], stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            deadline = time.monotonic() + 60
            while not any(path.stat().st_size > 1 << 20 for path in tmp_path.glob("out/.*")):
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.01)
            children = psutil.Process(process.pid).children()
            if victim == "worker killed":
                next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
            else:
                process.send_signal(signal.SIGTERM if victim == "terminated" else signal.SIGKILL)
            errors = process.communicate(timeout=20)[1]  # returns once every worker has closed the pipe
        finally:
            process.kill()
    assert process.returncode == {"terminated": 130, "killed": -9, "worker killed": 1}[victim]
    assert "Traceback" not in errors
    assert list((tmp_path / "tmp").iterdir()) == []
    left = [path.name for path in (tmp_path / "out").iterdir()]
    assert all(name.endswith(".partial") for name in left) if victim == "killed" else left == []
