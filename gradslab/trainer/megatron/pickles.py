"""Opens pickles and `torch.save` archives without running their code, and without reading their tensors.

`torch.load` refuses the classes that Megatron pickles, and cannot map an archive that lies inside a larger
file, as those of torch_dist do.
"""

import ctypes
import io
import mmap
import pickle
import struct
import sys
import weakref
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradslab.errors import CheckpointError, GradslabError

_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
}
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_mapped: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()


class Inert:
    """Stands in for an object of any other class. It keeps the attributes, in `fields`, and does nothing."""

    fields: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert()

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *unused: Any) -> Any:
    return storage.as_strided(shape, strides, offset) if torch.is_tensor(storage) else Inert()


_BUILDERS: dict[str, Callable[..., Any]] = {
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_npu_tensor": _tensor,
    "_rebuild_parameter": lambda data, *unused: data,
    "_rebuild_parameter_with_state": lambda data, *unused: data,
    "_rebuild_from_type_v2": lambda build, kind, arguments, state: build(*arguments),
    "Size": tuple,
    "OrderedDict": OrderedDict,
}


class _Unpickler(pickle.Unpickler):
    """Imports nothing. What it hands out is made for the one name, since a pickle can set attributes."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _BUILDERS:
            return lambda *arguments: _BUILDERS[name](*arguments)
        if module.startswith("torch") and (dtype := _STORAGE_TYPES.get(name) or _DTYPES.get(name)):
            return dtype
        return type("Inert", (Inert,), {})


class _Window(io.RawIOBase):
    """Mapped bytes as a file, for zipfile."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


class _ArchiveUnpickler(_Unpickler):
    def __init__(self, data: memoryview) -> None:
        self._data, self._archive = data, zipfile.ZipFile(_Window(data))
        self._root = self._archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(self._archive.read(f"{self._root}/data.pkl")))

    def persistent_load(self, reference: Any) -> Any:
        _, dtype, key, _, length = reference
        if not isinstance(dtype, torch.dtype) or not length:
            return Inert()
        entry = self._archive.getinfo(f"{self._root}/data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its tensors are compressed")
        # The entry's own header is 30 bytes, a name and padding.
        start = (
            entry.header_offset + 30 + sum(struct.unpack_from("<HH", self._data, entry.header_offset + 26))
        )
        return torch.frombuffer(self._data[start : start + entry.file_size], dtype=dtype, count=length)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A file can be wrong in any way, and so can raise anything."""
    try:
        yield
    except GradslabError:
        raise
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        raise CheckpointError(
            f"Cannot read {path} ({reason}). It is damaged or incomplete. Restore it from a copy, or choose"
            " another iteration with --ckpt-step."
        ) from error


def map_file(path: Path) -> memoryview:
    """A private mapping: the file never changes, and a host's ranks share the pages that they read."""
    mapped = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8).numpy()
    _mapped[id(mapped)] = mapped
    return mapped.data


def drop_pages(data: memoryview | None = None) -> None:
    """Pages that were read count as this rank's memory until they are dropped. By default, all files'."""
    part = [np.frombuffer(data, np.uint8)] if data is not None and id(data.obj) in _mapped else []
    for each in _mapped.values() if data is None else part:
        if sys.platform == "linux" and each.size:
            before = each.ctypes.data % mmap.PAGESIZE
            start, size = ctypes.c_void_p(each.ctypes.data - before), ctypes.c_size_t(each.size + before)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)


def load_pickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return _Unpickler(file).load()


def load_archive(data: memoryview) -> Any:
    """What `torch.save` wrote. Its tensors are views of `data`."""
    return _ArchiveUnpickler(data).load()


def load_file(path: Path) -> Any:
    with reading(path):
        return load_archive(map_file(path))


def verify_archive(data: memoryview) -> None:
    """Raises if an entry does not match its checksum. torch can be told to write none."""
    archive = zipfile.ZipFile(_Window(data))
    for entry in archive.infolist():
        if entry.CRC:
            with archive.open(entry) as stream:
                while stream.read(1 << 24):
                    drop_pages(data)
