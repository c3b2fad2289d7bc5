"""A refusal in the user's words: the flags behind a field of Megatron's config, and a remedy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from moe_layers.options import ConfigError
from moe_megatron.config.options import PluginOptions

_GRAPHS = "--cuda-graph-impl --enable-cuda-graph --external-cuda-graph"
# Where the stock script's flags are not simply the field's name. Some fields have none.
_FLAGS = {
    "activation_func": "--swiglu --squared-relu --quick-geglu",
    "activation_func_fp8_input_store": "",
    "cpu_offloading": "--cpu-offloading-num-layers",
    "cuda_graph_impl": _GRAPHS,
    "cuda_graph_modules": "--cuda-graph-modules --cuda-graph-scope",
    "expert_gtp_weight_remat_size": "--expert-tensor-parallel-num-weight-shards",
    "fp4": "--fp4-format",
    "fp8": "--fp8-format",
    "gtp_weight_remat_size": "--tensor-parallel-num-weight-shards",
    "moe_token_dropping": "",
    "num_moe_experts": "--num-experts",
    "quant_recipe": "--te-precision-config-file --kitchen-config-file --kitchen-recipe-number",
    "use_kitchen": "--kitchen-config-file --kitchen-recipe-number",
}


class Problem(NamedTuple):
    """One thing that is refused: the flags that ask for it, the message, and the fields."""

    flags: tuple[str, ...]
    message: str
    fields: tuple[str, ...] = ()


def flags_of(config: Any, field: str) -> tuple[str, ...]:
    """The flags on the command line that set `field`; if there are none, the usual one."""
    plain = "--" + field.replace("_", "-")  # our own script has this one for every field
    stock = _FLAGS.get(field, plain).split()
    typed = PluginOptions.of(config).typed_flags
    return tuple([flag for flag in dict.fromkeys([*stock, plain]) if flag in typed] or stock[:1])


def problem_with(config: Any, field: str, reason: str, remedy: str) -> Problem:
    """The refusal of the value that `field` has in `config`."""
    flags, setting = flags_of(config, field), f"{field}={getattr(config, field)!r}"
    named = f"{' and '.join(flags)} ({setting})" if flags else setting
    return Problem(flags, f"moe_megatron cannot honour {named}: {reason}. {remedy}", (field,))


def refuse(problems: Iterable[Problem]) -> None:
    """Raise a `ConfigError` with a line for each of the `problems`, if there are any."""
    if messages := [problem.message for problem in problems]:
        raise ConfigError("\n".join(messages))
