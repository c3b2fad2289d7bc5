"""A model's sparse attention as flat settings, from which host flags and recipe keys derive."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from moe_layers.attention.patterns import MODES, Layout
from moe_layers.config import BACKENDS
from moe_layers.options import ConfigError, option, options_of, validate

# The parameters of all layouts, but for the direction, which is the host's to say.
_PARAMETERS = {
    name: declared
    for kind in MODES.values()
    for name, declared in options_of(kind).items()
    if name != "attention"
}


@dataclass(frozen=True, kw_only=True)
class _Common:
    mode: str = option(help="the layout of self-attention", choices=tuple(MODES))
    layers: tuple[int, ...] | None = option(
        None, help="the layers that use it, from 0 (default: all)", at_least=0
    )
    max_seq_length: int | None = option(
        None, help="the longest sequence (default: the host's)", at_least=1
    )
    backend: str = option("auto", help="the kernels", choices=BACKENDS, affects="speed")
    indexer_pool: int | None = option(
        None, help="keys that the indexer scores as one (default: 1)", at_least=1
    )
    dense_steps: int | None = option(
        None,
        help="steps in which the attention is dense and only the indexers learn (default: 0)",
        at_least=0,
        affects="training",
    )
    indexer_skip_forced: bool | None = option(
        None,
        help="the indexers' loss leaves out the blocks that always count (default: false)",
        affects="training",
    )
    indexer_loss_weight: float | None = option(
        None, help="of the indexers' mean loss (default: 1)", above=0, affects="training"
    )

    def __post_init__(self) -> None:
        validate(self)
        for name in self._given().keys() - options_of(MODES[self.mode]).keys():
            raise ConfigError(
                f"{name} does not apply to the attention's mode {self.mode}: "
                "unset it (null in a recipe)"
            )
        layout = self.layout(0, causal=False)
        for name in ("indexer_pool", "dense_steps", "indexer_skip_forced", "indexer_loss_weight"):
            if getattr(self, name) is not None and getattr(layout, "scorer", None) != "indexer":
                raise ConfigError(
                    f"{name} applies only to the attention's mode topk with the scorer indexer: "
                    "unset it (null in a recipe)"
                )
        if layout.block % (self.indexer_pool or 1):
            raise ConfigError(
                f"indexer_pool={self.indexer_pool} is not allowed: "
                f"use a divisor of the attention's block ({layout.block})"
            )

    def indexer_options(self) -> dict[str, Any]:
        """Those of an `Indexer`."""
        return {
            "pool": self.indexer_pool or 1,
            "dense_steps": self.dense_steps or 0,
            "skip_forced": bool(self.indexer_skip_forced),
        }

    @property
    def loss_weight(self) -> float:
        return self.indexer_loss_weight or 1.0

    def _given(self) -> dict[str, Any]:
        return {name: value for name in _PARAMETERS if (value := getattr(self, name)) is not None}

    def layout(self, layer: int, causal: bool) -> Layout:
        """Each layer gets other random blocks."""
        values = self._given()
        if "seed" in options_of(MODES[self.mode]):
            values["seed"] = values.get("seed", 0) * 2**16 + layer
        # Rows that see everything are bidirectional by definition; the module then cuts them.
        one_way = causal and not values.get("horizontal_global_attention")
        return MODES[self.mode](
            **values, attention="unidirectional" if one_way else "bidirectional"
        )

    def layers_of(self, depth: int) -> tuple[int, ...]:
        if self.layers is not None and not (self.layers and max(self.layers) < depth):
            raise ConfigError(
                f"the attention's layers={self.layers} are not allowed: "
                f"use some of 0 to {depth - 1}"
            )
        return tuple(range(depth)) if self.layers is None else self.layers


AttentionSettings: Any = dataclasses.make_dataclass(
    "AttentionSettings",
    [
        (
            name,
            declared.kind | None,
            dataclasses.field(default=None, metadata={"rule": declared.rule}),
        )
        for name, declared in _PARAMETERS.items()
    ],
    bases=(_Common,),
    namespace={"__module__": __name__},
    frozen=True,
    kw_only=True,
)
OPTIONS = options_of(AttentionSettings)
# Our own options' flags, which are the same in every host.
FLAGS = {
    path: "--sparse-attention" + ("" if path == "mode" else f"-{declared.flag}")
    for path, declared in OPTIONS.items()
}


def from_flags(values: dict[str, Any]) -> Any:
    """The settings for parsed values by path, or None if there are none."""
    if values and "mode" not in values:
        raise ConfigError(f"{FLAGS[min(values)]} would have no effect: add {FLAGS['mode']} MODE")
    return AttentionSettings(**values) if values else None
