"""`moe-layers generate`: text from a checkpoint, in one process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from moe_layers.options import ConfigError
from moe_recipes.data.vocabulary import Vocabulary
from moe_recipes.hosts import Host, LanguageModel, find_host
from moe_recipes.infer.loading import DEVICE, checked_checkpoint, open_latest
from moe_recipes.infer.standalone import Standalone, open_standalone
from moe_recipes.quiet import quiet
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.preparing import require_same_data


class Sampling(NamedTuple):
    """How tokens are sampled. A temperature of 0 is greedy, and a `top_k` of 0 means all."""

    max_tokens: int = 200
    temperature: float = 0.8
    top_k: int = 40
    seed: int = 1


@torch.no_grad()
def _continue(
    model: LanguageModel, prompt: list[int], vocabulary: Vocabulary, sampling: Sampling
) -> list[int]:
    tokens, source = list(prompt), torch.Generator().manual_seed(sampling.seed)
    allowed = torch.tensor(vocabulary.known)
    room = min(len(prompt) + sampling.max_tokens, model.max_length)
    cached = model.decoder(room) if model.decoder else None
    for _ in range(sampling.max_tokens):
        window = torch.tensor([tokens[-model.max_length :]], device=DEVICE)
        # Once the window slides, every token has a new position, so the cache is of no use.
        last = cached(window) if cached and len(tokens) <= room else model.module(window)[:, -1]
        logits = last[0].double().cpu()[allowed]
        best, places = logits.topk(min(sampling.top_k or len(logits), len(logits)))
        choice = 0
        if sampling.temperature:
            chances = ((best - best[0]) / sampling.temperature).softmax(0)
            choice = int(torch.multinomial(chances, 1, generator=source))
        if [token := int(allowed[places[choice]])] == vocabulary.end:
            break
        tokens.append(token)
    return tokens


@contextlib.contextmanager
def _explaining_moved_data(host: Host, recipe: Recipe) -> Iterator[None]:
    """Generating needs the data only in a host that keeps its dictionary there."""
    try:
        yield
    except ConfigError:
        require_same_data(host, recipe)
        raise


def generate(
    recipe: Recipe,
    prompt: str,
    sampling: Sampling,
    precision: str = "fp32",
    best: bool = False,
    pair: str | None = None,
    checkpoint: Path | None = None,
) -> int:
    """Print `prompt` with its continuation, or its translation. Return 0.

    `best`, or `checkpoint`, chooses another of the run's than its latest. A run of
    `data.languages` needs a `pair`, such as "en-de".
    """
    host = find_host(recipe.host)
    checkpoint = checked_checkpoint(host, recipe, precision, best, checkpoint)
    with quiet():
        if recipe.translates:
            with _explaining_moved_data(host, recipe):
                translator = (
                    host.open_translators(checkpoint, recipe.prepared)[pair]
                    if pair
                    else host.open_translator(checkpoint, recipe.prepared)
                )
            source = Vocabulary(recipe.prepared, translator.source_symbols).encode(prompt.strip())
            text = Vocabulary(recipe.prepared, translator.symbols).decode(
                translator.translate(source)
            )
        else:
            with _explaining_moved_data(host, recipe):
                model = open_latest(host, recipe, precision, checkpoint)
            model = model._replace(max_length=min(model.max_length, recipe.data.sequence_length))
            vocabulary = Vocabulary(recipe.prepared, model.symbols, model.vocab_size)
            tokens = _continue(model, vocabulary.encode(prompt), vocabulary, sampling)
            text = vocabulary.decode(tokens)
    print(text)
    return 0


def generate_standalone(source: Standalone, prompt: str, sampling: Sampling) -> int:
    """As `generate`, for a checkpoint that lies in no run."""
    with quiet():
        opened = open_standalone(source)
        vocabulary = opened.vocabulary
        text = vocabulary.decode(
            _continue(opened.model, vocabulary.encode(prompt), vocabulary, sampling)
        )
    print(text)
    return 0
