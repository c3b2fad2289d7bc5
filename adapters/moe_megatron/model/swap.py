"""Our modules in two slots of whichever transformer layers a spec describes.

One spec may serve many layers, so the slots are swapped only when a layer is built and its number
is known.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec, get_module
from megatron.core.transformer.transformer_layer import (
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)
from torch import nn

from moe_layers.options import ConfigError
from moe_megatron.config.attention.layers import is_sparse
from moe_megatron.config.options import PluginOptions
from moe_megatron.config.translate import expert_counts
from moe_megatron.model.attention import attention_spec
from moe_megatron.model.layer import FusedMoELayer


def map_layers(spec: Any, change: Callable[[ModuleSpec], ModuleSpec]) -> Any:
    """A copy of a layer's, a block's or a stack's `spec`, with `change` on each layer's."""
    if isinstance(spec, ModuleSpec) and isinstance(spec.submodules, TransformerLayerSubmodules):
        return change(spec)
    if isinstance(spec, list):
        return [map_layers(one, change) for one in spec]
    if isinstance(spec, type) or not dataclasses.is_dataclass(spec):
        return spec
    parts = {part.name: getattr(spec, part.name) for part in dataclasses.fields(spec) if part.init}
    instance: Any = spec
    return dataclasses.replace(instance, **{k: map_layers(v, change) for k, v in parts.items()})


def layers_in(spec: Any) -> list[ModuleSpec]:
    """The specs of the transformer layers in `spec`."""
    found: list[ModuleSpec] = []

    def note(layer: ModuleSpec) -> ModuleSpec:
        found.append(layer)
        return layer

    map_layers(spec, note)
    return found


def layer_index(config: Any, layer_number: int = 1, **options: Any) -> int:
    """A layer's place in the whole model, from 0. Multi-token prediction follows the decoder.

    Args:
        config: Megatron's config.
        layer_number: As the layer's constructor gets it.
        options: That constructor's other keywords.
    """
    if options.get("is_mtp_layer"):
        return int(config.num_layers + layer_number - 1)
    if not options.get("add_layer_offset", True):
        return layer_number - 1
    stage = groups.pp.rank() if (groups := options.get("pg_collection")) else None
    offset: int = get_transformer_layer_offset(config, options.get("vp_stage"), stage)
    return layer_number - 1 + offset


def _builds(slot: Any) -> Any:
    """0.16 has a `ModuleSpec` in a slot, and 0.21 a partial or a function."""
    return get_module(slot) if isinstance(slot, ModuleSpec) else getattr(slot, "func", slot)


def is_moe(slot: Any) -> bool:
    """Whether an `mlp` slot holds Megatron's MoE layer, or a subclass."""
    return isinstance(built := _builds(slot), type) and issubclass(built, MoELayer)


def _users_own_parts(slot: Any) -> Iterator[str]:
    if not _builds(slot).__module__.startswith(("megatron.", "moe_megatron.")):
        yield _builds(slot).__name__
    parts = getattr(slot, "submodules", None) or getattr(slot, "keywords", {}).get("submodules")
    for part in vars(parts).values() if dataclasses.is_dataclass(parts) else ():
        if isinstance(_builds(part), type) and issubclass(_builds(part), nn.Module):
            yield from _users_own_parts(part)


class _Slot:
    """Builds our layer. Megatron 0.16 reads `module` and `params`; 0.21 calls it."""

    module = FusedMoELayer

    def __init__(self, **params: Any) -> None:
        self.params = params

    def __call__(self, **options: Any) -> FusedMoELayer:
        return FusedMoELayer(**self.params | options)


def _experts_of(config: Any, index: int, has_moe: bool) -> int | None:
    """None is the config's number."""
    if not PluginOptions.of(config).moe.get("experts_per_layer"):
        return None
    counts = expert_counts(config)
    if index >= config.num_layers:  # multi-token prediction copies the last layer
        return counts.get(config.num_layers - 1)
    if has_moe != (index in counts):
        raise ConfigError(
            f"--moe-experts-per-layer follows --moe-layer-freq, and layer {index + 1} of this spec "
            "does not: make them agree"
        )
    return counts.get(index)


def _swapped(stock: Any, config: Any, index: int, groups: Any) -> Any:
    # Like Megatron, the layers of multi-token prediction copy the decoder's last.
    sparse = is_sparse(config, min(index, config.num_layers - 1))
    slots = {"self_attention": attention_spec(stock.self_attention, config, sparse)}
    num_experts = _experts_of(config, index, is_moe(stock.mlp))
    if is_moe(stock.mlp):
        if own := next(_users_own_parts(stock.mlp), None):
            raise ConfigError(
                f"the spec's MoE layer has a part of your own, {own}, which our layer would drop: "
                "take it out of the spec, or train without moe_megatron"
            )
        slots["mlp"] = _Slot(pg_collection=groups, num_experts=num_experts)
    return dataclasses.replace(stock, **slots)


class WithOurSlots:
    """Stands before a transformer layer's class, and swaps the slots that it is given."""

    mlp: Any

    def __init__(self, config: Any, submodules: Any, **options: Any) -> None:
        groups = options.get("pg_collection") or ProcessGroupCollection.use_mpu_process_groups()
        submodules = _swapped(submodules, config, layer_index(config, **options), groups)
        layer: Any = super()
        layer.__init__(config=config, submodules=submodules, **options)
        if isinstance(self.mlp, MoELayer) and not isinstance(self.mlp, FusedMoELayer):
            raise ConfigError(
                "the spec builds its MoE layer in a function of its own, so ours cannot take its "
                "place: put Megatron's get_moe_module_spec(...) into the mlp slot"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Megatron retries a failed load leniently, which would leave the experts untrained."""
        saved = [key for key in state_dict if key.startswith(f"{prefix}mlp.")]
        ours = isinstance(self.mlp, FusedMoELayer)
        if saved and ours != any(key.startswith(f"{prefix}mlp.moe.") for key in saved):
            here, there = ("our", "another") if ours else ("another", "our")
            raise ConfigError(
                f"{prefix}mlp is {here} kind of layer here and {there} kind in the checkpoint: "
                "use the --spec and the --moe-layer-freq that it was trained with. "
                "Only a --ckpt-format torch_dist checkpoint can gain or lose --spec"
            )
        layer: Any = super()
        layer._load_from_state_dict(state_dict, prefix, *rest)


@functools.cache
def _with_our_slots(layer: type) -> type:
    if issubclass(layer, WithOurSlots):
        return layer
    return type(layer.__name__, (WithOurSlots, layer), {"__module__": __name__})


def swap(spec: Any) -> Any:
    """A copy of `spec` whose transformer layers get our modules."""
    return map_layers(
        spec, lambda layer: dataclasses.replace(layer, module=_with_our_slots(get_module(layer)))
    )


def is_swapped(spec: Any) -> bool:
    """Whether a layer of `spec` gets our modules."""
    return any(issubclass(get_module(layer), WithOurSlots) for layer in layers_in(spec))
