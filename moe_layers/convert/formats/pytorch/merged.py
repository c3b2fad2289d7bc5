"""One safetensors file."""

from pathlib import Path

from moe_layers.checkpoint import merged
from moe_layers.checkpoint.weights import Weights
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format
from moe_layers.options import ConfigError


class MergedFormat(Format):
    """It holds a model of any host, and converts onward to whatever its source could."""

    name = "safetensors"
    suffix = merged.SUFFIX

    def locate(self, path: Path) -> Path | None:
        return path if merged.is_checkpoint(path) else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        return merged.read_weights(path)

    def write(self, weights: Weights, path: Path) -> None:
        merged.write_weights(weights, path)

    def check_target(self, target: Path) -> None:
        if target.suffix != self.suffix:
            raise ConfigError(f"{target} would not be recognised: end its name in {self.suffix}")
