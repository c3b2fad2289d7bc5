"""A user's own fairseq model that holds `MoE`, in any wrapper and with any groups."""

import dataclasses
import shutil

import pytest
import torch
import torch.nn.functional as F
from fairseq import checkpoint_utils
from fairseq.distributed import FullyShardedDataParallel
from fairseq.trainer import Trainer
from torch import nn

from moe_fairseq.model.architectures import moe_layers_of
from moe_fairseq.training.choose_trainer import trainer_for
from moe_layers import Losses
from moe_layers.checkpoint.model_state import by_plain_name
from support import fairseq_cases
from support.fairseq_runs import OWN, USER_DIR, build
from support.oracle import assert_close
from support.processes import ROOT, run

SGD = f"{OWN} --optimizer sgd --momentum 0.9 --lr 0.05 --clip-norm 0.4 --ddp-backend legacy_ddp"
SGD += " --disable-validation"
BIAS = "stack.block0.mixture.router.balancing.bias"


def saved(folder):
    """The last checkpoint's weights, biases, stamps and momenta, by name."""
    state = torch.load(folder / "checkpoint_last.pt", weights_only=False)
    moments = state["last_optimizer_state"]["state"]
    return state["model"] | {
        f"{index}.{key}": value for index, one in moments.items() for key, value in one.items()
    }


def assert_same_run(folder, expected):
    torch.testing.assert_close(saved(folder), saved(expected), atol=2e-6, rtol=2e-5)


def train(data, flags, out):
    return fairseq_cases.train(data, flags, out, dumps=False)


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    """No wrapper and no groups. With 4 batches in a step, the sixth step has a dummy."""
    out = tmp_path_factory.mktemp("alone")
    return train(data, f"{SGD} --update-freq 4 --max-update 7", out) | {"out": out}


@pytest.mark.parametrize("wrapped", ["", "--wrapped"])
@pytest.mark.parametrize("weight", [None, 100])
def test_the_routers_losses_count_and_are_logged(data, wrapped, weight):
    def built(flags):
        torch.manual_seed(0)
        return build(data, f"{OWN} {flags}")

    plain, _, batch = built("")
    outputs, size = [], batch["ntokens"]
    for layer in moe_layers_of(plain):
        layer.register_forward_hook(lambda _, __, out: outputs.append(out))
    logits = plain(**batch["net_input"]).transpose(1, 2)
    expected = F.cross_entropy(logits, batch["target"], ignore_index=1, reduction="sum")
    for index, out in enumerate(outputs):
        losses = (weight or 0.5 + index) * out.balance_loss + 0.01 * out.z_loss
        expected = expected + size * losses / len(outputs)
    (8 * expected).backward()

    model, criterion, _ = built(wrapped + (f" --moe-gate-loss-wt {weight}" if weight else ""))
    for scale in (0, 8):  # as fairseq scales a dummy batch's loss, and any loss in fp16
        loss, _, log = criterion(model, batch)
        torch.testing.assert_close(loss, expected)
        loss *= scale
        loss.backward()
    gate = size * sum(out.balance_loss for out in outputs) / len(outputs)
    torch.testing.assert_close(log["moe_gate_loss"], gate)
    assert_close(
        *(
            {k: p.grad for k, p in by_plain_name(dict(m.named_parameters())).items()}
            for m in (model, plain)
        )
    )
    for found, once in zip(moe_layers_of(model), moe_layers_of(plain), strict=True):
        assert torch.equal(found.router.balancing.own_load, 2 * once.router.balancing.own_load)


def test_a_call_that_passes_the_hooks_by_is_refused(data):
    model, criterion, batch = build(data, f"{OWN} --blocks 1")
    block = model.stack["block0"]
    block.forward = lambda x, padding: block.mixture.forward(x, padding).hidden
    with pytest.raises(ValueError, match=r"miss its balance loss: call `layer\(x\)`"):
        criterion(model, batch)
    criterion.gate_loss_weight = 0
    with pytest.raises(ValueError, match="miss its balance loss"):  # its z-loss
        criterion(model, batch)
    block.mixture.config = dataclasses.replace(block.mixture.config, losses=Losses())
    loss, _, log = criterion(model, batch)
    assert loss == log["inner_loss"]


def test_under_fairseqs_fsdp_it_keeps_the_stock_trainer(data, caplog):
    """The wrapper's constructor needs a GPU, so only the choice of the trainer is tested."""
    nn.Module.__init__(wrapper := object.__new__(FullyShardedDataParallel))
    wrapper.inner, criterion, _ = build(data, f"{OWN} --blocks 1")
    assert trainer_for(Trainer, wrapper, criterion) is Trainer
    assert "must call moe_layers.update_balance" in caplog.text


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (2, "--groups none --update-freq 2"),
        (2, "--groups none,expert2 --update-freq 2 --ddp-backend pytorch_ddp"),
        (2, "--groups tensor2 --update-freq 4"),
        (4, "--groups strided,expert4,expert2,none"),
    ],
)
def test_it_equals_one_process(ranks, alone, data, tmp_path, size, flags):
    found = ranks[size].train(
        data, f"{SGD} --wrapped {flags} --max-update 7", tmp_path, dumps=False
    )
    assert max(alone["norms"]) > 0.4, "clipping took effect"
    for result in found:
        assert result["norms"] == pytest.approx(alone["norms"], rel=2e-5)
    assert saved(tmp_path)[BIAS].any()
    assert_same_run(tmp_path, alone["out"])


def test_without_the_plugin_in_its_user_dir_it_is_saved_whole_and_moves(
    ranks, alone, data, tmp_path
):
    """Its criterion has one of our names, too, and adds `aux_loss` by itself."""
    shutil.copytree(ROOT / "tests/support/own_fairseq_model", folder := tmp_path / "mine")
    with (folder / "__init__.py").open("a") as file:
        file.write(CRITERION)
    flags = f"{SGD} --groups expert2 --update-freq 2 --max-update 2".replace(str(USER_DIR), "mine")
    flags = flags.replace("--disable-validation", "")
    run(
        "torchrun", "--nproc-per-node", 2, "--rdzv-backend", "c10d", "--local-addr", "127.0.0.1",
        "--rdzv-endpoint", "127.0.0.1:0", "--no-python", "fairseq-train", data, *flags.split(),
        "--distributed-backend", "gloo", cwd=tmp_path, env={"OMP_NUM_THREADS": 1},
    )  # fmt: skip
    out = tmp_path / "checkpoints"
    train(data, f"{SGD} --update-freq 4 --max-update 4", out)
    ranks[4].train(data, f"{SGD} --wrapped --groups strided --max-update 7", out, dumps=False)
    assert_same_run(out, alone["out"])
    (model,), _ = checkpoint_utils.load_model_ensemble(
        [str(out / "checkpoint_last.pt")], {"groups": "none"}
    )
    assert len(moe_layers_of(model)[0].experts.w_in) == 4


CRITERION = """
from fairseq.criterions import cross_entropy, register_criterion

@register_criterion("moe_cross_entropy", dataclass=cross_entropy.CrossEntropyCriterionConfig)
class MoECrossEntropyCriterion(cross_entropy.CrossEntropyCriterion):
    def forward(self, model, sample, reduce=True):
        losses, layers = [], [one for one in model.modules() if isinstance(one, MoE)]
        hooks = [x.register_forward_hook(lambda *a: losses.append(a[2].aux_loss)) for x in layers]
        loss, size, log = super().forward(model, sample, reduce)
        for hook in hooks:
            hook.remove()
        return loss + size * sum(losses) / len(losses), size, log
"""


def test_training_the_experts_alone_clips_them_and_moves_no_bias(two_ranks, data, tmp_path):
    flags = f"{SGD} --blocks 1 --trained experts --clip-norm 0.001 --max-update 2"
    expected = train(data, f"{flags} --update-freq 2", tmp_path / "alone")["norms"]
    for result in two_ranks.train(data, f"{flags} --groups expert2", tmp_path, dumps=False):
        assert result["norms"] == pytest.approx(expected, rel=2e-5)
    assert min(expected) > 0.001
    assert_same_run(tmp_path, tmp_path / "alone")
    assert not saved(tmp_path)[BIAS].any()
    train(data, f"{flags} --balance-when-frozen", tmp_path / "on_purpose")
    assert saved(tmp_path / "on_purpose")[BIAS].any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--groups incomplete", "groups do not span the 2 ranks"),
        ("--groups expert2,tensor2", "different tensor groups"),
        ("--global-batch 0.1", "Groups.create()"),
        ("--groups expert2 --trained experts", "use legacy_ddp"),
    ],
)
def test_what_would_be_wrong_is_refused(two_ranks, data, tmp_path, flags, message):
    for found in two_ranks.refusal(data, f"{OWN} {flags} --max-update 1", tmp_path, dumps=False):
        assert message in found


def test_a_subclass_of_the_trainer_gains_ours(two_ranks, data):
    for names in two_ranks.bases_of_own_trainer(data, f"{OWN} --blocks 1 --groups expert2"):
        assert names[1:5] == ["OwnTrainer", "SplitExpertsTrainer", "MoETrainer", "Trainer"]


def test_the_stock_trainers_checkpoint_resumes(two_ranks, data, tmp_path):
    """It counts one rank's batches, and under --fp16 on a GPU its optimizer's state is flat."""
    flags = f"{SGD} --blocks 1"
    two_ranks.train(data, f"{flags} --max-update 3", tmp_path / "whole", dumps=False)
    two_ranks.train(data, f"{flags} --max-update 2", tmp_path, dumps=False)
    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    del state["extra_state"]["moe_layout"]
    state["extra_state"]["train_iterator"]["iterations_in_epoch"] = 2
    optimizer = state["last_optimizer_state"]
    flat = torch.cat([one["momentum_buffer"].flatten() for one in optimizer["state"].values()])
    optimizer["state"], optimizer["param_groups"][0]["params"] = {0: {"momentum_buffer": flat}}, [0]
    for groups in ("none", "expert2"):
        torch.save(state, tmp_path / "checkpoint_last.pt")
        two_ranks.train(data, f"{flags} --groups {groups} --max-update 3", tmp_path, dumps=False)
        assert_same_run(tmp_path, tmp_path / "whole")


def test_a_stock_criterion_gets_a_warning(data, tmp_path, caplog):
    train(data, f"{OWN} --blocks 1 --criterion cross_entropy --max-update 1 --no-save", tmp_path)
    assert "--criterion cross_entropy would leave out the balance loss" in caplog.text
