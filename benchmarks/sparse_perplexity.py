"""Perplexity of a pretrained Llama under each attention layout. See docs/attention.md.

The model stays frozen. Each layer's indexer starts from that layer's q and k weights, and learns in
the dense stage. The texts are the first tokens of modules of Python's own library.
"""

import argparse
import functools
import importlib
import inspect
import random

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from moe_layers import Indexer, SparseAttention, functional, layouts

TRAINING = """
    argparse ast calendar configparser difflib ftplib gettext imaplib pdb pickle smtplib tarfile
    """
HELD_OUT = "fractions optparse statistics textwrap"
QUERIES = 256  # of one sequence in a step


def fixed(layout, module, q, k, v):
    return SparseAttention(layout, q.shape[1], q.shape[2], causal=True)(q, k, v)


def heaviest(layout, module, q, k, v):
    """What no scorer can beat by weight: the blocks that dense attention weighs most."""
    length, block, group = q.shape[2], layout.block, q.shape[1] // k.shape[1]
    scores = q @ k.repeat_interleave(group, 1).mT * module.scaling
    weights = scores.add_(torch.full((length, length), -torch.inf).triu(1)).softmax(-1)
    of_blocks = weights.view(len(q), -1, group, length, length // block, block).sum((2, 5))
    forced = layout.build(1, length // block)[0].repeat_interleave(block, 0)
    chosen = of_blocks.masked_fill(forced, torch.inf).topk(layout.num_blocks).indices
    return functional.selected_attention(q, k, v, chosen, block)


class Learned:
    """The first call in each layer trains that layer's indexer on its batch, and is dense."""

    def __init__(self, model, layout, steps, lr, **options):
        self.layout, self.steps, self.lr, self.options = layout, steps, lr, options
        self.indexers = {}
        for layer in model.model.layers:
            layer.self_attn.register_forward_pre_hook(self._note_inputs, with_kwargs=True)

    def _note_inputs(self, module, _, inputs):
        self.x, self.rotary = inputs["hidden_states"], inputs["position_embeddings"]

    def _rotate(self, heads):
        angles = (part[:, : heads.shape[2]] for part in self.rotary)
        return apply_rotary_pos_emb(heads, heads[:, :0], *angles)[0]

    @torch.enable_grad()
    def _trained(self, module, attend, q, k):
        sizes = self.x.shape[2], k.shape[1], module.head_dim
        indexer, source = Indexer(*sizes, dense_steps=self.steps, **self.options), random.Random(0)
        indexer.start_from(module.q_proj.weight, module.k_proj.weight)
        weights, gains = [indexer.q_weight, indexer.k_weight], [indexer.q_gain, indexer.k_gain]
        groups = [{"params": weights}, {"params": gains, "lr": 5 * self.lr}]
        optimizer = torch.optim.Adam(groups, self.lr, betas=(0.8, 0.95))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, self.steps)
        for step in range(self.steps):
            row, end = step % len(q), source.randint(q.shape[2] // 4, q.shape[2])
            keys, index = k[row, None, :, :end], indexer(self.x[row, None, :end], self._rotate)
            index = index._replace(queries=index.queries[:, :, -QUERIES:])
            optimizer.zero_grad()
            queries = q[row, None, :, :end][:, :, -QUERIES:]
            attend(queries, keys, keys[..., :1], index=index).loss.backward()  # no output is needed
            optimizer.step()
            schedule.step()
        indexer.set_step(self.steps)
        return indexer

    def __call__(self, module, q, k, v):
        attend = SparseAttention(self.layout, q.shape[1], q.shape[2])
        if module not in self.indexers:
            self.indexers[module] = self._trained(module, attend, q, k)
            return fixed(layouts.Dense(block=64), module, q, k, v)
        return attend.eval()(q, k, v, index=self.indexers[module](self.x, self._rotate)).output


def _for_transformers(attend, module, q, k, v, *_, **__):
    return attend(module, q, k, v).transpose(1, 2), None


@torch.no_grad()
def experiment(model, training, held_out, keys=256, block=32, steps=250, lr=1e-2, pool=1, only=""):
    """Yields each layout's name, and its perplexity over the held-out sequences."""
    top_k = functools.partial(layouts.TopK, block=block, num_blocks=keys // block)
    learned = functools.partial(Learned, model, top_k(scorer="indexer"), steps, lr, pool=pool)
    with_first = layouts.Window(size=keys - 4, first_tokens=4)
    attentions = {
        "dense": functools.partial(fixed, layouts.Dense(block=64)),
        "a window alone": functools.partial(fixed, layouts.Window(size=keys)),
        "a window and the first 4 tokens": functools.partial(fixed, with_first),
        "mean_key": functools.partial(fixed, top_k()),
        "indexer, plain loss": learned(),
        "indexer, skip_forced": learned(skip_forced=True),
        "the heaviest blocks": functools.partial(heaviest, top_k()),
    }
    model.eval().requires_grad_(False)
    for name, attend in (item for item in attentions.items() if only in item[0]):
        AttentionInterface.register("sparse", functools.partial(_for_transformers, attend))
        model.set_attn_implementation("sparse")
        if isinstance(attend, Learned):
            model.model(training, use_cache=False)
        losses = [model(one, labels=one, use_cache=False).loss for one in held_out.split(1)]
        yield name, torch.stack(losses).mean().exp().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    for name, default in {
        "tokens": 2048,
        "keys": 256,
        "block": 32,
        "steps": 250,
        "pool": 1,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--only", default="", help="the rows with this in their name")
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
