"""The rows of CSV and TSV files, as spreadsheets and scripts write them."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from gradslab.data.columnar import Rows, check_columns
from gradslab.data.textfile import MAX_RECORD_CHARACTERS, ReadOptions
from gradslab.errors import UsageError
from gradslab.optional import require

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # with one column, a spreadsheet quotes its own delimiter and leaves the others bare
BEFORE_HEADER = re.compile(r"(?:sep=.\n)?(?:[,;\t ]*\n)*")


def read_delimited(path: Path, head: str, rest: Iterable[str], options: ReadOptions) -> Rows:
    """Each row's number as a spreadsheet shows it, and its cells in the columns that `options` names."""
    if not head.strip():
        return
    delimiter, names, header = _header(head, options)
    advice = (
        f" The first row must name the columns, with no space after a delimiter. "
        f"For plain text, use {options.command}--input-format text."
    )
    check_columns(path, names, options, advice)
    skipped = BEFORE_HEADER.match(head)[0]  # type: ignore[index]
    number = skipped.count("\n") + 1
    blocks = chain([head[len(skipped) + len(header) :]], rest)
    for rows in _whole_rows(path, blocks, number, delimiter, options):
        # Spreadsheets leave empty rows, and joining files repeats the header.
        kept = {
            at: row
            for at, row in enumerate(rows, number + 1)
            if row.strip(delimiter + " \n") and (row != header or len(names) == 1)
        }
        number += len(rows)
        table, uneven = _parse(header + "".join(kept.values()), delimiter, options, names)
        if uneven:
            raise UsageError(
                f"{path}, row {list(kept)[uneven[0].number - 2]}: {uneven[0].actual_columns} cells, but the "
                f"header has {len(names)}, in {uneven[0].text[:60]!r}. Put quotes around a cell that holds "
                f"{delimiter!r} or a line break, and fill up short rows."
            )
        yield from zip(kept, table.to_pylist(), strict=True)


def has_columns(head: str, options: ReadOptions) -> bool:
    return set(options.keys) <= set(_header(head, options)[1])


def _header(head: str, options: ReadOptions) -> tuple[str, list[str], str]:
    """The delimiter, the names and the first row. The delimiter is the one that gives the wanted columns."""
    start = BEFORE_HEADER.match(head).end()  # type: ignore[union-attr]
    readings = [
        (delimiter, _respelled(_parse(row[0], delimiter, options)[0].column_names, options.keys), row[0])
        for delimiter in NO_DELIMITER + DELIMITERS
        if (row := _row_pattern(delimiter, options).match(head, start))
    ]
    unreadable = NO_DELIMITER, [head[start:].partition("\n")[0]], ""
    return max(
        readings, key=lambda each: (set(options.keys) <= set(each[1]), len(each[1])), default=unreadable
    )


def _respelled(names: list[str], keys: tuple[str, ...]) -> list[str]:
    """People type "Text " for "text". A leading space stays, since the cells below would have one too."""
    absent = {key.casefold(): key for key in keys if key not in names}
    return [name if name in keys else absent.get(name.rstrip().casefold(), name) for name in names]


def _row_pattern(delimiter: str, options: ReadOptions) -> re.Pattern[str]:
    cell = rf'(?:"[^"]*(?:""[^"]*)*"|[^"{delimiter}\n][^{delimiter}\n]*|)'
    return re.compile(r".*\n" if options.literal_quotes else rf"{cell}(?:[{delimiter}]{cell})*\n")


def _whole_rows(
    path: Path, blocks: Iterable[str], number: int, delimiter: str, options: ReadOptions
) -> Iterator[list[str]]:
    """pyarrow cannot take a row that is longer than its block, and lets a stray quote swallow other rows."""
    match, held, unmatched = _row_pattern(delimiter, options).match, "", 0
    for block in chain(blocks, [None]):
        held += block or ""
        if block is None or len(held) > min(2 * unmatched, MAX_RECORD_CHARACTERS):  # linear for a long cell
            rows, start = [], 0
            while row := match(held, start):
                rows.append(row[0])
                start = row.end()
            yield rows
            number, held, unmatched = number + len(rows), held[start:], len(held) - start
            if unmatched > MAX_RECORD_CHARACTERS:
                break
    if held:
        long = f", or the row has over {MAX_RECORD_CHARACTERS:,} characters" * (block is not None)
        raise UsageError(
            f"{path}, row {number + 1}: a cell starts with a quote and does not end with one{long}, in "
            f"{held[:60]!r}. Put quotes around the cell and double those inside it. If the file's quotes "
            f"are all part of the text, use {options.command}--literal-quotes."
        )


def _parse(
    text: str, delimiter: str, options: ReadOptions, names: list[str] | None = None
) -> tuple[Any, list]:
    """A table, and the rows with too many or too few cells. With `names`, only the wanted columns."""
    csv = require("pyarrow.csv", "Reading CSV and TSV", "pyarrow")
    data, uneven = text.encode(), []
    keys = options.keys if names else ()

    def set_aside(row: Any) -> str:
        uneven.append(row)
        return "skip"

    table = csv.read_csv(
        require("pyarrow", "Reading CSV and TSV").BufferReader(data),
        csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=names, skip_rows_after_names=bool(names)
        ),
        csv.ParseOptions(
            delimiter=delimiter,
            quote_char=False if options.literal_quotes else '"',
            newlines_in_values=True,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(include_columns=keys, column_types=dict.fromkeys(keys, "string")),
    )
    return table, uneven
