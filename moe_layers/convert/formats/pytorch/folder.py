"""The folders that `save_checkpoint` writes."""

from pathlib import Path

from moe_layers.checkpoint import folder as folders
from moe_layers.checkpoint.weights import PLAIN_PYTORCH, Weights
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format


class FolderFormat(Format):
    """`step-NNNNNNNN/`, saved on any parallel layout."""

    name = PLAIN_PYTORCH

    def locate(self, path: Path) -> Path | None:
        return path if folders.is_checkpoint(path) else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        return folders.read_weights(path)

    def latest_in(self, folder: Path) -> Path | None:
        return next(iter(folders.folders_in(folder)), None)

    def series(self, path: Path) -> list[Path]:
        return folders.folders_in(path.parent)

    def how_to_resume(self, damaged: Path, whole: Path) -> str:
        return folders.how_to_resume(damaged)
