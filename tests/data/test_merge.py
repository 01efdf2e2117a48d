import subprocess
import sys
from pathlib import Path

import pytest

from gradslab.data import IndexedDataset
from gradslab.data.merge import main
from gradslab.errors import UsageError
from tests.data.support import flags_of, preprocess, write_corpus, write_jsonl

SCRIPT = Path(__file__).parents[2] / "tools" / "merge_datasets.py"


def part(folder, name, documents, *flags):
    source = write_jsonl(folder / "a.jsonl", documents)
    preprocess(source, "--append-eod", *flags)
    (folder / "parts").mkdir(exist_ok=True)
    for path in (folder / "out").iterdir():
        path.rename(folder / "parts" / (name + path.suffix))


def merge(folder, *flags):
    assert main(["--input", str(folder / "parts"), "--output-prefix", str(folder / "all"), *flags]) == 0
    return IndexedDataset(folder / "all")


def test_merged_parts_equal_the_whole(tmp_path):
    first, second = ["a", "", ["b", "c"]], ["", "de", ""]
    part(tmp_path, "2", second)
    part(tmp_path, "1", first)
    command = [sys.executable, SCRIPT, "--input", tmp_path / "parts", "--output-prefix", tmp_path / "all"]
    assert "6 documents, 8 tokens" in subprocess.check_output(command, text=True, timeout=60)
    whole = preprocess(write_jsonl(tmp_path / "a.jsonl", first + second), "--append-eod").name
    for suffix in (".bin", ".idx", ".tokenizer"):
        assert (tmp_path / f"all{suffix}").read_bytes() == Path(whole + suffix).read_bytes()


def test_modes_are_kept_and_never_dropped(tmp_path):
    for name, modes in (("a", b"\1\2"), ("b", b"\3\4")):
        with open(write_corpus(tmp_path / "parts" / name, [3, 4]) + ".idx", "ab") as index:
            index.write(modes)
    with pytest.raises(UsageError, match="Add --multimodal"):
        merge(tmp_path)
    assert merge(tmp_path, "--multimodal").modes.tolist() == [1, 2, 3, 4]
    assert not (tmp_path / "all.tokenizer").exists()


def test_parts_that_do_not_belong_together(tmp_path, tokenizer_configs, capsys):
    with pytest.raises(UsageError, match="Cannot read the folder"):
        merge(tmp_path)
    part(tmp_path, "a", ["a"])
    part(tmp_path, "b", ["b"], *flags_of(tokenizer_configs["gpt2"]))
    with pytest.raises(UsageError, match="b by another tokenizer"):
        merge(tmp_path)
    with pytest.raises(UsageError, match="is one of the datasets"):
        merge(tmp_path, "--output-prefix", str(tmp_path / "parts" / "a"))
    (tmp_path / "parts" / "b.tokenizer").unlink()
    assert len(merge(tmp_path)) == 2
    assert "b does not record its tokenizer" in capsys.readouterr().err
    write_corpus(tmp_path / "parts" / "c", [3])
    with pytest.raises(UsageError, match="c holds int32"):
        merge(tmp_path)
    (tmp_path / "parts" / "c.bin").unlink()
    with pytest.raises(UsageError, match=r"c\.bin is missing"):
        merge(tmp_path)
