import json
import os

import pytest

from gradslab.errors import UsageError
from tests.data.support import build, everything, preprocess, texts, write_jsonl, write_table

CARD = "---\nlicense: mit\n---\n# A data set\n"


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        """A list is a data file's documents, and a string is a file's contents."""
        for name, contents in files.items():
            path = tmp_path / "in" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(contents, str):
                path.write_text(contents)
            elif path.suffix in (".json", ".jsonl"):
                write_jsonl(path, contents)
            else:
                write_table(path, text=contents)
        return tmp_path / "in"

    return folder


def saved(*shards, under=""):
    """What save_to_disk writes, after a map() has left its cache there."""
    names = [f"data-{number:05}-of-{len(shards):05}.arrow" for number in range(len(shards))]
    files = {
        "state.json": json.dumps({"_data_files": [{"filename": name} for name in names], "_split": None}),
        "dataset_info.json": '{"features": {}}',
        "cache-0123456789abcdef.arrow": ["cached"],
        "data-00000-of-00009.arrow": ["from an earlier save"],
        **dict(zip(names, shards, strict=True)),
    }
    return {under + name: contents for name, contents in files.items()}


HUB = {"README.md": CARD, ".gitattributes": "*", "dataset_infos.json": "{}", "LICENSE.txt": "MIT"}
LAYOUTS = {
    "parquet": {**HUB, "data/0.parquet": ["a\n"], "data/1.parquet": ["b\n"], "stats.json": "{}", "x.md": "x"},
    "json": {**HUB, "0.json": ["a\n"], "1.json": ["b\n"], "DATASHEET.md": "notes"},
    "downloaded": {"README.md": "card", "a.txt": "a", "b.txt": "b", ".cache/huggingface/x.json": "{}"},
    "cloned": {"README.md": "card", "a.txt": "a", "b.txt": "b", ".gitattributes": "*.parquet filter=lfs"},
    "csv": {**HUB, "all.csv": 'text\n"a\n"\n"b\n"\n', "notes.txt": "notes"},
    "text": {**HUB, "a.txt": "a", "b.txt": "b"},
    "twice": {"all.jsonl": ["a\n", "b\n"], "all.parquet": ["a\n", "b\n"], "all.csv": "text\na\n"},
    "texts with an index": {"a.txt": "a", "b.txt": "b", "index.csv": "file,year\na.txt,1900\n"},
    "texts with a README": {"README.md": "a", "b.md": "b"},
    "articles": {"night train.txt": "a", "other.txt": "", "the test.txt": "b"},
    "topics": {"dev_blog.jsonl": ["a\n"], "news.jsonl": [], "test_prep.jsonl": ["b\n"]},
    "saved": saved(["a\n"], ["b\n"]),
    "saved splits": {
        "dataset_dict.json": '{"splits": ["train", "holdout"]}',
        **saved(["a\n"], ["b\n"], under="train/"),
        **saved(["held out"], under="holdout/"),
    },
    "split folders": {"train/0.jsonl": ["a\n", "b\n"], "dev/0.jsonl": ["held out"]},
    "split texts": {
        "README.txt": "card",
        "wiki.train.1.txt": "a",
        "wiki.train.2.txt": "b",
        "wiki.test.txt": "c",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_gives_its_data_and_nothing_else(folder, layout):
    assert texts(preprocess(folder(LAYOUTS[layout]))) == ["a\n", "b\n"]


def test_what_is_left_out_is_named(folder, capsys):
    source = folder({"b.txt": "b", "a/z.jsonl": ["z"], "README.md": "card", "x.png": "\0", ".git/c.txt": "c"})
    (source / "a" / "loop").symlink_to(source)
    assert texts(preprocess(source)) == ["z", "b\n"]
    assert "left out 2 of 4 files by name, such as README.md, x.png" in capsys.readouterr().err
    assert texts(preprocess(source / "*.txt")) == ["b\n"]


def test_splits_are_never_merged_without_a_word(folder, capsys):
    letters = {"train": "a", "validation": "b", "test": "c"}
    source = folder({f"{name}-00000-of-00001.parquet": [letter * 50] for name, letter in letters.items()})
    assert texts(preprocess(source)) == ["a" * 50]
    assert "has the splits test, train, validation. Only train is read" in capsys.readouterr().err
    assert len(preprocess(source / "*.parquet")) == 3
    assert "different splits, but are read as one corpus" in capsys.readouterr().err
    notices = []
    assert set(everything(build(source, split="1", vocab_size=None, notices=notices)[0]).flat) <= {97, 256}
    assert "Only train is read" in notices[-1]
    paths = {f"{name}_data_path": (str(source),) for name in ("train", "valid", "test")}
    assert [everything(each).min() for each in build(vocab_size=None, **paths)] == [97, 98, 99]
    (source / "train-00000-of-00001.parquet").unlink()
    with pytest.raises(UsageError, match="has the splits test, validation, and no train"):
        preprocess(source)


def test_an_incomplete_download_is_refused(folder):
    with pytest.raises(UsageError, match="has no data in"):
        preprocess(folder(HUB))
    with pytest.raises(UsageError, match="git lfs pull"):
        preprocess(folder({"train.parquet": "version https://git-lfs.github.com/spec/v1\n"}))
    source = folder(saved(["a"], ["b"]))
    (source / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UsageError, match=r"data-00001-of-00002\.arrow is missing"):
        preprocess(source)


@pytest.mark.timeout(60)
def test_odd_paths_are_refused(folder, tmp_path):
    source = folder({"a.txt": "a"})
    for name in ("up", "again"):
        (source / name).symlink_to(source)
    with pytest.raises(UsageError, match="links to a folder above it"):
        preprocess(tmp_path / "x", "--input", source / "**" / "*.txt")
    for name in ("pipe.jsonl", "data.idx", "data.bin"):
        os.mkfifo(source / name)
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for path in (source, source / "pipe.jsonl", source / "data", tmp_path / "loop", tmp_path / ("x" * 5000)):
        with pytest.raises(UsageError):
            preprocess(tmp_path / "x", "--input", path)
        with pytest.raises(UsageError, match=r"not a regular file|there is no"):
            build(path, vocab_size=None)
