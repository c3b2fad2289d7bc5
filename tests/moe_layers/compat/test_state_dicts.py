"""The patches of torch's checkpoints are needed, and can be switched off."""

from support.ranks import Ranks

PATCHES = "experts_in_distributed_checkpoints,stamps_in_set_state_dict,attention_layouts_under_ddp"


def test_without_them_state_is_lost(tmp_path):
    with Ranks(2, "support.compat_cases") as ranks:  # new ones, since a patch lasts
        assert ranks.what_is_lost(tmp_path / "off", PATCHES)[1] == {"experts", "stamp", "layout"}
        assert ranks.what_is_lost(tmp_path / "on", "") == [set(), set()]
