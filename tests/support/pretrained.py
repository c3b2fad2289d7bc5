"""Tiny models that transformers saves, and their perplexity there."""

import copy
import math

import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 130, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16384,
    "bos_token_id": 7, "eos_token_id": 8, "pad_token_id": 3, "initializer_range": 0.3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}  # fmt: skip


def save_model(folder, kind, **options):
    """With a tokenizer of ASCII. Norms and biases are random too."""
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():
        tensor += 0.3 * torch.randn_like(tensor) * (tensor.dim() == 1 or "gate.w" in key)
    model.save_pretrained(folder)
    letters = {chr(number): number for number in range(130)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="\1"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="\10")
    fast.save_pretrained(folder)
    return folder


def load_model(folder):
    """In fp32. No tensor may be missing or left over."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def perplexity(folder, text, length):
    model, loss = load_model(folder), 0.0
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids)
    for inputs, targets in zip(tokens[:-1].split(length), tokens[1:].split(length), strict=True):
        logits = model(inputs[None]).logits[0].double()
        loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))
