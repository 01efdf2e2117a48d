"""The rows of Parquet and Arrow files, a batch at a time.

An Arrow file that was written as one record batch is therefore held whole.
"""

import json
from collections.abc import Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any

from gradslab.data.textfile import ReadOptions, open_input
from gradslab.errors import UsageError
from gradslab.optional import require

BATCH_BYTES = 1 << 20
BATCH_ROWS = 256
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Rows = Iterator[tuple[int, dict[str, Any]]]


def read_columnar(path: Path, kind: str, options: ReadOptions) -> Rows:
    """Each row's number, and its values in the columns that `options` names."""
    number = done = 0
    with open_input(path) as raw:
        for batch in (_parquet if kind == "parquet" else _arrow)(path, raw, options):
            batch.validate(full=True)  # damaged offsets would crash the interpreter
            for first in range(0, len(batch), BATCH_ROWS):
                yield from enumerate(batch.slice(first, BATCH_ROWS).to_pylist(), number + first + 1)
            options.progress(max(0, raw.tell() - done))
            number, done = number + len(batch), max(done, raw.tell())


def _parquet(path: Path, raw: BufferedReader, options: ReadOptions) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "Reading Parquet", "pyarrow")
    file = parquet.ParquetFile(
        raw, buffer_size=BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    check_columns(path, file.schema_arrow.names, options)
    for group in range(file.num_row_groups):
        stored = file.metadata.row_group(group)
        rows = min(BATCH_ROWS, 1 + stored.num_rows * BATCH_BYTES // max(1, stored.total_byte_size))
        yield from file.iter_batches(rows, [group], list(options.keys), use_threads=False)


def _arrow(path: Path, raw: BufferedReader, options: ReadOptions) -> Iterator[Any]:
    ipc = require("pyarrow.ipc", "Reading Arrow", "pyarrow")
    if raw.peek().startswith(b"ARROW1"):  # Feather; save_to_disk writes the stream form under the same suffix
        reader = ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        raw.seek(max(0, path.stat().st_size - len(END_OF_STREAM)))
        if raw.read() != END_OF_STREAM:  # pyarrow takes a stream that stops after any batch for a whole one
            raise EOFError("it does not end as an Arrow stream does")
        raw.seek(0)
        batches = reader = ipc.open_stream(raw)
    check_columns(path, reader.schema.names, options)
    for batch in batches:
        yield batch.select(list(options.keys))


def check_columns(path: Path, names: Sequence[str], options: ReadOptions, advice: str = "") -> None:
    for key in options.keys:
        if key not in names:
            shown = ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in names[:20])
            raise UsageError(
                f'{path} has no column "{key}" (the columns are {shown}). {options.command}--json-keys names '
                f"another column.{advice}"
            )
        if names.count(key) > 1:
            raise UsageError(f'{path} has {names.count(key)} columns named "{key}". Rename all but one.')
