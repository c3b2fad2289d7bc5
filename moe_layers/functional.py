"""The kernels as functions, for callers with their own routing, choice of blocks, and weights.

The experts have T tokens of width D with k choices each, and E experts of hidden width H. P is
2H for an activation with a gate, and H otherwise.
"""

import math

import torch
from torch import Tensor

from moe_layers.config import ACTIVATIONS, ATTENTION_BLOCKS, BACKENDS, GLU
from moe_layers.kernels.dropout import draw_keys
from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.ops.accumulation import Accumulator
from moe_layers.kernels.ops.attention import check as attention_check
from moe_layers.kernels.ops.attention import inputs as attention_inputs
from moe_layers.kernels.ops.attention import op as attention_op
from moe_layers.kernels.ops.derivatives import refuse_transforms
from moe_layers.kernels.ops.experts import Operands, feed_forward
from moe_layers.kernels.ops.experts_check import Variant, choose_backend, require_backend
from moe_layers.kernels.plans.documents import ids_on_host
from moe_layers.kernels.precision import autocast_dtype, compute_dtype
from moe_layers.kernels.select import FLOATS, INTEGERS
from moe_layers.kernels.torch_backend import portable
from moe_layers.options import ConfigError, suggest

__all__ = ["experts", "selected_attention"]

_PLAIN = GLU()


def experts(
    x: Tensor,
    experts: Tensor,
    scores: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    activation: str = "swiglu",
    backend: str = "auto",
    *,
    glu: GLU = _PLAIN,
    dtype: torch.dtype | None = None,
    dropout: float = 0.0,
    first_unit: int = 0,
    max_rows: int | None = None,
    accumulators: tuple[Accumulator | None, Accumulator | None] = (None, None),
) -> Tensor:
    """For each token, the sum over its choices of `score * expert(token)`.

    Every floating-point argument gets a gradient. Results are deterministic on one back end
    and device. The `triton` back end reads nothing back from the device.

    Args:
        x: [T, D] tokens.
        experts: [T, k] integers. A choice of E or more, or below 0, is skipped, whatever its score.
        scores: [T, k] weights of the choices, in any floating-point dtype.
        w_in: [E, P, D]. With a gate, the gate's rows come first.
        w_out: [E, D, H].
        b_in: [E, P], or None.
        b_out: [E, D], or None.
        activation: `swiglu`, `geglu`, `geglu_tanh`, `gelu`, `gelu_tanh`, `relu` or `squared_relu`.
        backend: `auto`, `triton`, `cpp` or `torch`.
        glu: The clamp, offset and sigmoid slope of an activation with a gate.
        dtype: The matmuls' dtype. By default it is autocast's, or that of `x` and the weights.
        dropout: The rate of dropout on the hidden units.
        first_unit: Under tensor parallelism, where this rank's hidden units start, so that ranks
            with equal seeds share one dropout mask.
        max_rows: A bound on the choices that are not skipped, which saves memory.
        accumulators: For `w_in` and `w_out`, where the kernels add their gradients. Such a weight
            is passed as its accumulator's `attach()`.

    Returns:
        [T, D], in `dtype`.

    Raises:
        ConfigError: An option is not allowed.
        ValueError: A tensor has the wrong shape, dtype or device.
        BackendError: The back end that was named cannot run.
    """
    _check_options(activation, backend, dtype, dropout)
    _check_glu(glu, activation)
    if max_rows is not None and (not isinstance(max_rows, int) or max_rows < 0):
        raise ConfigError(f"max_rows={max_rows!r} is not allowed: use a whole number, or None")
    weights = {"w_in": w_in, "w_out": w_out, "b_in": b_in, "b_out": b_out}
    _check_tensors(x, experts, scores, weights, may_mix=dtype is not None)
    _check_shapes(x, experts, scores, weights, activation)
    refuse_transforms((x, scores, w_in, w_out, b_in, b_out))
    dtype, experts = dtype or compute_dtype(x), experts.long()
    if exporting():
        return portable.feed_forward(
            x, experts, scores, w_in, b_in, w_out, b_out, activation, glu, dropout
        )
    keys = draw_keys(scores, first_unit) if dropout else None
    if backend == "auto":
        (count, width, hidden), k = w_out.shape, experts.shape[1]
        variant = Variant(
            width, hidden, count, k, activation, b_in is not None, keys is not None,
            clamp=glu.clamp, offset=glu.offset, sigmoid_slope=glu.sigmoid_slope,
        )  # fmt: skip
        backend = choose_backend(backend, x.device, dtype, *variant)
    else:
        require_backend(backend, x.device, dtype)
    operands = Operands(
        x=x, scores=scores, w_in=w_in, b_in=b_in, w_out=w_out, b_out=b_out, keys=keys,
        activation=activation, clamp=glu.clamp, offset=glu.offset, sigmoid_slope=glu.sigmoid_slope,
        dropout=float(dropout), dtype=dtype,
    )  # fmt: skip
    return feed_forward(backend, operands, experts, max_rows, accumulators)


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    block: int,
    causal: bool = True,
    backend: str = "auto",
    *,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Softmax attention in which each query token has its own key blocks for each key-value head.

    Results are deterministic on one back end and device. `blocks` is never read back from the
    device, and nothing of size queries x keys is built.

    Args:
        q: [batch, heads, queries, head_dim]. Fewer queries than keys line up with the last keys.
        k: [batch, key heads, keys, head_dim]. The key heads must divide the heads.
        v: [batch, key heads, keys, any width].
        blocks: [batch, key heads, queries, n] integers, in any order. Block j is the keys from
            `j * block` on. -1, a block past the last key, and a repeated block are skipped.
        block: Keys in a block: 16, 32, 64 or 128.
        causal: Whether a query sees no later key, even in a block that it chose.
        backend: `auto`, `triton`, `cpp` or `torch`.
        scale: The factor on the scores; by default `head_dim ** -0.5`.
        key_padding_mask: [batch, keys] bool, True on padding.
        document_ids: [batch, keys]. Wherever it changes, a document begins. A query's blocks are
            counted from the start of its own, and end with it.
        sink_logits: [heads]. One more score in each softmax, whose value is zero.
        softcap: Turns each score s into `softcap * tanh(s / softcap)`.
        dropout: The rate of dropout on the attention weights.

    Returns:
        [batch, heads, queries, the width of `v`], with zeros for a query that sees no key.

    Raises:
        ConfigError: An option is not allowed.
        ValueError: A tensor has the wrong shape, dtype or device.
        BackendError: The back end that was named cannot run.
    """
    _check_attention_options(block, causal, backend, scale, softcap, dropout)
    attention_inputs.check_tensors(
        q, k, v, blocks=blocks, key_padding_mask=key_padding_mask, document_ids=document_ids,
        sink_logits=sink_logits,
    )  # fmt: skip
    attention_inputs.check_extras(q, k.shape[2], key_padding_mask, document_ids, None, sink_logits)
    attention_inputs.check_blocks(blocks, q, k)
    attention_inputs.refuse_other_graphs(q, k, v, sink_logits)
    rising = blocks.sort().values.long()
    repeats = torch.nn.functional.pad(rising.diff() == 0, (1, 0))
    dtype = compute_dtype(q)
    operands = attention_op.Operands(
        q.to(dtype), k.to(dtype), v.to(dtype), block, causal,
        q.shape[3] ** -0.5 if scale is None else float(scale),
        sinks=sink_logits, padding=key_padding_mask, documents=ids_on_host(document_ids),
        keys=draw_keys(q[..., 0]) if dropout else None, blocks=rising.masked_fill(repeats, -1),
        dropout=float(dropout), softcap=float(softcap or 0),
    )  # fmt: skip
    return attention_op.OPS[attention_check.backend_for(backend, operands)].forward(*operands)[0]


def _check_attention_options(
    block: int, causal: bool, backend: str, scale: float | None, softcap: float | None, rate: float
) -> None:
    _check_options("swiglu", backend, None, rate)
    for name, value, is_allowed, remedy in (
        ("block", block, isinstance(block, int) and block in ATTENTION_BLOCKS, "16, 32, 64 or 128"),
        ("causal", causal, isinstance(causal, bool), "True or False"),
        ("scale", scale, scale is None or isinstance(scale, int | float), "a number, or None"),
        (
            "softcap", softcap,
            softcap is None or (isinstance(softcap, int | float) and 0 < softcap < math.inf),
            "a number above 0, or None",
        ),
    ):  # fmt: skip
        if not is_allowed:
            raise ConfigError(f"{name}={value!r} is not allowed: use {remedy}")


def _check_options(activation: str, backend: str, dtype: torch.dtype | None, rate: float) -> None:
    for name, value, known in (
        ("activation", activation, ACTIVATIONS),
        ("backend", backend, BACKENDS),
    ):
        if not isinstance(value, str) or value not in known:
            raise ConfigError(f"{name}={value!r} is not allowed: {suggest(str(value), known)}")
    if dtype is not None and dtype not in FLOATS:
        raise ConfigError(f"dtype={dtype!r} is not allowed: use one of {FLOATS}")
    if not isinstance(rate, int | float) or not 0 <= rate < 1:
        raise ConfigError(f"dropout={rate!r} is not allowed: use a number from 0 to below 1")


def _check_glu(glu: GLU, activation: str) -> None:
    if not isinstance(glu, GLU):
        raise ConfigError(f"glu={glu!r} is not allowed: use GLU(...)")
    for name, remedy in glu.conflicts(activation):
        raise ConfigError(f"glu.{name}={getattr(glu, name)!r} is not allowed: {remedy}")


def _check_tensors(
    x: Tensor, experts: Tensor, scores: Tensor, weights: dict[str, Tensor | None], may_mix: bool
) -> None:
    for name, tensor in ({"x": x, "experts": experts, "scores": scores} | weights).items():
        if tensor is None and name in ("b_in", "b_out"):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}: pass a tensor")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}: move it to {x.device}, where x is")
        if tensor.dtype not in (allowed := INTEGERS if name == "experts" else FLOATS):
            raise ValueError(f"{name} has dtype {tensor.dtype}: use one of {allowed}")
        if name in weights and tensor.dtype != x.dtype:
            castable = may_mix or autocast_dtype(x.device) is not None
            if not castable or torch.float64 in (x.dtype, tensor.dtype):
                raise ValueError(
                    f"{name} has dtype {tensor.dtype}, and x has {x.dtype}: "
                    "cast one of them, or use autocast"
                )


def _check_shapes(
    x: Tensor, experts: Tensor, scores: Tensor, weights: dict[str, Tensor | None], activation: str
) -> None:
    """The kernels would read outside a tensor of another shape."""

    def refuse(name: str, tensor: Tensor, needed: str) -> ValueError:
        return ValueError(f"{name} has shape {[*tensor.shape]}: it must be {needed}")

    w_out = weights["w_out"]
    assert w_out is not None
    if x.dim() != 2:
        raise refuse("x", x, "[tokens, model_dim]; flatten the batch")
    if experts.dim() != 2 or experts.shape[0] != x.shape[0] or experts.shape[1] == 0:
        raise refuse("experts", experts, f"[{x.shape[0]}, k], at least one choice for each token")
    if scores.shape != experts.shape:
        raise refuse("scores", scores, f"{[*experts.shape]}, like experts")
    if w_out.dim() != 3 or w_out.shape[1] != x.shape[1] or w_out.numel() == 0:
        raise refuse("w_out", w_out, f"[experts, {x.shape[1]}, hidden_dim], and not empty")
    count, width, hidden = w_out.shape
    projected = 2 * hidden if ACTIVATIONS[activation][1] else hidden
    shapes = (count, projected, width), (count, projected), (count, width)
    for name, shape in zip(("w_in", "b_in", "b_out"), shapes, strict=True):
        if (weight := weights[name]) is not None and weight.shape != shape:
            raise refuse(name, weight, f"{[*shape]}, for {activation} and w_out {[*w_out.shape]}")
    if not exporting() and experts.numel() >= 2**31:
        raise ValueError(
            f"tokens x top_k = {experts.numel()} in one call is not allowed: "
            "use a smaller batch, with fewer than 2**31"
        )
