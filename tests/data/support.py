import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from gradslab.data import (
    DataConfig,
    IndexedDataset,
    IndexedWriter,
    TokenizerConfig,
    build_datasets,
    build_tokenizer,
)
from gradslab.data.preprocess import main

GOLDEN = Path(__file__).parent / "golden"
CASES = json.loads((GOLDEN / "cases.json").read_text())
PROSE = "".join(topics[name] for name in sorted(topics))[:60_000].rstrip() + "\n"


def cases(kind):
    return [name for name, case in CASES.items() if case["kind"] == kind]


def write_corpus(prefix, lengths, first_id=0):
    """Ids count up through the corpus, so each tells where it came from."""
    with IndexedWriter(prefix, np.int32) as writer:
        for ids in np.split(first_id + np.arange(sum(lengths)), np.cumsum(lengths)[:-1]):
            writer.add_document(ids)
    return str(prefix)


def build(*data_path, requested=(10, 2, 2), vocab_size=1 << 20, notices=None, **settings):
    config = DataConfig(data_path=tuple(map(str, data_path)), **{"seq_length": 8, "seed": 1, **settings})
    tokenizer = build_tokenizer(TokenizerConfig(vocab_size=vocab_size))
    return build_datasets(config, tokenizer, requested, ([] if notices is None else notices).append)


def everything(samples):
    return samples.batch(range(len(samples)))


def preprocess(source, *flags):
    """Runs the command, and opens the dataset of the field "text"."""
    prefix = Path(source).parent / "out" / "my"
    assert main(["--input", str(source), "--output-prefix", str(prefix), *map(str, flags)]) == 0
    return IndexedDataset(f"{prefix}_text_document")


def sequences(dataset):
    return [dataset[number].tolist() for number in range(len(dataset))]


def texts(dataset):
    return [bytes(ids).decode() for ids in sequences(dataset)]


def write_jsonl(path, values):
    path.write_text("".join(json.dumps({"text": value}) + "\n" for value in values))
    return path


def write_table(path, **columns):
    """Parquet, Feather, or the Arrow stream that save_to_disk writes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=300)
    else:
        with (pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream)(
            path, table.schema
        ) as file:
            file.write_table(table, 300)
    return path


def flags_of(config):
    given = {
        "--tokenizer-type": config.type,
        "--vocab-file": config.vocab_file,
        "--merge-file": config.merge_file,
        "--tokenizer-model": config.model,
    }
    return [word for flag, value in given.items() if value for word in (flag, value)]
