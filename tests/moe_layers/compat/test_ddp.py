"""The patch that keeps `DistributedDataParallel` away from split experts is needed."""

import pytest

from support.ranks import Ranks


@pytest.mark.parametrize(
    ("skipped", "kept"), [("all", [True, True]), ("protect_experts_from_ddp", [True, False])]
)
def test_without_the_patch_every_rank_gets_the_experts_of_rank_0(skipped, kept):
    with Ranks(2, "support.compat_cases") as ranks:  # new ones, since the patch lasts
        assert ranks.keeps_its_experts_under_ddp(skipped) == kept
