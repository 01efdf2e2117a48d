import itertools
import random
import struct

import numpy as np
import pytest

from gradslab.data import IndexedDataset, IndexedWriter, writer
from gradslab.data.indexed import HEADER, MAGIC
from gradslab.errors import UsageError
from tests.data.support import CASES, GOLDEN, build, cases, sequences, write_corpus


@pytest.mark.parametrize("name", cases("corpus"))
def test_megatrons_files_are_read_and_rewritten_byte_for_byte(name, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_BYTES", 64)
    case, dataset = CASES[name], IndexedDataset(GOLDEN / name)
    assert (len(dataset), dataset.tokens) == (case["num_sequences"], case["num_tokens"])
    assert sequences(dataset)[-1] == case["last_sequence"]
    with IndexedWriter(tmp_path / name, case["dtype"]) as out:
        for start, stop in itertools.pairwise(dataset.document_boundaries):
            out.add_document(*sequences(dataset)[start:stop])
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{name}.bin", f"{name}.idx"]
    for path in tmp_path.iterdir():
        assert path.read_bytes() == (GOLDEN / path.name).read_bytes()


def write_index(prefix, lengths, code=8, itemsize=2):
    lengths = np.array(lengths, "<i8")
    header = HEADER.pack(MAGIC, 1, code, len(lengths), len(lengths) + 1)
    parts = (lengths.astype("<i4"), (lengths.cumsum() - lengths) * itemsize, np.arange(len(lengths) + 1))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(part.tobytes() for part in parts))


def test_offsets_past_2_to_the_32(tmp_path):
    lengths = [2**31 - 1, 2**31 - 1, 2**20, 9]
    write_index(tmp_path / "sparse", lengths)
    with open(tmp_path / "sparse.bin", "wb") as file:
        file.seek(2 * (sum(lengths) - 9))
        file.write(np.arange(1, 10, dtype="<u2").tobytes())
    assert IndexedDataset(tmp_path / "sparse")[3].tolist() == list(range(1, 10))
    train, _, _ = build(tmp_path / "sparse", split="1", seq_length=2**16, seed=5)
    documents = np.arange(4)
    order = np.random.RandomState(5)
    order.shuffle(documents)
    windows = np.arange(len(train))
    order.shuffle(windows)
    position = sum(lengths[number] for number in documents[: documents.tolist().index(3)])
    assert position > 2**32
    window, offset = divmod(position, 2**16)
    sample = train[windows.tolist().index(window)]
    assert np.flatnonzero(sample)[0] == offset
    assert sample[offset : offset + 2].tolist() == [1, 2]


def test_the_writer_computes_offsets_past_2_to_the_32(tmp_path):
    with IndexedWriter(tmp_path / "big", np.int32) as out:
        for _ in range(3):
            out._open_tokens = 2**31 - 1  # as if written, without the gigabytes
            out.end_document()
    offsets = struct.unpack_from("<3q", (tmp_path / "big.idx").read_bytes(), HEADER.size + 12)
    assert offsets == (0, 4 * (2**31 - 1), 8 * (2**31 - 1))


def patch(offset, data):
    return lambda old: old[:offset] + data + old[offset + len(data) :]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda old: old[:-1], "bin is truncated"),
        (".bin", lambda old: b"", "bin is truncated"),
        (".idx", lambda old: b"", "less than a header"),
        (".idx", lambda old: old[:-8], "the file has"),
        (".idx", patch(0, b"TNTIDX\0\0"), "old lazy/cached format"),
        (".idx", patch(0, b"<html>"), "does not start with MMIDIDX"),
        (".idx", patch(0, b"version https://git-lfs"), "git lfs pull"),
        (".idx", patch(9, b"\2"), "version is 2"),
        (".idx", patch(17, b"\6"), "floating-point"),
        (".idx", patch(18, b"\xff" * 8), "18,446,744,073,709,551,615 sequences"),
        (".idx", patch(34, b"\xff" * 4), "sequence 0 has length -1"),
        (".idx", patch(34, b"\4"), "sequence 1 starts at byte 20"),
        (".idx", patch(34 + 36 + 8, b"\7"), "boundaries"),
    ],
)
def test_damage_is_named(tmp_path, suffix, change, message):
    prefix = write_corpus(tmp_path / "data", [5, 6, 7])
    path = tmp_path / f"data{suffix}"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UsageError, match=message):
        IndexedDataset(prefix)


def test_a_mutated_index_is_refused_or_harmless(tmp_path):
    prefix = write_corpus(tmp_path / "data", [5, 9, 1, 7, 3])
    clean, expected = (tmp_path / "data.idx").read_bytes(), sequences(IndexedDataset(prefix))
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(clean)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(len(data))
            new = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 4, b"\0" * 8, b"\x80", b"\1"])
            data[at : at + rng.choice([len(new), len(new), len(new), 0, 12])] = new
        (tmp_path / "data.idx").write_bytes(data)
        try:
            dataset = IndexedDataset(prefix)
        except UsageError:
            refused += 1
        else:
            assert sequences(dataset) == expected or dataset.warning
    assert 2000 < refused < 3000


def test_the_append_eod_defect_of_23_06_gives_a_warning(tmp_path):
    write_index(tmp_path / "old", [3, 2, 3])
    np.array([1, 2, 3, 99, 4, 5, 99, 6, 7, 8, 99], "<u2").tofile(tmp_path / "old.bin")
    assert sequences(IndexedDataset(tmp_path / "old")) == [[1, 2, 3], [99, 4], [5, 99, 6]]
    notices = []
    build(tmp_path / "old", split="1", notices=notices)
    assert "23.06" in notices[0]


def test_a_failed_write_leaves_the_old_dataset(tmp_path, monkeypatch):
    prefix = write_corpus(tmp_path / "data", [2])
    monkeypatch.setattr(writer, "MAX_SEQUENCE_TOKENS", 3)
    for ids, message in (([1, 2, 3, 4], "more than 3 tokens"), ([70_000], "do not fit uint16")):
        with pytest.raises(UsageError, match=message), IndexedWriter(prefix, np.uint16) as out:
            out.add_document([7])
            out.add_document(ids)
    assert sequences(IndexedDataset(prefix)) == [[0, 1]]
    assert len(list(tmp_path.iterdir())) == 2


def test_the_dtype_changes_at_65500():
    assert (writer.dtype_for(65499), writer.dtype_for(65500)) == (np.uint16, np.int32)
