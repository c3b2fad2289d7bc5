"""transformers' tensors under Megatron's keys, and back."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from moe_layers import stamp
from moe_layers.checkpoint.lazy import LazyTensor, concatenated, stacked
from moe_layers.checkpoint.weights import TensorPool, stamped
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import megatron
from moe_layers.convert.formats.transformers import config as configs
from moe_layers.convert.formats.transformers import sparse
from moe_layers.convert.formats.transformers.families import DENSE_MATRICES, FAMILIES, kind_of
from moe_layers.options import ConfigError

_FC1, _FC2 = (megatron.EXPERT_KEYS[f"experts.{name}"] for name in ("w_in", "w_out"))
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_INPUT_NORM = "self_attention.linear_qkv.layer_norm_"
_EXPERT_BIAS = megatron.OTHER_KEYS["router.balancing.bias"]
_NO_MTP = "moe-layers: the layers of multi-token prediction are left out, as transformers has none"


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


class _Link(NamedTuple):
    """One tensor of Megatron's, whose rows are those of one or more of transformers'."""

    ours: str
    theirs: Mapping[str, tuple[int, ...]]  # with their shapes
    groups: int = 1  # each is cut into so many parts, and the parts take turns
    only_ours: bool = False  # a bias that Megatron has beside the others; it must be zero
    only_theirs: bool = False  # of a shared expert of width 0

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [*self.theirs.values()]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def under(self, ours: str, theirs: str) -> "_Link":
        keys = {theirs + key: shape for key, shape in self.theirs.items()}
        return self._replace(ours=ours + self.ours, theirs=keys)

    def join(self, pool: TensorPool) -> LazyTensor:
        parts = [pool.take(key, shape) for key, shape in self.theirs.items()]
        if len(parts) == 1:
            return parts[0]
        sized = [(part, part.shape[0] // self.groups) for part in parts]
        return concatenated(
            [
                part.rows(n * size, (n + 1) * size)
                for n in range(self.groups)
                for part, size in sized
            ]
        )

    def split(self, whole: LazyTensor) -> dict[str, LazyTensor]:
        parts, start, step = {}, 0, self.shape[0] // self.groups
        for key, shape in self.theirs.items():
            size = shape[0] // self.groups
            cuts = [whole.rows(at, at + size) for at in range(start, self.shape[0], step)]
            parts[key], start = concatenated(cuts) if cuts[1:] else cuts[0], start + size
        return parts


def _linear(ours: str, rows: dict[str, int], width: int, groups: int = 1) -> _Link:
    return _Link(f"{ours}.weight", {f"{key}.weight": (n, width) for key, n in rows.items()}, groups)


def _bias_of(linear: _Link, only_ours: bool) -> _Link:
    keys = {key.removesuffix("weight") + "bias": shape[:1] for key, shape in linear.theirs.items()}
    return _Link(linear.ours.removesuffix("weight") + "bias", keys, linear.groups, only_ours)


def _norm(ours: str, theirs: str, width: int) -> _Link:
    return _Link(f"{ours}weight", {f"{theirs}.weight": (width,)})


def _mlp(names: tuple[str, ...], width: int, hidden: int) -> list[_Link]:
    return [
        _linear("linear_fc1", dict.fromkeys(names[:2], hidden), width),
        _linear("linear_fc2", {names[2]: width}, hidden),
    ]


def _attention(options: dict[str, Any]) -> Iterator[_Link]:
    width, head, groups = (options[k] for k in ("hidden_size", "head_dim", "num_key_value_heads"))
    queries, keys = head * options["num_attention_heads"], head * groups
    qkv = _linear("linear_qkv", {"q_proj": queries, "k_proj": keys, "v_proj": keys}, width, groups)
    out = _linear("linear_proj", {"o_proj": width}, queries)
    yield from (qkv, out)
    if options["attention_bias"] or options["mlp_bias"]:
        yield from (_bias_of(linear, not options["attention_bias"]) for linear in (qkv, out))
    elif options["qkv_bias"]:
        yield _bias_of(qkv, False)
    for kind, whole in (("q", queries), ("k", keys)) if options["use_qk_norm"] else ():
        size = whole if options["qk_norm_across_heads"] else head
        yield _norm(f"{kind}_layernorm.", f"{kind}_norm", size)


def _latent_attention(options: dict[str, Any]) -> Iterator[_Link]:
    width, heads, value = (options[k] for k in ("hidden_size", "num_attention_heads", "v_head_dim"))
    plain, rotary = options["qk_nope_head_dim"], options["qk_rope_head_dim"]
    if rank := options["q_lora_rank"]:
        yield _linear("linear_q_down_proj", {"q_a_proj": rank}, width)
        yield _norm("q_layernorm.", "q_a_layernorm", rank)
        yield _linear("linear_q_up_proj", {"q_b_proj": heads * (plain + rotary)}, rank)
    else:
        yield _linear("linear_q_proj", {"q_proj": heads * (plain + rotary)}, width)
    rank = options["kv_lora_rank"]
    yield _linear("linear_kv_down_proj", {"kv_a_proj_with_mqa": rank + rotary}, width)
    yield _norm("kv_layernorm.", "kv_a_layernorm", rank)
    yield _linear("linear_kv_up_proj", {"kv_b_proj": heads * (plain + value)}, rank)
    yield _linear("linear_proj", {"o_proj": width}, heads * value)


class _Model:
    """The tensors of the model that a `config.json` describes."""

    def __init__(self, config: dict[str, Any], block: str | None = None) -> None:
        self.family, self.options = FAMILIES[kind_of(config)], configs.options_in(config)
        self.settings, self.moe = configs.to_megatron(config)
        self.block = block or self.family.block

    def links(self) -> Iterator[_Link]:
        """All but the routed experts'."""
        options, width = self.options, self.options["hidden_size"]
        table = (options["vocab_size"], width)
        yield _Link(megatron.EMBEDDING, {_EMBEDDING: table})
        if not options["tie_word_embeddings"]:
            yield _Link("output_layer.weight", {_HEAD: table})
        yield _norm("decoder.final_layernorm.", "model.norm", width)
        for layer in range(options["num_hidden_layers"]):
            for link in self._of_layer(layer):
                yield link.under(f"{megatron.LAYERS}{layer}.", f"model.layers.{layer}.")

    def _of_layer(self, layer: int) -> Iterator[_Link]:
        options, width = self.options, self.options["hidden_size"]
        latent = options["kv_lora_rank"]
        yield _norm("input_layernorm." if latent else _INPUT_NORM, "input_layernorm", width)
        yield _norm(megatron.NORM, "post_attention_layernorm", width)
        for link in _latent_attention(options) if latent else _attention(options):
            yield link.under("self_attention.", "self_attn.")
        if self.moe and configs.is_moe(self.settings, layer):
            yield from (link.under("mlp.", f"{self.block}.") for link in self._of_moe(self.moe))
            return
        linears = _mlp(DENSE_MATRICES, width, options["intermediate_size"])
        if self.settings["add_bias_linear"]:
            linears += [_bias_of(linear, not options["mlp_bias"]) for linear in linears]
        yield from (link.under("mlp.", "mlp.") for link in linears)

    def _of_moe(self, moe: MoEConfig) -> Iterator[_Link]:
        yield _linear("router", {"gate": moe.num_experts}, moe.model_dim)
        if moe.routing.balancing_bias:
            yield _Link(_EXPERT_BIAS, {"gate.e_score_correction_bias": (moe.num_experts,)})
        if not (name := self.family.shared):
            return
        linears = _mlp(DENSE_MATRICES, moe.model_dim, moe.shared.hidden_dim)
        links = [link.under("shared_experts.", f"{name}.") for link in linears]
        if self.options["shared_gate"]:
            gate = {"shared_expert_gate.weight": (1, moe.model_dim)}
            links.append(_Link(megatron.OTHER_KEYS["shared.gate.weight"], gate))
        yield from (link._replace(only_theirs=not moe.shared.hidden_dim) for link in links)

    def moe_layers(self) -> Iterator[tuple[str, str, MoEConfig]]:
        """The start of each one's keys in Megatron and in transformers, and its config."""
        for layer in range(self.options["num_hidden_layers"]):
            if self.moe and configs.is_moe(self.settings, layer):
                theirs = f"model.layers.{layer}.{self.block}.experts."
                yield f"{megatron.LAYERS}{layer}.mlp.", theirs, self.moe

    def experts(self, theirs: str, moe: MoEConfig) -> Iterator[tuple[str, list[_Link]]]:
        """Each of Megatron's two stacks, with a link for every expert."""
        linears = _mlp(self.family.matrices, moe.model_dim, moe.hidden_dim)
        for stack, link in zip((_FC1, _FC2), linears, strict=True):
            yield stack, [link.under("", f"{theirs}{at}.") for at in range(moe.num_experts)]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> LazyTensor:
    return LazyTensor.of(torch.zeros(shape, dtype=dtype))


def to_megatron(pool: TensorPool, config: dict[str, Any]) -> dict[str, LazyTensor]:
    """Rearrange a model's tensors for Megatron. One that is missing or left over is refused.

    Args:
        pool: the tensors, from `under_usual_keys`. Experts may be fused or apart.
        config: the model's `config.json`.

    Returns:
        The tensors by Megatron's keys.
    """
    model, tensors = _Model(config, block="mlp"), dict[str, LazyTensor]()
    for ours, theirs, moe in model.moe_layers():
        fused = f"{theirs}gate_up_proj" in pool  # as transformers 5 holds them in memory
        names = ("gate_up_proj", "down_proj")
        for name, (stack, links) in zip(names, model.experts(theirs, moe), strict=True):
            tensors[ours + stack] = (
                pool.take(theirs + name, (len(links), *links[0].shape))
                if fused
                else stacked([link.join(pool) for link in links])
            )
        tensors |= stamped(ours, moe)
    for link in model.links():
        if link.only_theirs:
            for key in link.theirs.keys() & pool.left.keys():
                pool.take(key, link.theirs[key])
        elif link.only_ours:
            tensors[link.ours] = _zeros(link.shape, tensors[megatron.EMBEDDING].dtype)
        else:
            tensors[link.ours] = link.join(pool)
    if config.get(sparse.KEY):
        tensors |= sparse.take_from_transformers(pool)
    depth, more = model.options["num_hidden_layers"], config.get("num_nextn_predict_layers") or 0
    _leave_out_prediction(pool, [f"model.layers.{at}." for at in range(depth, depth + more)])
    pool.finish()
    return tensors


def _leave_out_prediction(pool: TensorPool, prefixes: list[str]) -> None:
    if keys := [key for key in pool.left if key.startswith(tuple(prefixes))]:
        warnings.warn(_NO_MTP, stacklevel=1)
    for key in keys:
        del pool.left[key]


def from_megatron(saved: Mapping[str, LazyTensor], config: dict[str, Any]) -> dict[str, LazyTensor]:
    """Rearrange a Megatron model's tensors for transformers, without the vocabulary's padding.

    Args:
        saved: by Megatron's keys.
        config: the `config.json` that is written with them.

    Returns:
        The tensors by transformers' keys, each expert apart, as its versions 4 and 5 both load.
    """
    model, tensors = _Model(config), sparse.for_transformers(saved)
    norm = "input_layernorm." if model.options["kv_lora_rank"] else _INPUT_NORM
    weights = {
        re.sub(rf"input_layernorm\.|{re.escape(_INPUT_NORM)}", norm, key): tensor
        for key, tensor in saved.items()
        if not (key.endswith(stamp.KEY) or megatron.LAYOUT.search(key))
    }
    pool, dtype = TensorPool(weights, "the checkpoint"), saved[megatron.EMBEDDING].dtype
    _leave_out_prediction(pool, ["mtp."])
    for link in model.links():
        if link.only_theirs or (link.ours.endswith(_EXPERT_BIAS) and link.ours not in pool):
            tensors |= {key: _zeros(shape, dtype) for key, shape in link.theirs.items()}
            continue
        shape = link.shape
        if link.ours.startswith(("embedding.", "output_layer.")):  # Megatron pads the vocabulary
            shape = (max(pool.shape(link.ours)[0], shape[0]), *shape[1:])
        whole = pool.take(link.ours, shape)
        if not link.only_ours:
            tensors |= link.split(whole)
        elif whole.read().any():
            raise ConfigError(
                f"{link.ours} cannot be converted: it is not zero, and "
                f"{model.family.architecture} has no such bias"
            )
    for ours, theirs, moe in model.moe_layers():
        for stack, links in model.experts(theirs, moe):
            whole = pool.take(ours + stack, (len(links), *links[0].shape))
            for at, link in enumerate(links):
                tensors |= link.split(whole.at(at))
    pool.finish()
    return tensors
