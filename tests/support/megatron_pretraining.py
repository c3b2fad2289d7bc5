"""Cases on a recipe's command, for the workers of `megatron_cases`."""

import os
import shlex

from support import megatron_cases as cases

# isort: split
import torch

from moe_megatron.pretrain import arguments, loop
from moe_recipes.infer.checkpoints import locate


def _flags(printed):
    return shlex.split(printed[printed.index("moe_megatron.pretrain") :])[1:]


def train(printed, env=None):
    os.environ.update(env or {})
    cases._logged_losses()
    loop.main(_flags(printed))


def sequences(printed, steps):
    """The tokens that one process would train on, as bytes."""
    run = loop.Run(arguments.parse(_flags(printed)))
    batches = (batch for step in range(steps) for batch in run.batches.of_step(step + 1))
    return [bytes(row.tolist()) for batch in batches for row in batch["tokens"]]


def optimizers(printed):
    """The class and the first group's settings of each of torch's optimizers."""
    run = loop.Run(arguments.parse(_flags(printed)))
    inner = [one.optimizer for one in run.optimizer.chained_optimizers]
    return {type(one).__name__: one.param_groups[0] | {"params": None} for one in inner}


@torch.no_grad()
def packed_apart_and_cached(out, lengths):
    """The logits of two rows of documents that end with 0, in three ways."""
    saved = locate(out)
    model = saved.host.open_model(saved.checkpoint, saved.data, saved.recipe)
    random = torch.Generator().manual_seed(0)
    documents = [torch.randint(1, 128, (1, length), generator=random) for length in lengths]
    for document in documents:
        document[0, -1] = 0
    rows = [documents, documents[::-1]]
    tokens = torch.cat([torch.cat(row, 1) for row in rows])
    apart = torch.cat([torch.cat([model.module(one) for one in row], 1) for row in rows])
    next_logits = model.decoder(sum(lengths))
    cached = [next_logits(tokens[:1, :end]) for end in range(9, sum(lengths) + 1)]
    return tokens, model.module(tokens), apart, torch.cat(cached)
