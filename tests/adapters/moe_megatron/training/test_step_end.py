"""The balancing bias moves once a step, however the model is trained, unless it is frozen."""

import pytest
import torch

from support.megatron_flags import SPEC

BIAS = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"


def test_a_scripts_own_finalizer_on_another_config_moves_the_bias(one_rank, tiny):
    ((called, bias),) = one_rank.bias_after_finalizing(f"{tiny} {SPEC} {BIAS}")
    assert called
    assert bias.any()


@pytest.mark.parametrize("how", ["requires_grad", "frozen_expert_bias"])
def test_a_frozen_layers_bias_stands_still(one_rank, tiny, how):
    ((frozen, trained),) = one_rank.biases_with_a_frozen_layer(f"{tiny} {SPEC} {BIAS}", how)
    assert not frozen.any()
    assert trained.any()


def test_counts_and_biases_do_not_depend_on_recomputation(one_rank, tiny):
    flags = f"{tiny} {SPEC} {BIAS} --num-layers 4 --moe-layer-freq [1,0,1,0] --swiglu "
    flags += "--disable-bias-linear --moe-shared-expert-intermediate-size 8 "
    flags += "--moe-dropout 0.1 --moe-input-jitter-eps 0.1 --hidden-dropout 0.1 "
    flags += "--moe-router-load-balancing-type global_aux_loss"
    ((records, biases),) = one_rank.records_and_biases(flags, 2)
    for way in (
        "full --recompute-method uniform --recompute-num-layers 2",
        "full --recompute-method block --recompute-num-layers 1",
        "selective --recompute-modules moe",
        "selective --recompute-modules moe_act mlp core_attn",
        "selective --recompute-modules moe shared_experts",
    ):
        (found,) = one_rank.records_and_biases(f"{flags} --recompute-granularity {way}", 2)
        assert found[0] == records, way
        assert torch.equal(found[1], biases), way


def test_a_recomputed_layer_trains_above_frozen_ones(one_rank, tiny):
    flags = f"{tiny} {SPEC} --recompute-granularity selective --recompute-modules moe"
    assert one_rank.gradient_above_frozen_layers(flags)[0].any()
