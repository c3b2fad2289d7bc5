"""A stamp means for ever what it meant when it was written."""

import ast
import inspect
import json
from dataclasses import MISSING

import pytest
import torch

from moe_layers import Capacity, MoE, MoEConfig, Routing, SparseAttention, layouts, stamp
from moe_layers.options import flatten, options_of
from support.processes import FIXTURES

FROZEN = stamp.FORMAT_1_DEFAULTS
GROUPS = ("Routing", "Noise", "Losses", "Capacity", "Shared")
# Options whose default has changed on purpose since their entry was frozen, with today's default.
CHANGED_DEFAULTS = {}
# The attention's stamp holds `block` and `causal`, and its attention layout is saved whole. Of its
# other arguments, these change the output: a checkpoint of format 1 assumes the values here.
ATTENTION_ASSUMES = {"scale": None, "softcap": None}
ATTENTION_SAVES = {"layout", "num_heads", "max_seq_length", "causal"}
ATTENTION_IGNORES = {"dropout", "backend", "groups", "device"}


def todays_defaults():
    declared = options_of(MoEConfig)
    values = flatten(MoEConfig(2, 2, 2, capacity=Capacity())) | {"capacity.factor": None}
    return {
        path: value
        for path, value in values.items()
        if declared[path].rule.affects != "speed" and declared[path].default is not MISSING
    }


def test_every_option_has_a_frozen_default():
    missing = {path: value for path, value in todays_defaults().items() if path not in FROZEN}
    assert not missing, (
        f"add {missing} to FORMAT_1_DEFAULTS in moe_layers/stamp.py. The value must be the one "
        "with which the layer behaves as it did before the option existed"
    )
    assert FROZEN.keys() <= todays_defaults().keys(), "stored stamps may state a removed option"


def test_no_default_changes_unnoticed():
    expected = FROZEN | CHANGED_DEFAULTS
    changed = {
        path: new for path, new in todays_defaults().items() if expected.get(path, new) != new
    }
    assert not changed, (
        f"leave FORMAT_1_DEFAULTS as it is: stored checkpoints rely on it. If the new default is "
        f"meant, add {changed} to CHANGED_DEFAULTS in this file"
    )


def test_the_frozen_defaults_are_those_of_the_first_release():
    surface = json.loads((FIXTURES / "release_0_1/core.json").read_text())
    own = surface["moe_layers.MoEConfig"]["defaults"]
    texts = {name: own[name] for name in ("top_k", "activation", "bias", "dropout")}
    for group in GROUPS:
        members = surface[f"moe_layers.{group}"]["defaults"]
        texts |= {f"{group.lower()}.{name}": text for name, text in members.items()}
    released = {path: ast.literal_eval(text) for path, text in texts.items()}
    assert {path: FROZEN[path] for path in released} == released | {"capacity.factor": None}


def test_a_stamp_follows_the_table_and_not_todays_defaults(monkeypatch):
    config = MoEConfig(8, 6, 4, routing=Routing(renormalize=True), capacity=Capacity())
    silent = stamp.encode(config)
    assert stamp.config_of(silent) == config
    # As if the defaults had been these when the stamp was written.
    monkeypatch.setitem(FROZEN, "activation", "gelu")
    monkeypatch.setitem(FROZEN, "capacity.minimum", 3)
    read = stamp.config_of(silent)
    assert (read.activation, read.capacity.minimum) == ("gelu", 3)
    with pytest.raises(ValueError, match="activation is 'swiglu' here and 'gelu' in the"):
        stamp.check(silent, config)
    assert stamp.config_of(stamp.encode(config)) == config


def test_the_attentions_stamp_and_what_it_assumes():
    saved = SparseAttention(layouts.Fixed(block=32), 2, 64, True).state_dict()
    assert saved["layout_version"].tolist()[:3] == [1, 32, 1]
    arguments = inspect.signature(SparseAttention).parameters
    others = arguments.keys() - ATTENTION_SAVES - ATTENTION_IGNORES
    assert {name: arguments[name].default for name in others} == ATTENTION_ASSUMES, (
        "a default that stored checkpoints assume must stay. Enter a new argument in this file: "
        "in ATTENTION_SAVES if the state dict holds it, in ATTENTION_IGNORES if it does not change "
        "the output in evaluation, and else in ATTENTION_ASSUMES"
    )


def test_a_stamp_that_was_averaged_with_another_names_the_command():
    first, second = (MoE(MoEConfig(8, 6, 4, dropout=rate)).state_dict() for rate in (0.0, 0.1))
    mean = torch.div(first[stamp.KEY] + second[stamp.KEY], 2, rounding_mode="floor")
    with pytest.raises(ValueError, match=r"damaged.*average_checkpoints\.py.*`moe-layers average`"):
        MoE(MoEConfig(8, 6, 4)).load_state_dict(first | {stamp.KEY: mean})
