"""A dispatcher from outside the packages, and ours with its stages taken apart."""

import pytest

from moe_layers import ConfigError, Groups, MoE, MoEConfig
from moe_layers.parallel.dispatch import AllToAll
from support import dispatcher_cases
from support.oracle import assert_close
from support.ranks import Ranks


@pytest.fixture(scope="module")
def two_ranks():
    with Ranks(2, "support.dispatcher_cases") as ranks:
        yield ranks


@pytest.mark.parametrize("way", ["outside", "by stages"])
def test_it_equals_one_process(two_ranks, way):
    whole = dispatcher_cases.results()
    for rank, found in enumerate(two_ranks.results(way)):
        own = {name: one.chunk(2)[rank] for name, one in whole.items() if "experts." in name}
        assert_close(found, whole | own | {name: whole[name][rank] for name in ("x", "y")})


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)], ids=["expert 2", "tensor 2"])
@pytest.mark.parametrize("routing", ["steered", "cosine", "residual"])
def test_the_stages_are_the_whole_layer_with_every_option(two_ranks, routing, sizes):
    for staged, whole in two_ranks.staged_and_whole(routing, *sizes):
        assert_close(staged, whole)


def test_what_cannot_dispatch_is_refused():
    config = MoEConfig(8, 8, 4)
    for wrong in ("all_to_all", AllToAll):
        with pytest.raises(ConfigError, match="use an object with the method `prepare`"):
            MoE(config, dispatcher=wrong)
    with pytest.raises(ConfigError, match="needs process groups"):
        AllToAll(config, Groups())
