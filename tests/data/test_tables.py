import csv
import gzip
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gradslab.data import IndexedDataset, delimited, sources, textfile
from gradslab.errors import UsageError
from tests.data.support import PROSE, build, everything, preprocess, texts, write_jsonl, write_table

CELLS = ["plain", "a, b; c\td | e", 'a "quote"\n\nand a break', "NA", "007", " 你好 😀 "]


def exported(cells=CELLS, delimiter=",", columns=("id", "text", "note"), **settings):
    out = io.StringIO()
    writer = csv.DictWriter(
        out, columns, extrasaction="ignore", delimiter=delimiter, lineterminator="\n", **settings
    )
    writer.writeheader()
    writer.writerows({"id": number, "text": cell, "note": "1,5"} for number, cell in enumerate(cells))
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, data, *flags):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return texts(preprocess(tmp_path / name, *flags))

    return read


SAVED_AS = {
    "clean.csv": exported(),
    "semicolons.csv": exported(delimiter=";"),
    "excel.csv": exported(delimiter=";", columns=("text", "id")).replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": exported().replace("\n", "\r"),
    "hint.csv": "sep=;\n" + exported(delimiter=";"),
    "typed header.csv": exported().replace("id,text,note", '"My\nID",Text ,Note'),
    "quoted.csv": exported(quoting=csv.QUOTE_ALL),
    "tabs.tsv": exported(delimiter="\t"),
    "unicode.tsv": exported(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "one column.csv": exported(columns=("text",)),
    "one column, bare commas.csv": exported(columns=("text",), delimiter="~"),
    "empty rows.csv": ",,\n" + exported() + ",,\n\n,,",
    "joined.csv": exported(CELLS[:2]).encode("utf-8-sig") + exported(CELLS[2:]).encode("utf-8-sig"),
    "packed.csv.gz": gzip.compress(exported().encode()),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_spreadsheet_exports_give_the_clean_result(read, name):
    assert read(name, SAVED_AS[name]) == CELLS


def test_a_table_named_as_text_is_one_document_with_a_notice(read, capsys):
    assert read("a.txt", SAVED_AS["unicode.tsv"], "--input-format", "csv") == CELLS
    assert read("a.txt", "text\nmore\n", "--input-format", "text") == ["text\nmore\n"]
    assert read("a.txt", "Some text, and more\ntext\n") == ["Some text, and more\ntext\n"]
    assert capsys.readouterr().err == ""
    for text in ("id\tbody\n1\ta\n", "text\nmore\n", "Text, image and sound\nA survey\n"):
        assert read("a.txt", text.encode("utf-16")) == [text]
        assert "start like a table's" in capsys.readouterr().err


def test_random_cells_across_blocks_come_back(read, monkeypatch):
    monkeypatch.setattr(textfile, "BLOCK_CHARACTERS", 16)
    rng = random.Random(0)
    for delimiter in ",;\t":
        cells = ["".join(rng.choices('a",;\t\n é', k=rng.randint(1, 60))) for _ in range(100)]
        assert read("a.csv", exported(cells, delimiter)) == cells


def test_a_very_long_cell(read, monkeypatch):
    cells = ["first", PROSE * 60, "last"]
    assert read("a.csv", exported(cells)) == cells
    monkeypatch.setattr(delimited, "MAX_RECORD_CHARACTERS", 1000)
    with pytest.raises(UsageError, match=r"row 3: .* over 1,000 characters"):
        read("a.csv", exported(cells))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('id,text\n1,"never closed\n2,b\n3,c\n', "row 2: a cell starts with a quote"),
        ('id,text\n1,"a\nb"\n2,"open\n3,"c"\n', "row 3: a cell starts with a quote"),
        ('id\ttext\n1\t"Well," he said\n', "row 2: .* --literal-quotes"),
        ("id,text\n\n1,a\n2,b, and c\n", "row 4: 3 cells, but the header has 2"),
        ("id,text\n1\n", "row 2: 1 cells"),
        ("id;body\n1;a\n", r'no column "text" \(the columns are "id", "body"\). --json-keys'),
        ("id, text\n1, a\n", "no space after a delimiter"),
        ("Text,TEXT\na,b\n", '2 columns named "text"'),
        ("My title\nid,text\n1,a\n", "first row must name the columns"),
        ("text,text\na,b\n", '2 columns named "text"'),
        ("id,text\n1,café\n".encode("cp1252"), "line 2: .* --encoding"),
        ("id,text\n", "is empty"),
        ("", "is empty"),
    ],
)
def test_an_ambiguous_table_is_refused(read, data, message):
    with pytest.raises(UsageError, match=message):
        read("a.csv", data)


def test_literal_quotes(read):
    data = 'id\ttext\n1\t"Well," he said\n2\t"open\n'
    assert read("a.tsv", data, "--literal-quotes") == ['"Well," he said', '"open']


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
def test_columnar_files(tmp_path, name):
    path, cells = tmp_path / name, [*CELLS, "a\r\nb"] * 100
    for kind in (pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())):
        write_table(path, id=range(len(cells)), text=pa.array(cells, kind))
        assert texts(preprocess(path)) == cells
    write_table(path, text=[["a", "b"], None], title=["c", "d"])
    assert texts(preprocess(path, "--json-keys", "title", "text", "--skip-missing-text")) == ["a", "b"]
    assert texts(IndexedDataset(tmp_path / "out" / "my_title_document")) == ["c", "d"]
    for columns, message in [
        ({"text": ["a"] * 600 + [None]}, "row 601: .* is null"),
        ({"text": [1]}, "row 1: .* holds a number"),
        ({"text": [b"a"]}, "row 1: .* holds bytes"),
        ({"body": ["a"]}, 'the columns are "body"'),
    ]:
        with pytest.raises(UsageError, match=message):
            preprocess(write_table(path, **columns))
    whole = write_table(path, text=cells).read_bytes()
    for length in (0, 20, len(whole) // 2, len(whole) - 8):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match="truncated or damaged"):
            preprocess(path)


def test_a_row_group_is_not_read_at_once(tmp_path, monkeypatch):
    rng, peak = random.Random(0), []
    table = pa.table({"text": [rng.randbytes(2000).hex() for _ in range(8000)]})
    pq.write_table(table, tmp_path / "a.parquet", write_batch_size=64)
    before = pa.total_allocated_bytes()
    monkeypatch.setattr(
        "gradslab.data.progress.ProgressBar.advance", lambda *_: peak.append(pa.total_allocated_bytes())
    )
    assert len(preprocess(tmp_path / "a.parquet")) == 8000
    assert max(peak) - before < table.nbytes / 3


@pytest.mark.parametrize("cached", [False, True])
def test_the_trainer_reads_tables_as_it_reads_json(tmp_path, monkeypatch, cached):
    def samples(path, **settings):
        return everything(build(path, split="1", vocab_size=None, **settings)[0])

    if cached:
        monkeypatch.setattr(sources, "IN_MEMORY_BYTES", 0)
    titles = [cell.upper() for cell in CELLS]
    parquet = write_table(tmp_path / "a.parquet", text=CELLS, title=titles)
    (tmp_path / "a.csv").write_bytes(SAVED_AS["excel.csv"])
    expected = samples(write_jsonl(tmp_path / "a.jsonl", CELLS))
    assert np.array_equal(samples(parquet), expected)
    assert np.array_equal(samples(tmp_path / "a.csv"), expected)
    assert np.array_equal(
        samples(parquet, text_key="title"), samples(write_jsonl(tmp_path / "b.jsonl", titles))
    )
    assert 256 in expected and 256 not in samples(parquet, append_eod=False)
