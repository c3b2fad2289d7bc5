import shutil

import pytest

from moe_layers.convert.formats.megatron import folder_of
from moe_megatron.checkpoint import retention


@pytest.fixture
def root(tmp_path):
    for step, loss in {1: float("nan"), 2: 0.5, 3: 0.7, 4: None, 5: None, 6: 0.6, 9: 0.1}.items():
        (folder := folder_of(tmp_path, step)).mkdir()
        if step != 5:  # that save was interrupted
            (folder / "metadata.json").touch()
        if loss is not None:
            retention.record_loss(folder, loss)
    return tmp_path


def steps_in(root):
    return sorted(int(one.name[5:]) for one in root.glob("iter_???????"))


def test_only_whole_ones_count_and_nothing_else_is_touched(root):
    for name in ("release", "iter_0000001.mine"):
        (root / name).mkdir()
    folder_of(root, 0).symlink_to(root / "release")
    retention.prune(root, 6, 2)
    assert steps_in(root) == [0, 2, 4, 6, 9]
    assert len([*root.iterdir()]) == 7


def test_a_deletion_that_fails_leaves_no_half_checkpoint(root, monkeypatch, capsys):
    def half_way(folder):
        next(folder.iterdir(), folder / "none").unlink(missing_ok=True)
        raise OSError("Stale file handle")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", half_way)
        retention.prune(root, 6, 1)
    assert steps_in(root) == [2, 6, 9]
    assert "were not deleted: Stale file handle" in capsys.readouterr().err
    retention.prune(root, 9, 1)
    assert [*root.iterdir()] == [folder_of(root, 9)]


def test_nothing_is_deleted_while_the_best_is_unknown(root, capsys):
    (folder_of(root, 2) / "valid_loss.txt").write_bytes(b"\0\0\0")
    retention.prune(root, 6, 1)
    assert len(steps_in(root)) == 7
    assert "holds no number" in capsys.readouterr().err
