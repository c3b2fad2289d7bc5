"""What `torch.save` writes: a zip file with a pickle, and a member for each storage."""

import contextlib
import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moe_layers.checkpoint.files import raw
from moe_layers.checkpoint.files.pickles import RestrictedUnpickler
from moe_layers.checkpoint.files.raw import DamagedError
from moe_layers.checkpoint.lazy import Lazy

_STORAGES = {
    "DoubleStorage": torch.float64, "FloatStorage": torch.float32, "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32,
    "ShortStorage": torch.int16, "CharStorage": torch.int8, "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}  # fmt: skip


class Archive(NamedTuple):
    """A whole file, or the part of one that starts at `start`."""

    path: Path
    start: int = 0
    length: int | None = None


class _Window(io.RawIOBase):
    def __init__(self, file: Any, start: int, length: int) -> None:
        self._file, self._start, self._length = file, start, length
        file.seek(start)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell() - self._start)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._file.seek(self._start + max((0, self.tell(), self._length)[whence] + offset, 0))
        return self.tell()

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self.tell(), 0)
        return bytes(self._file.read(left if size < 0 else min(size, left)))


@contextlib.contextmanager
def _opened(archive: Archive) -> Iterator[tuple[zipfile.ZipFile, _Window]]:
    path, start, length = archive
    raw.require_size(path, start + (length or 0))
    with path.open("rb") as file:
        window = _Window(file, start, length or raw.size_of_file(path))
        try:
            yield zipfile.ZipFile(window), window
        except DamagedError:
            raise
        except Exception as error:  # a corrupt pickle can raise nearly anything
            raise DamagedError(
                f"{path} is truncated or corrupt, or torch 1.6 or later did not write it ({error})"
            ) from None


class _Storage(NamedTuple):
    start: int
    nbytes: int
    dtype: torch.dtype


class _Reader(RestrictedUnpickler):
    def __init__(self, archive: Archive, members: zipfile.ZipFile, window: _Window) -> None:
        name = next(name for name in members.namelist() if name.endswith("/data.pkl"))
        super().__init__(io.BytesIO(members.read(name)), encoding="utf-8")
        self._archive, self._members, self._window = archive, members, window
        self._folder = name.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        rebuilders = {
            "_rebuild_tensor_v2": self._tensor,
            "_rebuild_parameter": lambda data, *_: data,
            "_rebuild_parameter_with_state": lambda data, *_: data,
            "_rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
        }
        ours = module.startswith("torch.") and name in rebuilders
        return rebuilders[name] if ours else super().find_class(module, name)

    def persistent_load(self, saved: Any) -> _Storage:
        member = self._members.getinfo(f"{self._folder}/{saved[2]}")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed afterwards")
        self._window.seek(member.header_offset + 26)
        skipped = 30 + sum(struct.unpack("<HH", self._window.read(4)))
        start = self._archive.start + member.header_offset + skipped
        return _Storage(start, member.file_size, saved[1])

    def _tensor(self, storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any) -> Lazy:
        width = storage.dtype.itemsize
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if 0 not in shape and (last + 1) * width > storage.nbytes:
            raise ValueError("a tensor is larger than its storage")
        start = storage.start + offset * width
        return raw.stored(self._archive.path, start, storage.dtype, shape, strides)


def read(archive: Archive | Path) -> Any:
    """The saved object, with a `Lazy` for each tensor and an `Inert` for any other class."""
    archive = Archive(archive) if isinstance(archive, Path) else archive
    with _opened(archive) as (members, window):
        return _Reader(archive, members, window).load()


def verify(archive: Archive | Path) -> None:
    """Read every byte, and compare the checksums."""
    archive = Archive(archive) if isinstance(archive, Path) else archive
    with _opened(archive) as (members, _):
        for member in members.infolist():
            if member.CRC:  # torch can be told to write none
                with members.open(member) as content:
                    while content.read(1 << 24):
                        pass


class _Writer(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[Lazy] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Lazy):
            return NotImplemented
        self.tensors.append(value)
        storage = _Storage(len(self.tensors) - 1, value.nbytes, value.dtype)
        layout = (0, value.shape, raw.contiguous_strides(value.shape))
        return torch._utils._rebuild_tensor_v2, (storage, *layout, False, OrderedDict())

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        kind = next(name for name, dtype in _STORAGES.items() if dtype == value.dtype)
        count = value.nbytes // value.dtype.itemsize
        return "storage", getattr(torch, kind), str(value.start), "cpu", count


def write(path: Path, content: Any) -> None:
    """As `torch.save`, but with one `Lazy` in memory at a time."""
    writer = _Writer(pickled := io.BytesIO())
    writer.dump(content)
    with path.open("wb") as file:
        members: Any = torch._C.PyTorchFileWriter(file)
        try:
            members.write_record("data.pkl", pickled.getvalue(), pickled.tell())
            for number, lazy in enumerate(writer.tensors):
                storage = raw.compact(lazy).untyped_storage()
                members.write_record(f"data/{number}", storage, lazy.nbytes)
                del storage
        finally:
            members.write_end_of_file()
