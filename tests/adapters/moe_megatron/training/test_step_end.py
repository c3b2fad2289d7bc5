"""The balancing bias moves whichever function ends the step, and whichever config holds it."""

from support.megatron_flags import SPEC


def test_a_scripts_own_finalizer_on_another_config_moves_the_bias(one_rank, tiny):
    routing = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
    ((called, bias),) = one_rank.bias_after_finalizing(f"{tiny} {SPEC} {routing}")
    assert called
    assert bias.any()
