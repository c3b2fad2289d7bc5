"""Megatron's FSDP wrappers refuse our layer."""

from support.megatron_flags import SPEC


def test_each_wrapper_is_refused_by_its_flag_on_every_rank(two_ranks, tiny):
    cases = two_ranks.of("support.megatron_optimizers")
    flags = ["--use-megatron-fsdp", "--use-torch-fsdp2", "--use-megatron-fsdp"]
    for messages in cases.fsdp_refusals(f"{tiny} {SPEC} --expert-model-parallel-size 2"):
        for flag, message in zip(flags, messages, strict=True):
            assert f"cannot honour {flag}" in message
            assert "--use-distributed-optimizer" in message
