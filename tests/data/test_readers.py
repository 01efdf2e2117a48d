import bz2
import gzip
import json
import lzma
import random
import re
import sys

import pytest
import zstandard

from gradslab.data import records, textfile
from gradslab.errors import UsageError
from tests.data.support import PROSE, preprocess, texts

DOCUMENTS = ["plain", "你好，世界。\u2028second line", 'a "quote"\r\n\ttab 😀']  # noqa: RUF001
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
TEXT = "第一章 café\n\n  indented 😀\nlast\n"
SAVED_AS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "final blank lines": lambda text: (text + "\n  \n\n\n\n\n\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "joined files": lambda text: b"".join(
        (line + "\n").encode("utf-8-sig") for line in text.split("\n")[:-1]
    ),
    "gz": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "bz2": lambda text: bz2.compress(text.encode()),
    "zst frames": lambda text: zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode()),
}


@pytest.fixture(params=[textfile.BLOCK_CHARACTERS, 5], ids=["whole", "in small blocks"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "BLOCK_CHARACTERS", request.param)

    def read(name, data, *flags):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return texts(preprocess(tmp_path / name, *flags))

    return read


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(read, form):
    assert read("a.jsonl", SAVED_AS[form](LINES)) == DOCUMENTS
    assert read("a.txt", SAVED_AS[form](TEXT)) == [TEXT]


def test_compression_is_known_by_the_contents(read):
    assert read("a.txt.gz", lzma.compress(TEXT.encode())) == read("a.txt.gz", TEXT) == [TEXT]
    skippable_frame = b"P*M\x18\4\0\0\0size"
    assert read("a.txt.zst", skippable_frame + zstandard.compress(TEXT.encode())) == [TEXT]


def test_other_layouts_of_json(read):
    objects = [{"text": text} for text in DOCUMENTS]
    assert read("a.json", json.dumps(objects)) == DOCUMENTS
    assert read("a.json", json.dumps(objects, indent=2)) == DOCUMENTS
    assert read("a.json", "".join(json.dumps(each, indent=2) for each in objects)) == DOCUMENTS
    assert read("a.jsonl", "\n \n" + LINES.replace("}\n", "}  \n\n")) == DOCUMENTS
    assert read("a.jsonl", LINES.replace("}\n", "}") + LINES) == DOCUMENTS * 2
    odd = [each | {"score": float("nan"), "title": "cut \ud83d", "id": 10**30} for each in objects]
    for layout in (json.dumps(odd), json.dumps(odd, indent=1), "\n".join(map(json.dumps, odd))):
        assert read("a.json", layout) == DOCUMENTS
    assert read("a.json", "[\n" + LINES.replace("}\n", "},\n") + "]") == DOCUMENTS
    assert read("a.json", json.dumps(objects) + "\n" + LINES) == DOCUMENTS * 2
    assert read("a.json", json.dumps([{"text": "\\ud83d"}])) == ["\\ud83d"]


def test_a_named_encoding(read):
    assert read("a.jsonl", LINES.encode("gb18030"), "--encoding", "gb18030") == DOCUMENTS
    assert read("a.txt", TEXT.encode("utf-16-le"), "--encoding", "utf-16-le") == [TEXT]
    assert read("a.txt", TEXT.encode("utf-8-sig"), "--encoding", "gbk") == [TEXT]
    with pytest.raises(UsageError, match="would garble"):
        read("a.txt", "你好世界", "--encoding", "gbk")


GOOD = '{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "a.txt",
            "one\r\ntwo\r\n中文\r\n".encode("gbk"),
            "a.txt, line 3: not UTF-8 text.*gb18030",
        ),
        ("a.txt", "one\ncafé au lait\n".encode("cp1252"), "line 2: not UTF-8 text.*cp1252"),
        ("a.txt", "one\n中文".encode()[:-1], "line 2: not UTF-8 text"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: not UTF-16 text"),
        ("a.txt", "no mark".encode("utf-16-be"), "line 1: .* --encoding, .*utf-16-le"),
        ("a.txt", b"PK\3\4\x14\0", "Unpack an archive"),
        ("a.txt", "{\\rtf1 text}", "rich text"),
        ("a.jsonl.gz", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt", "", "is empty"),
        ("a.txt", " \n\n", "is empty"),
        ("a.jsonl", GOOD + '\n{"text": null}\n', 'line 3: the field "text" is null.*--skip-missing-text'),
        ("a.jsonl", GOOD + '{"body": "x"}\n', r'line 2: .* missing \(the fields are "body"\).*--json-keys'),
        ("a.jsonl", GOOD + '{"text": 5}\n', "line 2: .* holds a number"),
        ("a.jsonl", GOOD + '{"text": [{"role": "user"}]}\n', "line 2: .* holds an object"),
        ("a.jsonl", GOOD + '{"text": "a", "text": "b"}\n', "line 2: .* given twice"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}\n', "line 2: .* surrogate"),
        ("a.jsonl", GOOD + '"bare"\n', "line 2: the record is a string"),
        ("a.jsonl", GOOD + '{"text": "cut', "line 2: not valid JSON .* inside a string"),
        ("a.jsonl", GOOD + '{"text": "x"\n' + GOOD, "line 2: not valid JSON .* on line 3"),
        ("a.jsonl", GOOD + "{'text': 'x'}\n", "line 2: not valid JSON .*{'text'"),
        ("a.jsonl", GOOD + '{"text": "a raw\nbreak"}\n', "line 2: not valid JSON"),
        ("a.json", '[\n{"text": "\\ud83d x"}]', "line 2: .* surrogate"),
        ("a.json", '[\n{"text": "\\udc3d x"}]', "line 2: .* surrogate"),
        ("a.json", '[\n{"text": "a",\n"text": "b"}]', "line 2: .* given twice"),
        ("a.json", "[\n" + GOOD + ",\n", "line 3: .* cut short"),
        ("a.json", GOOD + "," + GOOD + "]", "line 3: .* cut short"),
        pytest.param("a.json", '{"a":' + "[" * 100_000, "line 1: nested too deeply", id="nested"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(read, name, data, message):
    with pytest.raises(UsageError, match=message):
        read(name, data)


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, bz2.compress, zstandard.compress])
def test_a_truncated_archive_is_never_taken_for_a_shorter_text(tmp_path, compress):
    data = compress(PROSE.encode() * 6)
    for length in (12, len(data) // 2, len(data) - 1):
        (tmp_path / "a.txt.z").write_bytes(data[:length])
        with pytest.raises(UsageError, match="truncated or damaged"):
            preprocess(tmp_path / "a.txt.z")


def test_mutated_json_lines_give_pythons_reading_or_a_message(tmp_path):
    rng, path, accepted = random.Random(0), tmp_path / "a.jsonl", 0
    for _ in range(300):
        data = bytearray(LINES.encode())
        data[rng.randrange(len(data))] = rng.choice(b'{}[]",:\\ \0\xffx')
        path.write_bytes(data)
        try:
            found = texts(preprocess(path))
        except UsageError as error:
            assert re.search(r"a\.jsonl, line \d", str(error))
        else:
            accepted += 1
            lines = re.findall(rb'\{ ?"[^\n]*?" ?\} ?(?=\n|$|\{)', bytes(data))
            assert found == [json.loads(line)["text"] for line in lines]
    assert 30 < accepted < 270


def test_an_array_that_is_cut_anywhere_is_refused(read):
    array = json.dumps([{"text": "a]", "n": [1.5, None]}, {"text": "\u00e9"}], indent=1)
    for length in range(1, len(array)):
        with pytest.raises(UsageError, match=r"not valid JSON|cut short"):
            read("a.json", array[:length])


def test_the_limit_on_a_record(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100)
    assert read("a.json", json.dumps([{"text": "x" * 80}] * 5)) == ["x" * 80] * 5
    with pytest.raises(UsageError, match="line 2: a record has more than 100 characters"):
        read("a.jsonl", GOOD + json.dumps({"text": "x" * 2 * textfile.BLOCK_CHARACTERS + "x" * 100}))


def test_json_is_known_by_its_look_too(tmp_path):
    (tmp_path / "shard-00").write_text(GOOD)
    assert texts(preprocess(tmp_path / "shard-00")) == ["fine"]
    assert texts(preprocess(tmp_path / "shard-00", "--input-format", "text")) == [GOOD]
    (tmp_path / "play.txt").write_text("[Enter Hamlet]\n")
    assert texts(preprocess(tmp_path / "play.txt")) == ["[Enter Hamlet]\n"]


def test_plain_files_need_no_library_and_others_name_theirs(read, monkeypatch):
    for module in ("xopen", "charset_normalizer.utils", "pyarrow.csv"):
        monkeypatch.setitem(sys.modules, module, None)
    assert read("a.txt", TEXT.encode("utf-8-sig")) == [TEXT]
    assert read("a.jsonl", LINES) == DOCUMENTS
    assert read("a.json", f"[{GOOD}]") == ["fine"]
    for name, data, package in [
        ("a.txt.zst", zstandard.compress(b"text"), "xopen"),
        ("a.csv", "text\na\n", "pyarrow"),
    ]:
        with pytest.raises(UsageError, match=f"pip install {package}"):
            read(name, data)
