"""The twins of RoBERTa, BART and the speech models, beside the stock models and one process."""

import functools
import math
import re
import shutil

import pytest
import torch
from fairseq import metrics, models
from omegaconf import OmegaConf

from moe_fairseq.checkpoint.shadows import drop_shadows
from moe_fairseq.model.architectures import MODELS, MoEModel, moe_layers_of
from moe_fairseq.training import refusals
from moe_layers import SparseAttention, average_checkpoints, upcycle_checkpoint
from moe_layers.convert.formats import fairseq as fairseq_format
from moe_layers.monitoring.gradient_dump import largest_differences
from support import fairseq_runs
from support import fairseq_twins as twins
from support.fairseq_twins import EXPERTS, FAMILIES, FINE_TUNING, RUN

STEPS = "--max-update 2 --disable-validation"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return twins.write_data(tmp_path_factory.mktemp("twins"))


@pytest.fixture(scope="module")
def pretrained(root):
    """Gives a family's dense checkpoint, the upcycled one, and the flags that upcycling printed."""

    @functools.cache
    def of(name):
        family, out = FAMILIES[name], root / name
        fairseq_runs.train(root / family.folder, f"{family.dense} {STEPS}", out, metrics=False)
        dense, moe = out / "checkpoint_last.pt", out / "moe.pt"
        return dense, moe, " ".join(upcycle_checkpoint(dense, moe, {"num_experts": 4}, every=2))

    return of


def on_two_ranks_as_on_one(two_ranks, data, flags, out):
    alone = twins.train(data, f"{flags} --update-freq 2", out / "alone")
    flags += " --moe-expert-parallel-size 2"
    found, _ = two_ranks.of(twins.__name__).train(data, flags, out / "split")
    for step in (1, 2):
        errors = largest_differences(out / "split/gradients", out / "alone/gradients", step)
        assert {"experts", "router"} <= errors.keys()
        assert max(errors.values()) <= 2e-5, (step, errors)
    for ours, expected in zip(found["metrics"], alone["metrics"], strict=True):
        assert ours["tokens_per_expert"] == expected["tokens_per_expert"]
        for key in ("loss", "balance_loss", "grad_norm"):
            assert ours[key] == pytest.approx(expected[key], rel=2e-5)
    halves = [weight for name, weight in found["weights"].items() if name.endswith("experts.w_in")]
    assert {len(weight) for weight in halves} == {2}
    saved = torch.load(out / "split/checkpoint_last.pt", weights_only=False)["model"]
    torch.testing.assert_close({name: saved[name] for name in alone["weights"]}, alone["weights"])
    return alone


@pytest.mark.parametrize("name", FAMILIES)
def test_a_dense_checkpoint_loads_and_upcycles_with_the_same_loss(root, pretrained, name):
    family, (dense, moe, _) = FAMILIES[name], pretrained(name)
    twin, criterion, batch = twins.build(root / family.folder, family.twin)
    stock = twins.load(dense)
    expected = float(twins.loss_of(stock, criterion, batch)[0])
    twin.load_state_dict(stock.state_dict())
    assert twins.loss_of(twin, criterion, batch)[0] == pytest.approx(expected, rel=1e-6)
    upcycled = twins.load(moe)
    found, log = twins.loss_of(upcycled, criterion, batch)
    assert found == pytest.approx(expected, rel=1e-6)
    assert log["moe_layer_calls"] == (2 if "decoder" in family.sizes else 1)
    with pytest.raises(ValueError, match=r"layers\.1 is an MoE layer here .* `moe-layers upcycle`"):
        upcycled.load_state_dict(stock.state_dict())


@pytest.mark.parametrize("name", FAMILIES)
def test_split_experts_train_as_one_process(root, pretrained, two_ranks, tmp_path, name):
    """From the upcycled model, with the flags that were printed for it."""
    family, (_, moe, printed) = FAMILIES[name], pretrained(name)
    flags = f"{RUN} {family.task} {printed} --finetune-from-model {moe} {STEPS}"
    flags += " --checkpoint-activations" * (name in ("mbart", "wav2vec2"))
    on_two_ranks_as_on_one(two_ranks, root / family.folder, flags, tmp_path)


@pytest.mark.parametrize("name", ["roberta", "bart"])
def test_a_classification_head_is_fine_tuned(root, pretrained, two_ranks, tmp_path, name):
    _, moe, printed = pretrained(name)
    task = FINE_TUNING + " --add-prev-output-tokens --max-positions 1024" * (name == "bart")
    flags = f"{RUN} {task} {printed} --criterion moe_sentence_prediction"
    flags += f" --finetune-from-model {moe} --max-update 2"
    found = on_two_ranks_as_on_one(two_ranks, root / "labelled", flags, tmp_path)
    bits = found["metrics"][0]["loss"] / math.log(2)
    assert bits == pytest.approx(found["logged"]["inner_loss"], abs=1e-3)  # logged to 3 places
    assert 0 <= found["logged"]["accuracy"] <= 100


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("wav2vec2", "--task audio_finetuning --labels ltr --arch moe_wav2vec_ctc"),
        (
            "hubert",
            "--task hubert_pretraining --fine-tuning --single-target --pad-audio "
            "--labels ['ltr'] --max-sample-size 1000 --arch moe_hubert_ctc",
        ),
    ],
    ids=["wav2vec2", "hubert"],
)
def test_a_speech_model_is_fine_tuned_with_ctc(root, pretrained, two_ranks, tmp_path, name, task):
    dense, moe, _ = pretrained(name)
    # The pretraining's dictionary must come from the checkpoint.
    data = shutil.copytree(root / "speech", tmp_path / "data", ignore=lambda *_: ["dict.km.txt"])
    flags = f"{RUN} {task} --criterion moe_ctc --max-update 2"
    on_two_ranks_as_on_one(two_ranks, data, f"{flags} --w2v-path {moe}", tmp_path)
    average_checkpoints([tmp_path / "split"] * 2, tmp_path / "mean.pt")
    assert len(moe_layers_of(twins.load(tmp_path / "mean.pt"))) == 1
    with twins.quick_configs(), pytest.raises(ValueError, match=r"--moe-top-k .* the pretrained"):
        twins.build(data, f"{flags} --w2v-path {moe} --moe-top-k 1")

    def loss(more):
        model, criterion, batch = twins.build(data, f"{flags} --w2v-path {dense} {more}")
        torch.nn.init.eye_(model.w2v_encoder.proj.weight)
        return twins.loss_of(model, criterion, batch)[0]

    assert loss(EXPERTS) == pytest.approx(loss(""), rel=1e-6), "a dense one is upcycled"


def test_speech_to_text_starts_from_a_pretrained_encoder(root, pretrained):
    (dense, moe, _), flags = pretrained("s2t"), f"{FAMILIES['s2t'].twin} {EXPERTS}"
    with twins.quick_configs():
        model, *_ = twins.build(root / "speech", f"{flags} --load-pretrained-encoder-from {moe}")
    saved = torch.load(moe, weights_only=False)["model"]
    for name, weight in model.named_parameters():
        if name.endswith("experts.w_in"):
            assert torch.equal(weight, saved[name]) == name.startswith("encoder.")
    model, *_ = twins.build(root / "speech", f"{flags} --load-pretrained-encoder-from {dense}")
    key = "encoder.transformer_layers.1.moe_layer.experts.w_in"
    assert torch.equal(model.get_parameter(key), saved[key]), "a dense one is upcycled"


@pytest.mark.parametrize("name", ["roberta", "bart", "s2t", "wav2vec2", "hubert"])
def test_sparse_attention_that_sees_everything_gives_the_stock_loss(root, pretrained, name):
    family, stock = FAMILIES[name], twins.load(pretrained(name)[0])
    flags = f"{family.twin} --sparse-attention dense --sparse-attention-max-seq-length 64"
    model, criterion, batch = twins.build(root / family.folder, flags)
    model.load_state_dict(stock.state_dict())
    sparse = [module for module in model.modules() if isinstance(module, SparseAttention)]
    assert [one.causal for one in sparse] == [False] * 2 + [True] * 2 * ("decoder" in family.sizes)
    expected, _ = twins.loss_of(stock, criterion, batch)
    assert twins.loss_of(model, criterion, batch)[0] == pytest.approx(expected, rel=2e-5)


def test_a_checkpoints_positions_are_repeated_for_longer_documents(root, caplog):
    family, key = FAMILIES["roberta"], "encoder.sentence_encoder.embed_positions.weight"
    stock, criterion, batch = twins.build(root / "text", f"{family.dense} --max-positions 16")
    model, *_ = twins.build(root / "text", f"{family.twin} --max-positions 40")
    model.load_state_dict(stock.state_dict())
    rows = [0, 1, *range(2, 18), *range(2, 18), *range(2, 10)]
    assert torch.equal(model.get_parameter(key), stock.get_parameter(key)[rows])
    assert "16 positions are repeated to fill the 40" in caplog.text
    expected, _ = twins.loss_of(stock, criterion, batch)
    assert twins.loss_of(model, criterion, batch)[0] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("is_flat", [False, True], ids=["by_weight", "flat"])
def test_a_twin_resumes_the_stock_encoders_optimizer(root, tmp_path, is_flat):
    family = FAMILIES["roberta"]
    flags = f"{family.dense} --optimizer adam --disable-validation"
    fairseq_runs.train(root / "text", f"{flags} --max-update 1", tmp_path, metrics=False)
    state = torch.load(last := tmp_path / "checkpoint_last.pt", weights_only=False)
    saved, weights = state["last_optimizer_state"], [*twins.load(last).parameters()]
    expected = [saved["state"][at]["exp_avg"] for at in sorted(saved["state"])]
    twin = f"{flags} --arch moe_{family.arch}"
    if is_flat:  # as under --fp16 on a GPU
        parts = [saved["state"].get(at, {"exp_avg": one}) for at, one in enumerate(weights)]
        flat = {"exp_avg": torch.cat([part["exp_avg"].flatten() for part in parts])}
        optimizer = {"state": {0: flat}, "param_groups": [{"params": [0]}]}
        drop_shadows(optimizer, twins.build(root / "text", twin)[0])
        assert torch.equal(flat["exp_avg"], torch.cat([one.flatten() for one in expected]))
        return
    for words, out in ((flags, tmp_path / "stock"), (twin, tmp_path / "twin")):
        words += f" --restore-file {last} --max-update 2"
        fairseq_runs.train(root / "text", words, out, metrics=False)
    found, expected = (
        torch.load(tmp_path / f"{name}/checkpoint_last.pt", weights_only=False)["model"]
        for name in ("twin", "stock")
    )
    own = [key for key in expected if key.rpartition(".")[2] not in fairseq_format.SHADOWS]
    torch.testing.assert_close([found[key] for key in own], [expected[key] for key in own])


def test_an_indexers_dense_stage_is_refused_for_a_frozen_encoder(root, tmp_path):
    flags = f"{FAMILIES['s2t'].twin} --encoder-freezing-updates 5 --sparse-attention topk"
    flags += " --sparse-attention-scorer indexer --sparse-attention-dense-steps 2"
    flags += f" --sparse-attention-max-seq-length 64 {STEPS}"
    with pytest.raises(ValueError, match="--encoder-freezing-updates cannot be used with --sparse"):
        fairseq_runs.train(root / "speech", flags, tmp_path)


def test_hydra_keys_that_would_be_ignored_are_refused():
    given = {"_name": "moe_roberta", "moe_freq": 2, "moe_top_kk": 1, "moe_cmr": True}
    cfg = OmegaConf.create({"model": given | {"moe_fom": 0, "moe_of_my_own": 1}})
    misspelt, of_a_branch = refusals.of_any_twin(cfg, MoEModel())
    assert misspelt == "model.moe_top_kk is not known: did you mean model.moe_top_k?"
    assert of_a_branch.startswith("model.moe_cmr cannot be used")


@pytest.mark.parametrize("name", ["roberta", "wav2vec2", "hubert"])
def test_the_stock_criterions_metrics_are_kept(root, name):
    family = FAMILIES[name]
    model, criterion, batch = twins.build(root / family.folder, f"{family.twin} {EXPERTS}")
    stock = twins.build(root / family.folder, family.dense)[1]

    def logged(criterion):
        _, log = twins.loss_of(model, criterion, batch)
        with metrics.aggregate(new_root=True) as meters:
            criterion.reduce_metrics([log, log])
        return meters.get_smoothed_values()

    found, expected = logged(criterion), logged(stock)
    assert found["loss"] > found["inner_loss"] == expected.pop("loss")
    assert {key: found[key] for key in expected} == pytest.approx(dict(expected))


def test_wav2vecs_padding_reaches_no_expert_and_its_experts_are_drawn_as_its_layers(root):
    model, _, batch = twins.build(root / "speech", f"{FAMILIES['wav2vec2'].twin} {EXPERTS}")
    (layer,), seen = moe_layers_of(model), []
    layer.register_forward_hook(lambda _, __, out: seen.append(out.stats.tokens))
    padding = model(**batch["net_input"])["padding_mask"]
    assert seen == [(~padding).sum()] != [padding.numel()]
    assert layer.experts.w_in.std().item() == pytest.approx(0.02, rel=0.2)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("roberta", f"{EXPERTS} --ffn-reg-scale-factor 0.1", "--ffn-reg-scale-factor=0.1 cannot"),
        ("roberta", f"{EXPERTS} --decoder-moe-freq 1", "--decoder-moe-freq .* need decoder layers"),
        (
            "wav2vec2",
            f"{EXPERTS} --layer-type conformer",
            "no list of fairseq's transformer layers",
        ),
        ("hubert", "--sparse-attention bigbird", "add --sparse-attention-max-seq-length"),
    ],
)
def test_what_a_twin_cannot_honour_is_refused(root, name, flags, message):
    with pytest.raises(ValueError, match=message):
        twins.build(root / FAMILIES[name].folder, f"{FAMILIES[name].twin} {flags}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--moe-expert-parallel-size 2 --encoder-layerdrop 0.05", "--encoder-layerdrop cannot"),
        ("--moe-tensor-parallel-size 2", "--num-workers 0 cannot"),
    ],
)
def test_wav2vec_is_refused_where_ranks_would_disagree(root, two_ranks, tmp_path, flags, message):
    flags = f"{FAMILIES['wav2vec2'].twin} {EXPERTS} {flags}"
    assert all(message in one for one in two_ranks.refusal(root / "speech", flags, tmp_path))


def test_the_docs_and_the_converter_know_which_architectures_have_a_twin():
    page = (fairseq_runs.USER_DIR.parents[1] / "docs/fairseq.md").read_text()
    assert re.findall(r"`moe_(\w+)`", "".join(re.findall(r"^\|.*?\|(.*?)\|", page.partition(
        "## Architectures")[2].partition("\n## ")[0], re.M))) == [*MODELS]  # fmt: skip
    for arch, model in models.ARCH_MODEL_NAME_REGISTRY.items():
        if models.MODEL_REGISTRY[model].__module__.startswith("fairseq."):
            assert fairseq_format.is_plain_transformer(arch) == (model in MODELS[:2]), arch
            assert bool(re.fullmatch(fairseq_format._OTHER_TWINS, arch)) == (model in MODELS[2:])
            assert f"moe_{arch}" in models.ARCH_MODEL_REGISTRY or model not in MODELS
