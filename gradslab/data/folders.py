"""Finds the data among what --input or --data-path names: files, patterns, and folders of any origin."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradslab.data.delimited import has_columns
from gradslab.data.documents import FORMATS, suffix_of
from gradslab.data.textfile import ReadOptions, open_input, read_text
from gradslab.errors import UsageError

CARD = re.compile(r"readme|licen[cs]e|(changelog|citation)(\.md|\.txt)?$|requirements\.txt$", re.IGNORECASE)
METADATA = re.compile(
    r"(dataset_(infos?|dict)|croissant|(dataset-)?metadata)\.(jsonl?|csv)$|cache-\w+\.arrow$"
)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def find_files(paths: Sequence[str], options: ReadOptions, split: str = "train") -> list[Path]:
    """Files as given, and the sorted contents of folders and patterns. A folder gives only its `split`."""
    files: list[Path] = []
    for given in paths:
        matches = [given] if os.path.exists(given) else _matches(given)
        if not matches:
            raise UsageError(f"There is no {given[:300]}. Give a file, a folder or a pattern.")
        named = []
        for path in map(Path, matches):
            if not os.path.isdir(path) and not os.path.isfile(path):
                raise UsageError(
                    f"{path} is not a regular file, or a link to none. Save the input to a file."
                )
            named += _folder_files(path, options, split) if path.is_dir() else [path]
        files += dict.fromkeys(named)  # ** matches both a folder and its files
    top = Path(os.path.commonpath([os.path.abspath(file.parent) for file in files]))
    splits = {_split_of(Path(os.path.abspath(file)), top): file for file in files}
    if None in splits and FORMATS.get(suffix_of(splits[None])) == "text":
        del splits[None]
    if len(splits) > 1:
        examples = " and ".join(map(str, splits.values()))
        options.notify(f"{examples} look like different splits, but are read as one corpus.")
    return files


def _matches(pattern: str) -> list[str]:
    if "**" in pattern:  # glob follows links without end
        for folder in map(Path, glob.iglob(pattern.partition("**")[0] + "**/", recursive=True)):
            if folder.is_symlink() and any(map(folder.samefile, folder.parents)):
                raise UsageError(f"{folder} links to a folder above it. Give that folder, with no **.")
    return sorted(glob.glob(pattern, recursive=True))


def _folder_files(folder: Path, options: ReadOptions, split: str) -> list[Path]:
    try:
        found = sorted(_walk(folder, ()))
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if options.version == 1:
        files = _json_and_text(found)
    else:
        files = _saved_shards(found) or _data_files(folder, found, options)
    if not files:
        index = next((path for path in found if path.suffix == ".idx"), None)
        remedy = (
            f"For an indexed dataset give its prefix: {index.with_suffix('')}" if index else "Name the files."
        )
        raise UsageError(f"{folder} has no data in {', '.join(FORMATS)} files. {remedy}")
    if others := sorted(set(found) - set(files)):
        shown = ", ".join(str(path.relative_to(folder)) for path in sorted(others, key=_size)[::-1][:3])
        options.notify(
            f"{folder}: left out {len(others):,} of {len(found):,} files by name, such as {shown}."
        )
    return files if options.version == 1 else _one_split(folder, files, split, options)


def _size(path: Path) -> int:
    return path.stat().st_size


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        return
    for path in folder.iterdir():
        if path.name.startswith((".", "__MACOSX")):
            continue
        if path.is_dir():
            yield from _walk(path, (*ancestors, folder.resolve()))
        elif path.is_file():
            yield path
        elif not path.exists():
            raise UsageError(f"{path} is a link to a file that is missing. Restore or remove it.")
        elif suffix_of(path) in FORMATS:
            raise UsageError(f"{path} is not a regular file. Save the input to a file, or remove it.")


def _json_and_text(found: list[Path]) -> list[Path]:
    """What version 1 read, and so what a run that began with it goes on with."""
    files = [path for path in found if FORMATS.get(suffix_of(path)) in ("json", "text")]
    if any(FORMATS[suffix_of(path)] == "json" for path in files):
        return [path for path in files if not path.name.lower().startswith(("readme", "license"))]
    return files


def _saved_shards(found: list[Path]) -> list[Path]:
    """The Arrow files that save_to_disk listed. Others beside them are caches, or from an earlier save."""
    shards, present = [], set(found)
    for state in found:
        if state.name == "state.json" and state.with_name("dataset_info.json") in present:
            with open_input(state) as file:
                shards += [state.parent / each["filename"] for each in json.load(file)["_data_files"]]
            if missing := set(shards) - present:
                raise UsageError(
                    f"{min(missing)} is missing, though {state} lists it. Copy the folder again."
                )
    return shards


def _data_files(folder: Path, found: list[Path], options: ReadOptions) -> list[Path]:
    """One kind of file, since a data set is often published in several, with notes and statistics."""
    known = [path for path in found if suffix_of(path) in FORMATS]
    files = [path for path in known if not CARD.match(path.name) and not METADATA.match(path.name)]

    def of_kind(*kinds: str) -> list[Path]:
        return [path for path in files if FORMATS[suffix_of(path)] in kinds]

    published = _is_published(folder)
    documents = (published and of_kind("json")) or of_kind("json", "text")
    if any(path.suffix.lower() != ".json" for path in of_kind("json")):  # JSON Lines, or compressed shards
        return documents
    if columnar := of_kind("parquet") or of_kind("arrow"):
        return columnar
    if (tables := of_kind("csv")) and (not documents or any(_holds_text(path, options) for path in tables)):
        return tables
    if of_kind("json") or published or (documents and all(_split_of(path, folder) for path in documents)):
        return documents
    # Among plain texts, a README is one more text.
    texts = [path for path in known if FORMATS[suffix_of(path)] == "text"]
    return texts or [path for path in known if path.stem == "metadata"]


def _holds_text(table: Path, options: ReadOptions) -> bool:
    try:
        return has_columns(next(read_text(table, options), ""), options)
    except UsageError:  # the notice names what is left out
        return False


def _is_published(folder: Path) -> bool:
    if os.path.isdir(folder / ".cache" / "huggingface") or folder.absolute().parent.name == "snapshots":
        return True
    # A data set card starts with its YAML, and the hub's repositories keep large files in LFS.
    for name, sign in (("README.md", rb"\A---\r?\n"), (".gitattributes", rb"\.parquet filter=lfs")):
        if os.path.isfile(folder / name):
            with open_input(folder / name) as file:
                if re.search(sign, file.peek()):
                    return True
    return False


def _split_of(path: Path, folder: Path) -> str | None:
    words = re.findall("[a-z]+", str(path.relative_to(folder)).lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def _one_split(folder: Path, files: list[Path], wanted: str, options: ReadOptions) -> list[Path]:
    splits = [_split_of(path, folder) for path in files]
    if os.path.isfile(folder / "dataset_dict.json"):  # each folder is a split, whatever its name
        splits = [SPLIT_NAMES.get(path.parent.name, path.parent.name) for path in files]
    names = sorted({name for name in splits if name})
    kinds = {FORMATS.get(suffix_of(path)) for path in files}
    # Among the names of articles, "train" and "test" are only words.
    if len(names) < 2 or (None in splits and kinds == {"text"}):
        return files
    # So are those of dev_blog.jsonl and test_prep.jsonl, where nothing is named for training.
    if not {wanted, "train"} & set(names) and kinds <= {"json", "text"}:
        return files
    if wanted not in names:
        raise UsageError(
            f"{folder} has the splits {', '.join(names)}, and no {wanted}. Name the files to read."
        )
    chosen = [path for path, name in zip(files, splits, strict=True) if name == wanted]
    options.notify(
        f"{folder} has the splits {', '.join(names)}. Only {wanted} is read: {len(chosen):,} of "
        f"{len(files):,} files. Name the others to read them, or give the folder to each of the trainer's "
        "--train-data-path, --valid-data-path and --test-data-path."
    )
    return chosen
