"""transformers' tensors under Megatron's keys, and back."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moe_layers import stamp
from moe_layers.checkpoint.lazy import LazyTensor, concatenated, stacked
from moe_layers.checkpoint.weights import TensorPool, stamped
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import megatron
from moe_layers.convert.formats.transformers.config import DENSE_MATRICES, Family, is_moe
from moe_layers.options import ConfigError

_FC1, _FC2 = (megatron.EXPERT_KEYS[f"experts.{name}"] for name in ("w_in", "w_out"))
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def under_usual_keys(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Give a file's tensors the keys that transformers gives them as it loads.

    Args:
        tensors: as they were saved, by any version, with or without the language model's head.

    Returns:
        The same without RoPE's frequencies, which follow from the config.
    """

    def usual(key: str) -> str:
        key = key.replace(".block_sparse_moe.", ".mlp.")
        return f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key

    return {usual(key): one for key, one in tensors.items() if "rotary_emb.inv_freq" not in key}


def tie_embeddings(tensors: dict[str, Any]) -> bool:
    """Keep one copy of tied embeddings, which a file may hold under either name or both.

    Args:
        tensors: what `under_usual_keys` returned. It is changed in place.

    Returns:
        False if there are two that differ. transformers then leaves them untied too.
    """
    head, table = tensors.get(_HEAD), tensors.get(_EMBEDDING, tensors.get(_HEAD))
    if not (isinstance(head, LazyTensor) and isinstance(table, LazyTensor)):
        return True
    if head is not table and not torch.equal(head.read(), table.read()):
        return False
    tensors[_EMBEDDING] = table
    del tensors[_HEAD]
    return True


def _renamed(settings: dict[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The tensors that differ in name alone: transformers' key, Megatron's, and the shape."""
    width, head = settings["hidden_size"], settings["kv_channels"]
    table = (settings["vocab_size"], width)
    yield _EMBEDDING, megatron.EMBEDDING, table
    if settings["untie_embeddings_and_output_weights"]:
        yield _HEAD, "output_layer.weight", table
    yield "model.norm.weight", "decoder.final_layernorm.weight", (width,)
    of_layer = [
        ("input_layernorm.", "self_attention.linear_qkv.layer_norm_", (width,)),
        ("post_attention_layernorm.", megatron.NORM, (width,)),
        (
            "self_attn.o_proj.",
            "self_attention.linear_proj.",
            (width, head * settings["num_attention_heads"]),
        ),
    ]
    for kind in "qk" if settings["qk_layernorm"] else "":
        of_layer.append((f"self_attn.{kind}_norm.", f"self_attention.{kind}_layernorm.", (head,)))
    for layer in range(settings["num_layers"]):
        for theirs, ours, shape in of_layer:
            yield (
                f"model.layers.{layer}.{theirs}weight",
                f"{megatron.LAYERS}{layer}.{ours}weight",
                shape,
            )


def _rows_per_group(settings: dict[str, Any]) -> dict[str, int]:
    """Megatron keeps each group's queries, key and value together in one matrix."""
    head = settings["kv_channels"]
    queries = head * settings["num_attention_heads"] // settings["num_query_groups"]
    return {"q": queries, "k": head, "v": head}


def _take_mlp(
    pool: TensorPool, prefix: str, names: tuple[str, ...], width: int, hidden: int
) -> tuple[LazyTensor, LazyTensor]:
    gate, up = (pool.take(f"{prefix}{name}.weight", (hidden, width)) for name in names[:2])
    return concatenated([gate, up]), pool.take(f"{prefix}{names[2]}.weight", (width, hidden))


def _take_moe(
    pool: TensorPool, layer: str, family: Family, moe: MoEConfig
) -> dict[str, LazyTensor]:
    count, width, hidden = moe.num_experts, moe.model_dim, moe.hidden_dim
    block = f"{layer}mlp."
    if f"{block}experts.gate_up_proj" in pool:  # as transformers 5 holds them in memory
        w_in = pool.take(f"{block}experts.gate_up_proj", (count, 2 * hidden, width))
        w_out = pool.take(f"{block}experts.down_proj", (count, width, hidden))
    else:
        experts = [
            _take_mlp(pool, f"{block}experts.{expert}.", family.matrices, width, hidden)
            for expert in range(count)
        ]
        w_in, w_out = map(stacked, zip(*experts, strict=True))
    router = pool.take(f"{block}gate.weight", (count, width))
    return {"router.weight": router, _FC1: w_in, _FC2: w_out} | stamped("", moe)


def to_megatron(
    pool: TensorPool, settings: dict[str, Any], family: Family, moe: MoEConfig
) -> dict[str, LazyTensor]:
    """Rearrange a model's tensors for Megatron. One that is missing or left over is refused.

    Args:
        pool: the tensors, from `under_usual_keys`. Experts may be fused or apart.
        settings: Megatron's for this model.
        family: its architecture.
        moe: its MoE layers' config, for their stamps.

    Returns:
        The tensors by Megatron's keys.
    """
    width = settings["hidden_size"]
    tensors = {ours: pool.take(theirs, shape) for theirs, ours, shape in _renamed(settings)}
    groups, rows = settings["num_query_groups"], _rows_per_group(settings)
    for layer in range(settings["num_layers"]):
        theirs, ours = f"model.layers.{layer}.", f"{megatron.LAYERS}{layer}."
        parts = [
            (pool.take(f"{theirs}self_attn.{kind}_proj.weight", (groups * size, width)), size)
            for kind, size in rows.items()
        ]
        tensors[f"{ours}self_attention.linear_qkv.weight"] = concatenated(
            [part.rows(n * size, (n + 1) * size) for n in range(groups) for part, size in parts]
        )
        if is_moe(settings, layer):
            mlp = _take_moe(pool, theirs, family, moe)
        else:
            dense = _take_mlp(
                pool, f"{theirs}mlp.", DENSE_MATRICES, width, settings["ffn_hidden_size"]
            )
            mlp = dict(zip(("linear_fc1.weight", "linear_fc2.weight"), dense, strict=True))
        tensors |= {f"{ours}mlp.{key}": tensor for key, tensor in mlp.items()}
    pool.finish()
    return tensors


def _split_mlp(
    prefix: str, names: tuple[str, ...], w_in: LazyTensor, w_out: LazyTensor
) -> dict[str, LazyTensor]:
    hidden = w_out.shape[1]
    parts = (w_in.rows(0, hidden), w_in.rows(hidden, 2 * hidden), w_out)
    return {f"{prefix}{name}.weight": part for name, part in zip(names, parts, strict=True)}


def from_megatron(
    saved: Mapping[str, LazyTensor], settings: dict[str, Any], family: Family
) -> dict[str, LazyTensor]:
    """Rearrange a Megatron model's tensors for transformers, without the vocabulary's padding.

    Args:
        saved: by Megatron's keys.
        settings: the model's, with their defaults.
        family: the architecture to write.

    Returns:
        The tensors by transformers' keys, each expert apart, as its versions 4 and 5 both load.
    """
    width = settings["hidden_size"]
    unstamped = {k: v for k, v in saved.items() if not k.endswith(stamp.KEY)}
    if any("layout_of_layer" in key for key in unstamped):
        raise ConfigError("--sparse-attention cannot be converted: transformers' model has none")
    pool, tensors = TensorPool(unstamped, "the checkpoint"), {}
    for theirs, ours, shape in _renamed(settings):
        # Megatron pads the vocabulary.
        padded = ours.startswith(("embedding.", "output_layer."))
        rows = max(pool.shape(ours)[0], shape[0]) if padded else shape[0]
        tensors[theirs] = pool.take(ours, (rows, *shape[1:])).rows(0, shape[0])
    groups, sizes = settings["num_query_groups"], _rows_per_group(settings)
    count, hidden = settings["num_moe_experts"], settings["moe_ffn_hidden_size"]
    for layer in range(settings["num_layers"]):
        theirs, ours = f"model.layers.{layer}.", f"{megatron.LAYERS}{layer}."
        start, step = 0, sum(sizes.values())
        qkv = pool.take(f"{ours}self_attention.linear_qkv.weight", (groups * step, width))
        for name, size in sizes.items():
            tensors[f"{theirs}self_attn.{name}_proj.weight"] = concatenated(
                [qkv.rows(at, at + size) for at in range(start, groups * step, step)]
            )
            start += size
        if not is_moe(settings, layer):
            dense = settings["ffn_hidden_size"]
            w_in = pool.take(f"{ours}mlp.linear_fc1.weight", (2 * dense, width))
            w_out = pool.take(f"{ours}mlp.linear_fc2.weight", (width, dense))
            tensors |= _split_mlp(f"{theirs}mlp.", DENSE_MATRICES, w_in, w_out)
            continue
        block = f"{theirs}{family.block}."
        tensors[f"{block}gate.weight"] = pool.take(f"{ours}mlp.router.weight", (count, width))
        w_in = pool.take(f"{ours}mlp.{_FC1}", (count, 2 * hidden, width))
        w_out = pool.take(f"{ours}mlp.{_FC2}", (count, width, hidden))
        for at in range(count):
            tensors |= _split_mlp(
                f"{block}experts.{at}.", family.matrices, w_in.at(at), w_out.at(at)
            )
    pool.finish()
    return tensors
