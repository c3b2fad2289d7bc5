"""`register_moe_model` and `register_moe_criterion` on a user's own model and criterion."""

import argparse

import pytest
import torch
from fairseq import criterions, models
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.modules import TransformerEncoderLayer
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from fairseq.tasks import FairseqTask
from torch import nn

import moe_fairseq
from moe_fairseq.model.architectures import moe_layers_of
from moe_layers import MoE, MoEConfig, upcycle_checkpoint
from support import fairseq_twins as twins
from support.fairseq_runs import LM, OWN, build, train
from support.oracle import assert_close

TASK = OWN.partition(" --arch")[0]
DENSE = f"{TASK} --arch transformer_of_mine --criterion of_mine"
TWIN = f"{TASK} --arch moe_transformer_of_mine --criterion moe_of_mine"
EXPERTS = "--moe-freq 2 --moe-expert-count 4"


class Doubling(TransformerEncoderLayer):
    def forward(self, x, *arguments, **options):
        return 2 * super().forward(x, *arguments, **options)


class Gated(TransformerEncoderLayer):
    def forward(self, x, encoder_padding_mask):
        return self.fc2(self.activation_fn(self.fc1(x)) * 2)


class Tower(nn.Module):
    def __init__(self, variant):
        super().__init__()
        sizes = argparse.Namespace(
            encoder_embed_dim=8, encoder_ffn_embed_dim=12, encoder_attention_heads=2, dropout=0.0,
            activation_fn="gelu",
        )  # fmt: skip
        layers = [(Gated if variant == "gated" else Doubling)(sizes) for _ in range(2)]
        self.blocks = nn.ModuleList(layers[:1] * 2 if variant == "shared" else layers)

    def forward(self, x, padding):
        for block in self.blocks:
            x = block(x, padding)
        return x


@models.register_model("mine")
class Mine(models.BaseFairseqModel):
    supported_targets = ("future",)

    @staticmethod
    def add_args(parser):
        parser.add_argument("--variant", default="")

    @classmethod
    def build_model(cls, args, task):
        model, words = Mine(), len(task.target_dictionary)
        model.embed, model.project = nn.Embedding(words, 8), nn.Linear(8, words)
        model.tower = Tower(args.variant)
        if args.variant == "recomputed":
            checkpoint_wrapper(model.tower)
        return model

    def forward(self, src_tokens, **_):
        x = self.tower(self.embed(src_tokens).transpose(0, 1), src_tokens == 1)
        return self.project(x.transpose(0, 1))


@criterions.register_criterion("of_mine")
class OfMine(CrossEntropyCriterion):
    pass


moe_fairseq.register_moe_model("mine")
moe_fairseq.register_moe_criterion("of_mine")
models.register_model_architecture("mine", "transformer_of_mine")(vars)  # after its model's twin


def test_an_own_model_is_upcycled_trained_and_opened(data, tmp_path):
    steps = "--max-update 2 --disable-validation"
    train(data, f"{DENSE} {steps}", tmp_path, metrics=False)
    dense, moe = tmp_path / "checkpoint_last.pt", tmp_path / "moe.pt"
    state = torch.load(dense, weights_only=False)
    state["cfg"]["common"]["user_dir"] = "my_models"
    torch.save(state, dense)
    with pytest.raises(ValueError, match="add activation="):
        upcycle_checkpoint(dense, moe, {"num_experts": 4})
    options = {"num_experts": 4, "activation": "gelu"}
    words = " ".join(upcycle_checkpoint(dense, moe, options, every=2))
    assert "--arch moe_transformer_of_mine" in words
    _, criterion, batch = build(data, TWIN)
    expected, _ = twins.loss_of(twins.load(dense), criterion, batch)
    found, log = twins.loss_of(twins.load(moe), criterion, batch)
    assert found == pytest.approx(expected, rel=1e-6)
    assert log["moe_loads"].sum() == 2 * batch["ntokens"], "a mask that is passed by position"

    flags = f"{TASK} {words} --criterion moe_of_mine --finetune-from-model {moe} {steps}"
    lines = train(data, flags, tmp_path / "moe")
    assert [len(line["tokens_per_expert"]) for line in lines] == [1, 1]
    model = twins.load(tmp_path / "moe/checkpoint_last.pt")
    assert isinstance(model, moe_fairseq.register_moe_model("mine"))
    assert isinstance(model.tower.blocks[1], Doubling)


def test_recomputing_a_whole_stack_keeps_the_balance_losss_gradient(data):
    def gradients(variant):
        torch.manual_seed(0)
        model, criterion, batch = build(data, f"{TWIN} {EXPERTS} --moe-gate-loss-wt 5 {variant}")
        criterion(model, batch)[0].backward()
        return {name: p.grad for name, p in moe_layers_of(model)[0].named_parameters()}

    assert_close(gradients("--variant recomputed"), gradients(""))


def test_a_task_may_give_the_criterion_a_part_of_its_model(data):
    """As `multilingual_translation` does. The loads keep their rows."""
    model, criterion, batch = build(data, f"{TWIN} {EXPERTS}")
    criterion.logged_layers = (MoE(MoEConfig(4, 4, 4)), *moe_layers_of(model))
    assert criterion(model, batch)[2]["moe_loads"].sum(1).tolist() == [0, 2 * batch["ntokens"]]


def test_a_task_that_passes_the_criterion_by_is_refused(data, tmp_path, monkeypatch):
    def train_step(task, sample, model, criterion, optimizer, *_, **__):
        loss, size, log = OfMine.forward(criterion, model, sample)
        optimizer.backward(loss)
        return loss, size, log

    monkeypatch.setattr(FairseqTask, "train_step", train_step)
    with pytest.raises(ValueError, match="--task language_modeling would leave out the balance"):
        train(data, f"{TWIN} {EXPERTS} --max-update 1", tmp_path)


def test_a_shared_layer_gets_one_moe(data):
    model, criterion, batch = build(data, f"{TWIN} {EXPERTS} --variant shared --moe-freq 1")
    assert (len(moe_layers_of(model)), criterion(model, batch)[2]["moe_layer_calls"]) == (1, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--variant gated", r"Gated does not run fc2\("),
        ("--variant shared", r"tower\.blocks\.1 cannot .* also serves as a dense layer"),
        ("--sparse-attention bigbird", "add --sparse-attention-max-seq-length"),
    ],
)
def test_what_does_not_fit_an_own_model_is_refused(data, flags, message):
    def step():
        model, criterion, batch = build(data, f"{TWIN} {EXPERTS} {flags}")
        criterion(model, batch)

    with pytest.raises(ValueError, match=message):
        step()


@pytest.mark.parametrize(
    ("register", "name", "message"),
    [
        (moe_fairseq.register_moe_model, "robert", "did you mean roberta?"),
        (moe_fairseq.register_moe_model, "moe_bart", "takes our flags already"),
        (moe_fairseq.register_moe_criterion, "masked", "did you mean masked_lm?"),
        (moe_fairseq.register_moe_criterion, "moe_ctc", "has the routers' losses"),
    ],
)
def test_a_wrong_name_is_refused(register, name, message):
    with pytest.raises(ValueError, match=message):
        register(name)


@pytest.mark.parametrize(
    ("arch", "message"),
    [("moe_of_yours", "pass the --user-dir"), ("moe_lstm_lm", r'register_moe_model\("lstm_lm"\)')],
)
def test_a_checkpoint_of_an_unknown_twin_says_what_to_pass(arch, message):
    with pytest.raises(ValueError, match=message):
        models.build_model(argparse.Namespace(arch=arch), None)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused(data):
    for module in (build(data, LM)[0], nn.Sequential(MoE(MoEConfig(4, 4, 4)))):
        with pytest.raises(ValueError, match="TorchScript is not supported"):
            torch.jit.script(module)
