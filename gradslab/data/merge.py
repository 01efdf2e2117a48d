"""tools/merge_datasets.py: joins the indexed datasets of a folder into one, under Megatron's flags."""

import os
import sys

from gradslab.arguments import folder, path
from gradslab.data.command import Parser, interrupt_on_sigterm
from gradslab.data.indexed import IndexedDataset
from gradslab.data.provenance import TokenizerRecord, check_alike, read_record
from gradslab.data.writer import IndexedWriter
from gradslab.errors import UsageError


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="tools/merge_datasets.py",
        description="Joins the .bin/.idx pairs of a folder, in the order of their names.",
        allow_abbrev=False,
    )
    parser.add_argument("--input", type=folder, required=True, metavar="FOLDER")
    parser.add_argument("--output-prefix", type=path, required=True, metavar="PREFIX")
    parser.add_argument("--multimodal", action="store_true", help="keep the mode of each sequence")
    args = parser.parse_args(argv)
    prefixes = _prefixes(args.input)
    if os.path.realpath(args.output_prefix + ".idx") in [
        os.path.realpath(each + ".idx") for each in prefixes
    ]:
        raise UsageError(
            f"{args.output_prefix} is one of the datasets in {args.input}. Choose an --output-prefix in "
            "another folder. If it is from an earlier merge, delete it first."
        )
    # One is open at a time, since a folder may hold thousands.
    dtypes = {_check(prefix, args.multimodal): prefix for prefix in prefixes}
    if len(dtypes) > 1:
        held = " and ".join(f"{prefix} holds {dtype}" for dtype, prefix in dtypes.items())
        raise UsageError(f"{held}, which suggests different tokenizers. Merge datasets of one type.")
    writer = IndexedWriter(args.output_prefix, next(iter(dtypes)), _common_record(prefixes))
    try:
        with interrupt_on_sigterm(), writer:
            for prefix in prefixes:
                writer.add_dataset(IndexedDataset(prefix), args.multimodal)
    except OSError as error:
        raise UsageError(
            f"Cannot write {args.output_prefix}.bin: {error.strerror}. Choose another --output-prefix."
        ) from None
    print(
        f"{writer.prefix}.bin and .idx: {writer.documents:,} documents, {writer.tokens:,} tokens, from "
        f"{len(prefixes):,} datasets"
    )
    return 0


def _prefixes(source: str) -> list[str]:
    try:
        names = [name for name in os.listdir(source) if not name.startswith(".")]
    except OSError as error:
        raise UsageError(f"Cannot read the folder {source}: {error.strerror}.") from None
    stems = sorted({name[:-4] for name in names if name.endswith((".bin", ".idx"))})
    if not stems:
        raise UsageError(f"{source} has no .bin and .idx files. Give the folder that holds the datasets.")
    return [os.path.join(source, stem) for stem in stems]


def _check(prefix: str, multimodal: bool) -> str:
    """The type of the dataset's ids."""
    dataset = IndexedDataset(prefix)
    if dataset.warning:
        print(dataset.warning, file=sys.stderr)
    if len(dataset) and bool(len(dataset.modes)) != multimodal:
        remedy = "no modes. Remove" if multimodal else "a mode for each sequence. Add"
        raise UsageError(f"{prefix} has {remedy} --multimodal.")
    return dataset.dtype.name


def _common_record(prefixes: list[str]) -> TokenizerRecord | None:
    records = [(prefix, record) for prefix in prefixes if (record := read_record(prefix))]
    check_alike(records)
    if not records:
        return None
    if len({record.end_id for _, record in records}) > 1:
        print("The datasets do not all end their documents with the same id.", file=sys.stderr)
    if unrecorded := sorted(set(prefixes) - set(dict(records))):
        print(
            f"{unrecorded[0]} does not record its tokenizer. It is taken for {records[0][1]}.",
            file=sys.stderr,
        )
    return records[0][1]
