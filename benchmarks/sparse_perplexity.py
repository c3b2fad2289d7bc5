"""Perplexity of a pretrained Llama under each attention layout. See docs/attention.md.

The model stays frozen. Each layer's indexer starts from that layer's q and k weights, and learns in
the dense stage. The texts are the first tokens of modules of Python's own library.
"""

import argparse
import functools
import importlib
import inspect

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from moe_layers import Indexer, SparseAttention, layouts

TRAINING = (
    "argparse ast calendar configparser difflib ftplib gettext imaplib pdb pickle smtplib tarfile"
)
HELD_OUT = "fractions optparse statistics textwrap"


class Attention:
    """What transformers calls in each layer. `steps` > 0 first trains that layer's indexer."""

    def __init__(self, model):
        self.config, self.layout, self.steps, self.lr = model.config, None, 0, 0.0
        self.indexers, self.recalls = {}, []
        for layer in model.model.layers:
            layer.self_attn.register_forward_pre_hook(self._note_inputs, with_kwargs=True)
        AttentionInterface.register("sparse", self)
        model.set_attn_implementation("sparse")

    def _note_inputs(self, module, _, inputs):
        self.x, self.rotary = inputs["hidden_states"], inputs["position_embeddings"]

    def _rotate(self, heads):
        return apply_rotary_pos_emb(heads, heads[:, :0], *self.rotary)[0]

    @torch.enable_grad()
    def _train(self, module, attend, tensors):
        sizes = self.config.hidden_size, self.config.num_key_value_heads, module.head_dim
        indexer = Indexer(*sizes, pool=self.pool, dense_steps=self.steps)
        indexer.start_from(module.q_proj.weight, module.k_proj.weight)
        weights, gains = [indexer.q_weight, indexer.k_weight], [indexer.q_gain, indexer.k_gain]
        groups = [{"params": weights}, {"params": gains, "lr": 10 * self.lr}]
        optimizer = torch.optim.Adam(groups, self.lr, betas=(0.8, 0.95))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.steps)
        for step in range(self.steps):
            x, *projections = (one[step % len(one), None] for one in (self.x, *tensors))
            optimizer.zero_grad()
            attend(*projections, index=indexer(x, self._rotate)).loss.backward()
            optimizer.step()
            schedule.step()
        indexer.set_step(self.steps)
        self.indexers[module] = indexer

    def __call__(self, module, q, k, v, mask, scaling, **_):
        make = functools.partial(SparseAttention, num_heads=q.shape[1], max_seq_length=q.shape[2])
        attend = make(self.layout, causal=True, scale=scaling)
        if getattr(self.layout, "scorer", None) != "indexer":
            return attend(q, k, v).transpose(1, 2), None
        if module not in self.indexers:
            self._train(module, attend, (q, k, v))
            return make(layouts.Dense(block=64), causal=True)(q, k, v).transpose(1, 2), None
        out, _, recall = attend(q, k, v, index=self.indexers[module](self.x, self._rotate))
        self.recalls.append(recall.item())
        return out.transpose(1, 2), None


@torch.no_grad()
def experiment(model, training, held_out, keys=256, block=32, steps=36, lr=1.5e-2, pool=1):
    """Yields each layout's name, and its perplexity over the held-out sequences."""
    attention = Attention(model.eval().requires_grad_(False))
    attention.steps, attention.lr, attention.pool = steps, lr, pool
    top_k = functools.partial(layouts.TopK, block=block, num_blocks=keys // block)
    for name, attention.layout in {
        "dense": layouts.Dense(block=64),
        "a window alone": layouts.Window(size=keys),
        "a window and the first 4 tokens": layouts.Window(size=keys - 4, first_tokens=4),
        "mean_key": top_k(),
        "indexer": top_k(scorer="indexer"),
    }.items():
        if name == "indexer":
            model.model(training, use_cache=False)
        losses = [model(one, labels=one, use_cache=False).loss for one in held_out.split(1)]
        yield name, torch.stack(losses).mean().exp().item()
    yield "the indexers' recall", sum(attention.recalls) / len(attention.recalls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    for name, default in {"tokens": 2048, "keys": 256, "block": 32, "steps": 36, "pool": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--lr", type=float, default=1.5e-2)
    options = vars(parser.parse_args())
    name, length = options.pop("model"), options.pop("tokens")
    tokenizer = AutoTokenizer.from_pretrained(name)

    def sequences(modules):
        texts = [inspect.getsource(importlib.import_module(one)) for one in modules.split()]
        return torch.tensor(tokenizer(texts, truncation=True, max_length=length).input_ids)

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for row, figure in experiment(model, sequences(TRAINING), sequences(HELD_OUT), **options):
        print(f"{row}: {figure:.4f}", flush=True)


if __name__ == "__main__":
    main()
