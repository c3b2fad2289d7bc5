"""Which checkpoint a path stands for, and which of its neighbours is whole."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from moe_layers.checkpoint import folder as own
from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.files.raw import DamagedError
from moe_layers.convert.formats import fairseq, fairseq_branches, megatron, tutel
from moe_layers.options import ConfigError

# A folder with one of these files is a checkpoint of that kind.
_MARKS = {
    own.MANIFEST: "pytorch",
    "rank-00000.safetensors": "pytorch",
    ".metadata": "megatron",
    "metadata.json": "megatron",
    "config.json": "transformers",
    "mp_rank_00_model_states.pt": "deepspeed",
}
# The kinds that a run saves again and again.
_SERIES = {"pytorch": own.read_folder, "megatron": megatron.read, "fairseq": fairseq.read}


def _latest_in(folder: Path) -> Path | None:
    inner = folder / "checkpoints"  # of a recipe's `out`
    if inner.is_dir() and (latest := _latest_in(inner)):
        return latest
    if (latest := megatron.latest_in(folder)) is not None:
        return latest
    if (folder / "latest").is_file():  # DeepSpeed's
        return folder / (folder / "latest").read_text().strip()
    if any(folder.glob("checkpoint*.pt")):
        return folder / "checkpoint_last.pt"
    shared = list(folder.glob("*-shared.pt"))
    return next(iter([*own.folders_in(folder), *(shared if len(shared) == 1 else ())]), None)


def _kind_of_folder(folder: Path) -> str | None:
    if re.fullmatch(r"iter_\d+|release", folder.name) and not (folder / "mp_rank_00").exists():
        return "megatron"  # perhaps a damaged one
    return next((kind for name, kind in _MARKS.items() if (folder / name).exists()), None)


def holds_checkpoint(folder: Path) -> bool:
    return bool(_latest_in(folder) or _kind_of_folder(folder) in ("pytorch", "megatron"))


def find(name: str | os.PathLike[str]) -> tuple[str, Path]:
    """The kind of checkpoint, and where it lies. A folder of several stands for its latest."""
    path = Path(name).expanduser()
    if tutel.is_pattern(path):
        return "tutel", path
    if not path.exists() and not fairseq_branches.shared_file(path).is_file():
        raise ConfigError(f"{name} does not exist: give a run's `out`, or a checkpoint")
    if path.is_dir():
        path = _latest_in(path) or path
    if path.suffix == ".safetensors":
        return "safetensors", path
    if (shared := fairseq_branches.shared_file(path)).is_file() and (
        not path.is_file() or fairseq_branches.is_part(path)
    ):
        return "fairseq branch", shared
    if path.is_file() or path.suffix == ".pt":
        return _kind_of_file(path), path
    if kind := _kind_of_folder(path):
        return kind, path
    if not path.exists():
        raise DamagedError(f"{path} is missing, though it is named as the latest")
    raise ConfigError(
        f"{path} holds no checkpoint that is known: see docs/converting.md. Megatron's must be "
        "torch_dist, and Tutel's is given by its files' name, with {rank} in it"
    )


def _kind_of_file(path: Path) -> str:
    with naming_a_whole_one("fairseq", path):
        content = torch_save.read(path)
    if fairseq_branches.is_part(path):
        raise DamagedError(f"{fairseq_branches.shared_file(path)} is missing")
    if isinstance(content, dict) and "optimizer_history" in content:
        return "fairseq"
    keys = " ".join(tutel.state_dict_in(content))
    if "deepspeed_moe." in keys or "master_layout" in keys:
        return "deepspeed"
    return "tutel" if tutel.GATES in keys else "state dict"


def _neighbours(kind: str, path: Path) -> list[Path]:
    """Newest first."""
    if kind == "pytorch":
        return own.folders_in(path.parent)
    if kind == "megatron":
        return sorted(path.parent.glob("iter_*"), reverse=True)
    return sorted(path.parent.glob("checkpoint*.pt"), key=lambda file: -file.stat().st_mtime_ns)


def _is_whole(kind: str, path: Path, thoroughly: bool) -> bool:
    try:
        verify = _SERIES[kind](path).verify
        if thoroughly and verify:
            verify()
    except (ConfigError, KeyError):
        return False
    return True


@contextlib.contextmanager
def naming_a_whole_one(kind: str, path: Path, thoroughly: bool = False) -> Iterator[None]:
    """Adds the cure to a `DamagedError`. Going back by ourselves would hide the loss."""
    try:
        yield
    except DamagedError as error:
        if kind not in _SERIES or (kind == "fairseq" and not path.name.startswith("checkpoint")):
            raise DamagedError(f"{error}: restore it from a copy") from None
        others = [one for one in _neighbours(kind, path) if one != path]
        whole = next((one for one in others if _is_whole(kind, one, thoroughly)), None)
        if whole is None:
            raise DamagedError(f"{error}, and no checkpoint beside it is whole") from None
        cure = {
            "pytorch": f"move {path.name} away",
            "megatron": f"write {whole.name[5:].lstrip('0')} into {megatron.TRACKER}",
            "fairseq": f"copy it over {path.name}",
        }[kind]
        raise DamagedError(
            f"{error}. The newest whole checkpoint is {whole}: to resume from it, {cure}"
        ) from None
