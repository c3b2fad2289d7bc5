"""An `Indexer` beside a model's attention module: its input, its RoPE and its KV cache."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.cache_utils import DynamicLayer

from moe_layers import Index, Indexer
from moe_layers.options import ConfigError

INDEX_KEYWORD = "moe_layers_index"  # a module passes keywords that it does not know to `attend`
_OFFLOADED = (
    "an indexer cannot start from offloaded projections: load the model without offloading, "
    "or load a checkpoint that has indexers"
)


def forward_of(module: Any) -> Any:
    """The function as it is written, without its decorators."""
    return inspect.unwrap(type(module).forward)


def _rotary_function(module: Any) -> Any:
    return forward_of(module).__globals__.get("apply_rotary_pos_emb")


def _rotates_a_pair(module: Any) -> bool:
    """Tried out, since a decorator hides its signature. Some models' angles are half as wide."""
    heads = torch.ones(1, 1, 1, 4, device="cpu")
    for angles in (heads[0], heads[0, ..., :2]):
        with contextlib.suppress(TypeError, RuntimeError):
            return isinstance(_rotary_function(module)(heads, heads, angles, angles), tuple)
    return False


def check_indexable(module: Any) -> None:
    """Refuse an attention that is not built like Llama's."""
    width = getattr(module, "head_dim", 0)
    projections = [getattr(module, name, None) for name in ("q_proj", "k_proj")]
    rows = [getattr(projection, "out_features", None) for projection in projections]
    if hasattr(module, "indexer"):
        lacking = "the attribute `indexer` for itself"
    elif None in rows or rows[0] != width * module.config.num_attention_heads:
        lacking = "a plain q_proj and k_proj to start from"
    elif (
        "position_embeddings" not in inspect.signature(forward_of(module)).parameters
        or "apply_rotary_pos_emb" not in forward_of(module).__code__.co_names
        or not _rotates_a_pair(module)
        or getattr(module, "rotary_ndims", width) != width
    ):
        lacking = "rotary positions that apply_rotary_pos_emb(q, k, cos, sin) gives to whole heads"
    elif any(hasattr(one, "_hf_hook") and one.weight.is_meta for one in projections if one):
        raise ConfigError(_OFFLOADED)
    else:
        return
    raise ConfigError(
        f"an indexer needs {lacking}, which {type(module).__name__} cannot give: "
        "use scorer='mean_key'"
    )


def build_indexer(module: Any, settings: Any) -> Indexer:
    weight, width = module.k_proj.weight, module.head_dim
    with torch.random.fork_rng([]):  # the model's other weights stay what they would have been
        indexer = Indexer(
            module.k_proj.in_features, module.k_proj.out_features // width, width,
            **settings.indexer_options(), device="meta" if weight.is_meta else "cpu",
            dtype=weight.dtype,
        )  # fmt: skip
    return indexer.to(weight.device)


def start_indexer(module: Any) -> None:
    """From the module's own projections, at step 0."""
    indexer = module.indexer
    if isinstance(module.q_proj.weight, DTensor):
        raise ConfigError(
            "an indexer cannot start from sharded projections: set the layout and initialise the "
            "model before sharding it, or load a checkpoint that has indexers"
        )
    if module.q_proj.weight.is_meta or module.k_proj.weight.is_meta:
        raise ConfigError(_OFFLOADED)
    indexer.start_from(module.q_proj.weight, module.k_proj.weight)
    for gain in (indexer.q_gain, indexer.k_gain):
        gain.detach().fill_(1)
    indexer.set_step(0)


class IndexedCache:
    """Stands in for the KV cache during one call of a module, and holds that call's index.

    The index keys are cached as one more head of the keys. So whatever reorders, crops, repeats
    or copies the cache does the same to them.
    """

    def __init__(self, index: Index, cache: Any) -> None:
        self.index, self._cache = index, cache

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *rest: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        layers = getattr(self._cache, "layers", None)
        if layers is None or (layer < len(layers) and not isinstance(layers[layer], DynamicLayer)):
            raise ConfigError(
                f"a {type(self._cache).__name__} has no room for an indexer's keys: "
                "use DynamicCache, which is the default"
            )
        cached = layers[layer].keys if layer < len(layers) else None
        if cached is not None and cached.numel() and cached.shape[1] == keys.shape[1]:
            raise ConfigError(
                "the cache has keys but no index keys, as in prefix tuning: let this model fill "
                "it, or use scorer='mean_key'"
            )
        both = torch.cat([keys, self.index.keys.to(keys.dtype)], 1)
        both, values = self._cache.update(both, values, layer, *rest, **options)
        self.index = self.index._replace(keys=both[:, -1:].to(self.index.keys.dtype))
        return both[:, :-1], values

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def add_index(
    module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook. It leaves nothing on the module, so recomputation is safe."""
    names = forward_of(module).__code__.co_varnames[1:]
    given = dict(zip(names, arguments, strict=False)) | keywords
    angles = given.get("position_embeddings") if getattr(module, "use_rope", True) else None

    def rotate(heads: Tensor) -> Tensor:
        if angles is None:
            return heads
        rotated: Tensor = _rotary_function(module)(heads, heads[:, :1], *angles)[0]
        return rotated.to(heads.dtype)

    name = "past_key_values" if "past_key_values" in given else "cache"
    cache = given.get(name)
    given[INDEX_KEYWORD] = IndexedCache(module.indexer(given["hidden_states"], rotate), cache)
    if cache is not None:
        given[name] = given[INDEX_KEYWORD]
    return (), given
