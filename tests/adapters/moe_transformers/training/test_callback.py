import pytest
import torch
from transformers import Trainer, TrainingArguments

from moe_layers import ConfigError
from support.transformers_models import INDEXER, assert_same, tiny, tokens, with_layout

DATA = [{"input_ids": ids, "labels": ids} for ids in tokens(8)]


def train(model, folder, resume=None, **changes):
    options = {
        "max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.5,
        "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1, "use_cpu": True,
        "save_strategy": "no", "disable_tqdm": True,
    }  # fmt: skip
    trainer = Trainer(model, TrainingArguments(folder, **options | changes), train_dataset=DATA)
    trainer.train(resume)
    return trainer.state.log_history


def weights(model):
    return {name: one.detach().clone() for name, one in model.named_parameters()}


def test_the_trainer_gives_eagers_weights(tmp_path):
    models = tiny(), tiny(attention="eager", experts="eager")
    for model in models:
        train(model, tmp_path)
    assert_same(*map(weights, models))


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_accumulated_batches_equal_one(counts_tokens, tmp_path):
    whole, parts = with_layout(INDEXER, "qwen3_moe"), with_layout(INDEXER, "qwen3_moe")
    parts.accepts_loss_kwargs = counts_tokens
    expected = train(whole, tmp_path)
    found = train(
        parts, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4,
        gradient_checkpointing=True,
    )  # fmt: skip
    assert_same(weights(parts), weights(whole))
    assert found[1]["indexer_loss"] == pytest.approx(expected[1]["indexer_loss"], rel=1e-4)


def test_the_dense_stage_trains_the_indexers_alone_and_goes_on_after_a_resume(tmp_path):
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "weight_decay": 0.1}
    model, resumed, straight = (with_layout(INDEXER | {"dense_steps": 3}) for _ in range(3))
    before = weights(model)
    train(model, tmp_path, save_strategy="steps", save_steps=2, **options)
    moved = {name for name, one in weights(model).items() if not torch.equal(one, before[name])}
    assert moved == {name for name in before if ".indexer." in name}

    train(resumed, tmp_path, str(tmp_path / "checkpoint-2"), max_steps=4, **options)
    log = train(straight, tmp_path, max_steps=4, **options)
    assert log[2]["indexer_loss"] < log[0]["indexer_loss"]
    assert_same(weights(resumed), weights(straight))
    assert not resumed.model.layers[0].self_attn.indexer.is_dense
    assert not torch.equal(resumed.lm_head.weight, before["lm_head.weight"])


def test_a_dense_stage_that_cannot_end_is_refused(tmp_path):
    model = with_layout(INDEXER | {"dense_steps": 3})
    model.model.requires_grad_(False)
    with pytest.raises(ConfigError, match="frozen in their dense stage"):
        train(model, tmp_path)
