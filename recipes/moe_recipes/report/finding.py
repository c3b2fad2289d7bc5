"""The metrics file that a path stands for. A plain `fairseq-train` run may give it any name."""

import contextlib
from pathlib import Path

from moe_layers.monitoring.metrics import each_record
from moe_layers.options import ConfigError

_BESIDE = (".timing.jsonl", ".valid.jsonl")


def is_metrics_file(path: Path) -> bool:
    """Return whether `path` is a file that begins like a `StepLog`'s."""
    if not path.is_file() or path.name.endswith(_BESIDE):
        return False
    with path.open("rb") as file:
        if file.read(64).lstrip(b"\xef\xbb\xbf \r\n")[:1] != b"{":  # it may be a huge checkpoint
            return False
    with contextlib.suppress(ConfigError):
        return bool({"loss", "valid_loss"} & next(each_record(path), {}).keys())
    return False


def _named_by_checkpoint(folder: Path) -> Path | None:
    from moe_layers.convert.finding import latest_in  # it loads torch

    if not (found := latest_in(folder)) or not found.path.exists():
        return None
    if not (name := found.format.read(found.path, None).settings.get("moe_metrics_file")):
        return None
    # A relative name began wherever the run was started, which is most often above its folder.
    places = (start / name for start in (Path(), folder.resolve(), *folder.resolve().parents))
    return next(filter(is_metrics_file, places), None)


def metrics_in(folder: Path) -> list[Path]:
    """Return the metrics files in `folder`, or else the one that its latest checkpoint names."""
    if is_metrics_file(usual := folder / "metrics.jsonl"):
        return [usual]
    found = [path for path in sorted(folder.glob("*.json*")) if is_metrics_file(path)]
    if len(found) != 1 and (named := _named_by_checkpoint(folder)):
        return [named]
    return found


def find_metrics(path: Path) -> Path:
    """Return the metrics file for `path`: itself, or that of the folder or checkpoint."""
    if is_metrics_file(path):
        return path
    is_checkpoint = path.is_file() and path.suffix == ".pt"
    if path.is_file() and not is_checkpoint:
        next(each_record(path), None)  # which names a damaged line
        raise ConfigError(f"{path} holds no step with a loss: give a run's metrics file")
    found = metrics_in(path.parent if is_checkpoint else path)
    if len(found) > 1:
        raise ConfigError(f"{path} has several metrics files: name one, such as {found[0]}")
    if not found:
        raise ConfigError(
            f"{path} holds no run.json and no metrics file: give the `out` of a `moe-layers "
            "train`, or the --moe-metrics-file of a fairseq-train"
        )
    return found[0]
