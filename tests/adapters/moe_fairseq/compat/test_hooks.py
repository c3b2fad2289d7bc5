"""Each patch of `hooks.py` is needed. That of the trainer's class has a probe: it lasts."""

import pytest
import torch
import wandb
from fairseq import utils
from fairseq.models.wav2vec import wav2vec2

from moe_fairseq.compat import hooks
from moe_fairseq.training.trainer import MoETrainer
from support.fairseq_runs import LM, build, train

pytestmark = pytest.mark.filterwarnings("ignore:moe-layers. the patch")


def skipping(name):
    return {"MOE_LAYERS_SKIP_PATCHES": name}


def test_without_dummy_batches_a_dummy_is_counted(data, tmp_path, monkeypatch):
    def tokens(out):
        flags = f"{LM} --moe-freq 2 --update-freq 2 --max-update 1"
        return train(data, flags, tmp_path / out)[0]["tokens"]

    step = MoETrainer.train_step
    monkeypatch.setattr(MoETrainer, "train_step", lambda self, batches: step(self, batches[:1]))
    alone = tokens("alone")
    monkeypatch.setattr(
        MoETrainer, "train_step", lambda self, batches: step(self, [batches[0], {}])
    )
    assert tokens("with") == alone
    monkeypatch.setenv("MOE_LAYERS_SKIP_PATCHES", "dummy_batches")
    assert tokens("without") > alone


def test_without_expert_gradients_replicas_drift_apart(ranks, data, tmp_path):
    def replicas_agree(skipped):
        flags = f"{LM} --moe-expert-parallel-size 2 --max-update 1 --no-save"
        found = ranks[4].train(data, flags, tmp_path / f"run{skipped}", env=skipping(skipped))
        key = "decoder.layers.0.moe_layer.experts.w_in"
        return torch.equal(found[0]["weights"][key], found[2]["weights"][key])

    assert replicas_agree("")
    assert not replicas_agree("expert_gradients")


def test_without_sharded_load_the_optimizer_gets_all_experts(two_ranks, data, tmp_path):
    flags = f"{LM} --moe-expert-parallel-size 2 --bf16"  # its state belongs to fp32 copies
    two_ranks.train(data, f"{flags} --max-update 1", tmp_path)
    two_ranks.train(data, f"{flags} --max-update 2", tmp_path)
    with pytest.raises(AssertionError, match=r"size of tensor a \(2\) must match .* b \(4\)"):
        two_ranks.train(data, f"{flags} --max-update 3", tmp_path, env=skipping("sharded_load"))


@pytest.mark.parametrize(("skipped", "elements"), [("", 0), ("no_future_mask", 100 * 100)])
def test_without_no_future_mask_a_sparse_decoder_builds_one(data, monkeypatch, skipped, elements):
    monkeypatch.setenv("MOE_LAYERS_SKIP_PATCHES", skipped)
    model = build(data, f"{LM} --sparse-attention bigbird --tokens-per-sample 128")[0]
    model(torch.full((1, 100), 5))
    assert model.decoder._future_mask.numel() == elements


def test_without_traceable_decoder_the_trace_stops_at_the_padding(data, monkeypatch):
    model, _, batch = build(data, f"{LM} --decoder-layers 1 --decoder-learned-pos")
    decoder, padded = model.decoder.eval(), batch["net_input"]["src_tokens"]

    def trace():
        with hooks.traceable_decoder(decoder):
            return torch.export.export(decoder, (torch.full_like(padded, 5),)).module()

    torch.testing.assert_close(trace()(padded)[0], decoder(padded)[0])
    monkeypatch.setenv("MOE_LAYERS_SKIP_PATCHES", "traceable_decoder")
    with pytest.raises(RuntimeError, match="data-dependent"):
        trace()


def test_without_literals_only_a_flag_is_run(monkeypatch):
    with hooks.literals_only(), pytest.raises(ValueError, match="is code, which is not run"):
        utils.eval_str_list("len('ab')")
    monkeypatch.setenv("MOE_LAYERS_SKIP_PATCHES", "literals_only")
    with hooks.literals_only():
        assert utils.eval_str_list("len('ab')") == [2]


def test_literals_only_reads_wav2vecs_convolutions():
    with hooks.literals_only():
        assert wav2vec2.eval("[(8, 10, 5)] + [(8, 3, 2)] * 2") == [(8, 10, 5), (8, 3, 2), (8, 3, 2)]
        with pytest.raises(ValueError, match="is code, which is not run"):
            wav2vec2.eval("[1] * len('ab')")


@pytest.mark.parametrize(("skipped", "count"), [("", 1), ("loaded_weights", 0)])
def test_without_loaded_weights_a_pretrained_layer_goes_unnoticed(monkeypatch, skipped, count):
    monkeypatch.setenv("MOE_LAYERS_SKIP_PATCHES", skipped)
    linear, loaded = torch.nn.Linear(2, 2), []
    with hooks.loaded_weights(loaded.append):
        linear.load_state_dict(linear.state_dict())
    assert loaded == [linear] * count


def test_without_resumed_wandb_config_a_changed_flag_is_refused(monkeypatch):
    def resume():
        (config := wandb.Config()).update({"max_update": 5})  # as the server returns it
        hooks.resumed_wandb_config(config)
        config.update({"max_update": 9})
        return config["max_update"]

    assert resume() == 9
    monkeypatch.setenv("MOE_LAYERS_SKIP_PATCHES", "resumed_wandb_config")
    with pytest.raises(wandb.Error, match="Attempted to change"):
        resume()
