"""Every field of Megatron's config is honoured, has no effect, or is refused by its flag."""

import pytest

from moe_megatron.config import fields
from support.megatron_flags import SPEC

CASES = "support.check_cases"


def test_every_field_that_megatrons_layer_reads_is_accounted_for(megatron):
    ((names, read),) = megatron.ranks(1).config_fields()
    lists = (fields.HONOURED, fields.NO_EFFECT, fields.REFUSED.keys())
    assert sum(map(len, lists)) == len(set().union(*lists)), "a field is in two lists"
    assert len(read) > 50
    assert (read | {name for name in names if "moe_" in name}) - set().union(*lists) == set()


def test_a_field_counts_as_a_mere_qualifier_only_while_what_it_qualifies_is_refused():
    by_value = {"transformer_impl", "moe_router_load_balancing_type"}  # see test_commands.py
    assert fields.QUALIFIERS.keys() - fields.REFUSED.keys() == by_value


def test_every_refused_field_is_refused_by_name(megatron, tiny):
    worker = megatron.ranks(1)
    (messages,) = worker.refusal_of_each(tiny, list(fields.REFUSED))
    assert len(messages) == len(fields.REFUSED.keys() & worker.config_fields()[0][0])
    assert {"cpu_offloading", "moe_token_dropping"} <= messages.keys()
    assert {name: text for name, text in messages.items() if f"{name}=" not in text} == {}


def test_the_flags_that_refusals_name_are_the_stock_scripts(newest):
    ((named, known),) = newest.ranks(1).of(CASES).stock_flags_of_refused_fields()
    assert {flag for flags in named.values() for flag in flags} - known == {
        "--hybrid-context-parallel",  # of 0.16
        "--kitchen-config-file",  # only where that library is installed
    }
    assert {name for name, flags in named.items() if not flags} == {
        "activation_func_fp8_input_store",
        "moe_token_dropping",
    }


def test_one_refusal_names_every_flag(one_rank, tiny):
    flags = "--moe-router-dtype fp64 --moe-token-dropping --activation-func-fp8-input-store"
    (message,) = one_rank.refusal(f"{tiny} {SPEC} --swiglu {flags}")
    assert len(message.splitlines()) == 3
    assert all(flag in message for flag in flags.split())


def test_only_graphs_that_leave_our_layer_outside_are_accepted(megatron, tiny):
    engine, local = {"cuda_graph_impl": "transformer_engine"}, {"cuda_graph_impl": "local"}
    cases = [
        ({"cuda_graph_scope": "moe_router"}, ""),  # no graphs are switched on
        (engine | {"cuda_graph_scope": "attn"}, ""),
        (engine | {"cuda_graph_scope": "attn,mlp", "moe_layer_freq": 2}, ""),
        ({"external_cuda_graph": True, "cuda_graph_scope": "attn"}, ""),
        (local | {"cuda_graph_scope": "attn,mamba", "is_hybrid_model": True}, ""),
        (engine, "the whole layer"),
        (engine | {"cuda_graph_scope": "full"}, "the whole layer"),
        ({"external_cuda_graph": True}, "the whole layer"),
        (engine | {"cuda_graph_scope": "attn,moe_router"}, "the scope moe_router"),
        ({"enable_cuda_graph": True, "cuda_graph_scope": "attn"}, "a local graph"),
        (local | {"cuda_graph_scope": "full_iteration"}, "the whole iteration"),
    ]
    (messages,) = megatron.ranks(1).of(CASES).graph_refusals(tiny, [case for case, _ in cases])
    for (case, expected), message in zip(cases, messages, strict=True):
        assert (expected in message) and bool(expected) == bool(message), case


@pytest.mark.parametrize("library", ["deepep", "hybridep"])
def test_replaced_libraries_are_not_needed_and_the_job_says_so_once(two_ranks, tiny, library):
    flags = (
        f"{tiny} {SPEC} --expert-model-parallel-size 2 --moe-token-dispatcher-type flex "
        f"--moe-flex-dispatcher-backend {library} --disable-bias-linear"
    )
    (line,), second = two_ranks.of(CASES).announced(flags)
    assert f"{library} is neither used nor needed" in line.lower()
    assert second == []
