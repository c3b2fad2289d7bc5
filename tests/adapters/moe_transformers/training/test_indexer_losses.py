import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

from moe_transformers import indexer_metrics
from support.transformers_models import INDEXER, assert_same, gradients, tokens, with_layout


def of_indexers(model):
    return {name: one for name, one in gradients(model).items() if ".indexer." in name}


def backward(model, scale=1):
    (scale * model(tokens(), labels=tokens()).loss).backward()
    return gradients(model)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_equals_that_of_the_loss_plus_the_weighted_kl(reentrant):
    reference, outputs = with_layout(INDEXER), []
    for layer in reference.model.layers:  # take the KL away from the adapter
        layer.self_attn.sparse.register_forward_hook(
            lambda _, __, out: outputs.append(out) or out._replace(loss=None)
        )
    loss = reference(tokens(), labels=tokens()).loss
    kl = torch.stack([out.loss for out in outputs]).mean()
    (64 * (loss + 3 * kl)).backward()

    model = with_layout(INDEXER | {"indexer_loss_weight": 3})
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(backward(model, 64), gradients(reference))
    assert len(of_indexers(model)) == 8
    assert indexer_metrics(model)["indexer_loss"] == pytest.approx(kl.item())
    assert indexer_metrics(model) == {}


def test_a_loss_of_ones_own_trains_the_indexers_too():
    model, reference = with_layout(INDEXER), with_layout(INDEXER)
    backward(model, 5)  # its scale must not linger
    model.zero_grad()
    model(tokens()).logits.mean().backward()
    backward(reference)
    assert_same(of_indexers(model), of_indexers(reference))


def test_the_loss_scale_reaches_a_classifiers_indexers():
    model, found = AutoModelForSequenceClassification.from_config(with_layout(INDEXER).config), []
    for scale in (1, 64):
        model.zero_grad()
        (scale * model(tokens(), labels=torch.tensor([0, 1])).loss).backward()
        found.append({name: one / scale for name, one in of_indexers(model).items()})
    assert found[0]
    assert_same(*found)


def test_the_loss_scale_reaches_indexers_under_peft():
    lora = LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM")
    model, reference = with_layout(INDEXER), with_layout(INDEXER)
    wrapped = get_peft_model(model, lora)
    for layer in model.model.layers:
        layer.self_attn.indexer.requires_grad_()
    backward(wrapped, 64), backward(reference, 64)
    assert_same(of_indexers(model), of_indexers(reference))
