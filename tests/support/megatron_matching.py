"""What it means that our layer matches Megatron's own, or one process."""

import pytest
import torch

from moe_layers.monitoring.gradient_dump import largest_differences
from support.oracle import assert_close


def column(records, key):
    return [record[key] for record in records]


def assert_same_training(ranks):
    """`ranks` are the results of `megatron_cases.beside_megatrons_own`."""
    assert sum(len(ours["rerouted"]) for _, ours in ranks)
    for theirs, ours in ranks:
        assert ours["rerouted"].sum() <= 2
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)
        assert ours["losses"][-1] < ours["losses"][0]
        assert_close(ours["gradients"], theirs["gradients"])
        assert_close(ours["logged"], theirs["logged"])
        torch.testing.assert_close(ours["biases"], theirs["biases"], atol=0, rtol=0)


def assert_same_gradients(split, alone):
    """Of the first step, in two folders that `--gradients-dir` filled."""
    errors = largest_differences(split, alone, 1)
    assert {"experts", "router", "attention"} <= errors.keys()
    assert max(errors.values()) <= 2e-5, errors
