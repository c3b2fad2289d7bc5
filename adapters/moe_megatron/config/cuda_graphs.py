"""Which of Megatron's CUDA graphs leave our layer outside, in the spellings of every version."""

from collections.abc import Iterator
from typing import Any

from moe_megatron.config.problems import Problem, flags_of

FIELDS = (
    "cuda_graph_impl", "cuda_graph_modules", "cuda_graph_scope", "enable_cuda_graph",
    "external_cuda_graph",
)  # fmt: skip
_OUTSIDE = ("attn", "mamba", "mlp")  # `mlp` means the dense layers' alone


def scopes_of(config: Any) -> list[str]:
    """The names of the parts that are captured. No name means the whole layer."""
    names = []
    for field in ("cuda_graph_modules", "cuda_graph_scope"):
        value = getattr(config, field, None) or []
        parts = value.split(",") if isinstance(value, str) else value
        for part in parts if isinstance(parts, list | tuple) else [parts]:
            names.append(getattr(part, "name", part))
    return [name for name in names if name != "full"]


def implementation_of(config: Any) -> str:
    """`cuda_graph_impl`, as Megatron derives it from its deprecated fields."""
    if "full_iteration" in scopes_of(config):
        return "full_iteration"
    if getattr(config, "enable_cuda_graph", False):
        return "local"
    if getattr(config, "external_cuda_graph", False):
        return "transformer_engine"
    return str(config.cuda_graph_impl)


def _holder(config: Any) -> str | None:
    """What would capture our layer, if anything would."""
    implementation, scopes = implementation_of(config), scopes_of(config)
    in_inference = getattr(config, "inference_cuda_graph_scope", None)
    if implementation == "none":
        return None
    if implementation not in ("local", "transformer_engine"):
        return "a graph of the whole iteration"
    if getattr(in_inference, "name", in_inference) == "block":
        return "a graph of the whole block"
    if not scopes:
        return "a graph of the whole layer, which an empty scope means,"
    if inside := [name for name in scopes if name not in _OUTSIDE]:
        return f"the scope {' '.join(inside)}"
    # It captures whole layers, and only a hybrid stack has layers of attention alone.
    if implementation == "local" and ("mlp" in scopes or not config.is_hybrid_model):
        return "a local graph, which always covers a whole layer,"
    return None


def problems_of(config: Any) -> Iterator[Problem]:
    """The refusal of the graphs in `config`, if they would hold any part of our layer."""
    if not (holder := _holder(config)):
        return
    scopes, flags = scopes_of(config), flags_of(config, "cuda_graph_impl")
    flags += flags_of(config, "cuda_graph_modules") if scopes else ()
    kept = " ".join([name for name in scopes if name in _OUTSIDE] or ["attn"])
    yield Problem(
        flags,
        f"moe_megatron cannot honour {' and '.join(flags)} "
        f"(cuda_graph_impl={implementation_of(config)!r}): {holder} would capture our MoE layer. "
        f"Drop {'them' if flags[1:] else 'it'}, or use "
        f"--cuda-graph-impl transformer_engine --cuda-graph-scope {kept}",
        FIELDS,
    )
