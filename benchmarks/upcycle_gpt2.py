"""Upcycle a pretrained GPT-2, and train its experts. See docs/converting.md."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_layers import MoE, MoEConfig, upcycle


class MoEBlock(nn.Module):
    """Stands in for GPT-2's MLP, whose matrices are the transposes of `nn.Linear`'s."""

    def __init__(self, mlp, experts, slices):
        super().__init__()
        width, hidden = mlp.c_fc.weight.shape
        config = MoEConfig(
            width, hidden // slices, experts * slices, 2 * slices, activation="gelu_tanh", bias=True
        )
        dense = mlp.c_fc.weight.T, mlp.c_proj.weight.T, mlp.c_fc.bias, mlp.c_proj.bias
        self.moe, self.losses = upcycle(MoE(config), *dense), []

    def forward(self, x):
        out = self.moe(x)
        self.losses += [out.aux_loss] if out.aux_loss.requires_grad else []
        return out.hidden


@torch.no_grad()
def perplexity(model, sequences):
    return model(sequences, labels=sequences).loss.exp().item()


def experiment(model, sequences, steps, experts=4, slices=1, lr=1e-4):
    """Yields the held-out perplexity: dense, upcycled, and after every fifth step."""
    held_out, batches = sequences[:16], sequences[16:].split(4)
    yield "dense", perplexity(model.eval().requires_grad_(False), held_out)
    blocks = [MoEBlock(layer.mlp, experts, slices) for layer in model.transformer.h]
    for layer, block in zip(model.transformer.h, blocks, strict=True):
        layer.mlp = block
    yield "step 0", perplexity(model, held_out)
    optimizer = torch.optim.AdamW(nn.ModuleList(blocks).parameters(), lr=lr)
    for step, batch in enumerate(batches[:steps], start=1):
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        (loss + sum(block.losses.pop() for block in blocks)).backward()
        optimizer.step()
        if step % 5 == 0:
            yield f"step {step}", perplexity(model, held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--slices", type=int, default=1, help="cut each copy into finer experts")
    args = parser.parse_args()
    torch.manual_seed(0)
    text = "\n".join(dict.fromkeys("\n".join(sorted(topics.values())).split("\n\n")))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    sequences = torch.tensor(tokens).unfold(0, 128, 128)
    sequences = sequences[torch.randperm(len(sequences))]
    model = AutoModelForCausalLM.from_pretrained(args.model)
    for moment, value in experiment(model, sequences, args.steps, slices=args.slices):
        print(f"{moment}: perplexity {value:.4f}", flush=True)


if __name__ == "__main__":
    main()
