"""Each peer's routing, as values of `MoEConfig`'s options by path."""

from collections.abc import Callable, Mapping
from typing import Any

from moe_layers.options import Option, Rule

Values = dict[str, Any]


def _switch(_: Values) -> Values:
    return {"noise.jitter": 0.01, "capacity.factor": 1.25, "capacity.eval_factor": 2.0}


def _gshard(_: Values) -> Values:
    return {
        "noise.second_expert": "random",
        "losses.counting": "first",
        "capacity.factor": 1.0,
        "capacity.overflow": "choice",
    }


def _transformers(sizes: Values) -> Values:
    # Its balance loss is k at an even load, where ours is 1.
    return {"losses.balance": 0.001 * sizes["top_k"]}


def _deepseek_v3(sizes: Values) -> Values:
    experts = sizes["num_experts"]
    grouped = experts % 8 == 0 and experts >= max(16, 2 * sizes["top_k"])
    groups = {"routing.groups": 8, "routing.top_groups": 4} if grouped else {}
    return groups | {
        "routing.group_rank_by": min(2, experts),
        "routing.score": "sigmoid",
        "routing.scale": 2.5,
        "routing.balancing_bias": True,
        "losses.balance": 0.0,
        "losses.sequence": 0.0001,
        "shared.hidden_dim": sizes["hidden_dim"],
    }


def _tutel(_: Values) -> Values:
    return {
        "losses.counting": "first",
        "capacity.factor": 1.0,
        "capacity.rounding": "per_choice",
        "capacity.overflow": "choice",
    }


def _deepspeed(sizes: Values) -> Values:
    """It has three routers, for k = 1, k = 2 and the rest."""
    of_this_k: Values = {
        1: {"capacity.overflow": "random"},
        2: {
            "capacity.overflow": "choice",
            "noise.second_expert": "sampled",
            "losses.counting": "first",
        },
    }.get(sizes["top_k"], {"capacity.overflow": "score"})
    return of_this_k | {
        "routing.renormalize_after_drop": True,
        "capacity.factor": 1.0,
        "capacity.minimum": 4,
    }


def _fairseq(sizes: Values) -> Values:
    return _tutel(sizes) | {
        "routing.renormalize_after_drop": True,
        "noise.second_expert": "sampled",
        "losses.balance": 1.0,
        "capacity.eval_fraction": 0.25,
    }


# Name -> (top_k, the other values given the sizes).
_PRESETS: dict[str, tuple[int, Callable[[Values], Values]]] = {
    "switch": (1, _switch),
    "gshard": (2, _gshard),
    "mixtral": (2, _transformers),
    "qwen3": (8, _transformers),
    "deepseek_v3": (8, _deepseek_v3),
    "tutel": (2, _tutel),
    "deepspeed": (1, _deepspeed),
    "fairseq": (2, _fairseq),
}
PRESET = Option(
    "preset",
    str,
    True,
    None,
    Rule("a peer's routing, which the other options override", choices=tuple(_PRESETS)),
)
# Giving the option on the left withdraws the preset's value for the one on the right.
_WITHDRAWS = {
    "capacity.eval_factor": "capacity.eval_fraction",
    "capacity.eval_fraction": "capacity.eval_factor",
}


def fill(name: str | None, given: Mapping[str, Any]) -> Values:
    """`given`, and the preset's values for the rest. A given None asks for the plain default."""
    if PRESET.check(name) is None:
        return dict(given)
    top_k, values_for = _PRESETS[str(name)]
    sizes = dict(given) | {"top_k": given.get("top_k") or top_k}
    withdrawn = {_WITHDRAWS[path] for path in _WITHDRAWS if given.get(path) is not None}
    if given.get("routing.groups", 0) in (1, None):
        withdrawn.add("routing.top_groups")
    values = {path: value for path, value in values_for(sizes).items() if path not in withdrawn}
    return values | sizes
