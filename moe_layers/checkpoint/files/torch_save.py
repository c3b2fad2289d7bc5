"""What `torch.save` writes: a zip file with a pickle, and a member for each storage.

`torch.load(mmap=True, weights_only=True)` reads a file of tensors and plain values. Our own reader
is for what that cannot open:

- a file that holds another project's classes, as fairseq's and Megatron's settings are;
- an archive inside a larger file, as in a distributed checkpoint, which torch cannot map;
- a file that is larger than the memory, which Linux refuses to map.

We write the files ourselves, because `torch.save` needs all tensors in memory at once.
"""

import contextlib
import functools
import io
import itertools
import pickle
import struct
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from moe_layers.checkpoint.files.damage import DamagedError, require_size
from moe_layers.checkpoint.files.memory import MappedFile, bytes_of, compact
from moe_layers.checkpoint.files.pickles import RestrictedUnpickler
from moe_layers.checkpoint.lazy import Box, LazyTensor, UnreadableTensor, shape_of

# Newer dtypes, such as fp8, have untyped storages, and the tensor states its dtype.
_STORAGES = {
    "DoubleStorage": torch.float64, "FloatStorage": torch.float32, "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32,
    "ShortStorage": torch.int16, "CharStorage": torch.int8, "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool, "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}  # fmt: skip
_IS_FOLDER = 0x10  # among a zip member's attributes
_EXTRA_STATE = "_extra_state"  # ends the key of what `Module.get_extra_state` returns
_STORAGE_NAMES = {dtype: name for name, dtype in _STORAGES.items()}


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

    def readinto(self, buffer: Any) -> int:
        found = self.read(len(buffer))
        buffer[: len(found)] = found
        return len(found)


@contextlib.contextmanager
def _opened(archive: Archive) -> Iterator[tuple[zipfile.ZipFile, _Window]]:
    path, start, length = archive
    size = require_size(path, start + (length or 0))
    with path.open("rb") as file:
        window = _Window(file, start, length or size)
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
        for member in members.infolist():
            # torch.load would map the compressed bytes as if they were the values.
            if member.filename.startswith(f"{self._folder}/") and member.compress_type:
                raise ValueError("it was compressed afterwards")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if not (module.startswith("torch.") and name.startswith("_rebuild_")):
            return super().find_class(module, name)
        rebuilders: dict[str, Any] = {
            "_rebuild_tensor_v2": self._typed_tensor,
            "_rebuild_tensor_v3": self._tensor,
            "_rebuild_parameter": lambda data, *_: data,
            "_rebuild_parameter_with_state": lambda data, *_: data,
            "_rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
        }
        return rebuilders.get(name, lambda *_: UnreadableTensor(name.removeprefix("_rebuild_")))

    def persistent_load(self, saved: Any) -> _Storage:
        member = self._members.getinfo(f"{self._folder}/{saved[2]}")
        self._window.seek(member.header_offset + 26)
        skipped = 30 + sum(struct.unpack("<HH", self._window.read(4)))
        start = self._archive.start + member.header_offset + skipped
        return _Storage(start, member.file_size, saved[1])

    def _typed_tensor(self, storage: _Storage, *arguments: Any) -> LazyTensor:
        with_dtype: list[Any] = [*arguments[:5], storage.dtype, *arguments[5:]]
        return self._tensor(storage, *with_dtype)

    def _tensor(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, _trains: Any, _hooks: Any,
        dtype: torch.dtype, bits: dict[str, bool] | None = None,
    ) -> LazyTensor:  # fmt: skip
        path, start = self._archive.path, storage.start + offset * dtype.itemsize
        if 0 not in shape and (offset + _span(shape, strides)) * dtype.itemsize > storage.nbytes:
            raise ValueError("a tensor is larger than its storage")
        conjugated, negated = ((bits or {}).get(bit) for bit in ("conj", "neg"))

        def fetch(box: Box) -> Tensor:
            first = sum(cut.start * step for cut, step in zip(box, strides, strict=True))
            numbers = torch.empty(_span(shape_of(box), strides), dtype=dtype)
            with path.open("rb") as file:
                file.seek(start + first * dtype.itemsize)
                if file.readinto(bytes_of(numbers)) != numbers.nbytes:
                    raise DamagedError(f"{path} is truncated")
            numbers = numbers.conj_physical() if conjugated else numbers
            return (-numbers if negated else numbers).as_strided(shape_of(box), strides)

        return LazyTensor(tuple(shape), dtype, fetch)


def _span(shape: Any, strides: Any) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def _map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """It refuses all but plain values: which classes torch allows differs between processes."""
    if type(value) in (dict, OrderedDict):
        return {key: _map_tensors(inner, function) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(inner, function) for inner in value)
    if type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided:
        if not (value.is_quantized or value.is_nested):
            return function(value)
    elif value is None or type(value) in (bool, int, float, str, torch.dtype):
        return value
    raise pickle.UnpicklingError(f"a {type(value).__name__} is no plain value")


def _read_with_torch(path: Path) -> Any:
    def load() -> Any:
        with warnings.catch_warnings(action="ignore"):  # about files that it goes on to refuse
            return torch.load(path, "cpu", mmap=True, weights_only=True)

    def load_tensors() -> list[Tensor]:
        tensors: list[Tensor] = []
        _map_tensors(load(), tensors.append)
        return tensors

    def view(number: int, tensors: list[Tensor], box: Box) -> Tensor:
        return tensors[number].detach()[box]

    mapped, numbers = MappedFile(path, load_tensors), itertools.count()
    return _map_tensors(
        load(), lambda t: mapped.tensor(t.shape, t.dtype, functools.partial(view, next(numbers)))
    )


def read(archive: Archive | Path) -> Any:
    """Open what `torch.save` wrote, running none of its code.

    Args:
        archive: a file, or a part of one.

    Returns:
        The saved object, with a `LazyTensor` for each dense tensor, an `UnreadableTensor` for any
        other tensor, and a `Placeholder` for each object of another class.

    Raises:
        DamagedError: the file is missing, truncated or of another format.
    """
    archive = Archive(archive) if isinstance(archive, Path) else archive
    with _opened(archive) as (members, window):
        reader = _Reader(archive, members, window)
        if archive.length is None:
            with contextlib.suppress(pickle.UnpicklingError, RuntimeError, ValueError):
                return _read_with_torch(archive.path)
        return reader.load()


def state_dict_in(content: Any) -> dict[str, Any]:
    """Find the model's state dict in what a training script saved.

    Args:
        content: what `read` returned. The state dict may lie at any depth, beside the optimizer's.

    Returns:
        The state dict, or an empty one. If there are several, each one's name goes before its keys.
    """
    return _state_dict_in(content, all) or _state_dict_in(content, any)


def _state_dict_in(content: Any, enough: Callable[[Iterator[bool]], bool]) -> dict[str, Any]:
    """A dict is a state dict if `enough` of its entries are tensors or extra states."""
    if not isinstance(content, dict):
        return {}
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    inner = {k: _state_dict_in(value, enough) for k, value in named.items() if "optim" not in k}
    inner = {name: state for name, state in inner.items() if state}
    nested = {f"{name}.{key}": one for name, state in inner.items() for key, one in state.items()}
    fitting = (_is_tensor(value) or key.endswith(_EXTRA_STATE) for key, value in named.items())
    if enough(fitting) and all(name.endswith(_EXTRA_STATE) for name in inner):
        return {key: value for key, value in named.items() if _is_tensor(value)} | nested
    return inner.popitem()[1] if len(inner) == 1 else nested


def _is_tensor(value: Any) -> bool:
    return isinstance(value, LazyTensor | UnreadableTensor)


def left_out(content: Any, state: dict[str, Any]) -> list[str]:
    """Find what may belong to a model, but is not in its state dict.

    Args:
        content: what `read` returned.
        state: what `state_dict_in` found in it.

    Returns:
        The dotted names of modules' extra states that are no tensors, and of the other tensors of
        more than one element, apart from the optimizer's and the random state.
    """
    kept = {id(tensor) for tensor in state.values()}

    def walk(value: Any, path: str) -> Iterator[str]:
        if isinstance(value, dict | list | tuple):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                if not any(word in str(key) for word in ("optim", "rng")):
                    yield from walk(inner, f"{path}.{key}")
        elif _is_tensor(value):
            if id(value) not in kept and getattr(value, "numel", 2) > 1:
                yield path[1:]
        elif _EXTRA_STATE in path and value is not None:
            yield path[1:]

    return list(walk(content, ""))


def _verify_directory(members: zipfile.ZipFile, window: _Window) -> None:
    """It has no checksum, and torch heeds fields of it that `zipfile` does not."""
    for member in members.infolist():
        # torch.load leaves the tensor of such a "folder" uninitialised, without a word.
        if member.external_attr & _IS_FOLDER and not member.is_dir():
            raise ValueError(f"{member.filename} is marked as a folder")
    window.seek(0)
    torch._C.PyTorchFileReader(cast(IO[bytes], window))


def verify(*archives: Archive | Path) -> None:
    """Read every byte, and compare the checksums.

    Args:
        archives: files, or parts of files.

    Raises:
        DamagedError: a checksum is wrong.
    """
    for archive in archives:
        with _opened(Archive(archive) if isinstance(archive, Path) else archive) as opened:
            _verify_directory(*opened)
            members = opened[0]
            # torch can be told to write no checksums.
            for member in (member for member in members.infolist() if member.CRC):
                with members.open(member) as content:
                    while content.read(1 << 24):
                        pass


class _Writer(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[LazyTensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, LazyTensor):
            return NotImplemented
        self.tensors.append(value)
        storage = _Storage(len(self.tensors) - 1, value.nbytes, value.dtype)
        strides = torch.empty(value.shape, device="meta").stride()
        arguments: Any = (storage, 0, value.shape, strides, False, OrderedDict())
        if value.dtype in _STORAGE_NAMES:
            return torch._utils._rebuild_tensor_v2, arguments
        return torch._utils._rebuild_tensor_v3, (*arguments, value.dtype)

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        if value.dtype not in _STORAGE_NAMES:
            return "storage", torch.UntypedStorage, str(value.start), "cpu", value.nbytes
        kind, count = _STORAGE_NAMES[value.dtype], value.nbytes // value.dtype.itemsize
        return "storage", getattr(torch, kind), str(value.start), "cpu", count


def write(path: Path, content: Any) -> None:
    """Write as `torch.save` does, with one tensor in memory at a time.

    Args:
        path: the file.
        content: any object that pickles, with a `LazyTensor` for each tensor.
    """
    writer = _Writer(pickled := io.BytesIO())
    writer.dump(content)
    with path.open("wb") as file:
        members: Any = torch._C.PyTorchFileWriter(file)
        try:
            members.write_record("data.pkl", pickled.getvalue(), pickled.tell())
            for number, lazy in enumerate(writer.tensors):
                storage = compact(lazy).untyped_storage()
                members.write_record(f"data/{number}", storage, lazy.nbytes)
                del storage
        finally:
            members.write_end_of_file()
