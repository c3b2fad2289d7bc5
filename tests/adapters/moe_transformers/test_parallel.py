"""Two ranks against one process with eager experts."""

import pytest

from support.ranks import Ranks
from support.transformers_models import INDEXER, assert_same, gradients, tiny, tokens, with_layout

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, "support.transformers_cases", timeout=100) as workers:
        yield workers


def expected_of(model):
    model(tokens(), labels=tokens()).loss.backward()
    return gradients(model)


@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
def test_torchs_wrappers_with_experts_and_indexers(ranks, wrapper):
    expected = expected_of(with_layout(INDEXER, "qwen3_moe", experts="eager"))
    for found in ranks.gradients_under(wrapper):
        assert_same(found, expected)


def test_transformers_expert_parallelism(ranks, tmp_path):
    model = tiny(attention="eager", experts="eager")
    model.save_pretrained(tmp_path)
    expected = expected_of(model)
    for found in ranks.gradients_with_split_experts(tmp_path, tp_size=2, ep_size=2):
        assert_same(found, expected)
