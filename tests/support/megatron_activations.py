"""Workers' functions for gated activations. Megatron's functions cannot be sent to a worker."""

from support import megatron_cases as cases  # isort: skip

from megatron.core.fusions.fused_bias_geglu import quick_gelu

_QUICK_GEGLU = {"activation_func": quick_gelu, "gated_linear_unit": True}


def beside_megatrons_own(flags, steps):
    fields = _QUICK_GEGLU if "--quick-geglu" in flags else {}
    return cases.beside_megatrons_own(flags.replace("--quick-geglu", ""), steps, **fields)
