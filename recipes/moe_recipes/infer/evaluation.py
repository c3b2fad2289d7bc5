"""`moe-layers eval`: the held-out loss of a run's latest checkpoint, in one process."""

import contextlib
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.monitoring.metrics import replace_text
from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Tokens, regroup
from moe_recipes.data.prepared import describe
from moe_recipes.data.vocabulary import Vocabulary
from moe_recipes.hosts import LanguageModel, Scored, find_host
from moe_recipes.infer.loading import DEVICE, check_run, open_latest
from moe_recipes.quiet import quiet
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.preparing import require_same_data


def _microbatches(runs: Iterable[Tokens], length: int, rows: int) -> Iterator[list[Tensor]]:
    """Inputs and targets, shaped as in training. Each token but the first is a target once."""
    stream = regroup(runs, length * rows)
    run = next(stream, None)
    while run is not None:
        following = next(stream, None)
        joined = run if following is None else np.concatenate([run, following[:1]])
        tokens = torch.tensor(joined, dtype=torch.long, device=DEVICE)
        sides, whole = (tokens[:-1], tokens[1:]), (len(tokens) - 1) // length * length
        if whole:
            yield [side[:whole].view(-1, length) for side in sides]
        if whole < len(tokens) - 1:
            yield [side[None, whole:] for side in sides]
        run = following


@torch.no_grad()
def _score(model: LanguageModel, runs: Iterable[Tokens], recipe: Recipe) -> Scored:
    loss, count = 0.0, 0
    for inputs, targets in _microbatches(
        runs, recipe.data.sequence_length, recipe.train.micro_batch
    ):
        if (largest := int(max(inputs.max(), targets.max()))) >= model.vocab_size:
            raise ConfigError(
                f"the held-out data holds the token {largest}, and the model knows "
                f"{model.vocab_size}: train with a larger model.vocab_size"
            )
        logits = model.module(inputs).flatten(0, 1).float()
        loss += float(F.cross_entropy(logits, targets.flatten(), reduction="sum"))
        count += targets.numel()
    return Scored(loss, count)


def _bleu(translations: Sequence[tuple[list[int], list[int]]], vocabulary: Vocabulary) -> float:
    import sacrebleu

    found, wanted = ([vocabulary.decode(pair[side]) for pair in translations] for side in (0, 1))
    return float(sacrebleu.corpus_bleu(found, [wanted]).score)


def evaluate(recipe: Recipe, as_json: bool, precision: str = "fp32") -> int:
    """Print the run's held-out loss and perplexity, and BLEU if it translates. Return 0.

    The result is also stored in `OUT/eval.json`, which is what `as_json` prints.
    """
    host = find_host(recipe.host)
    check_run(host, recipe, precision)
    checkpoint = host.latest_checkpoint(recipe)
    require_same_data(host, recipe)
    step, more = host.saved_step(recipe), {}
    with quiet():
        if recipe.translates:
            translator = host.open_translator(checkpoint, recipe.prepared)
            scored = translator.score(recipe.folder / "translations")
            more = {
                "bleu": _bleu(scored.translations, Vocabulary(recipe.prepared, translator.symbols))
            }
        else:
            model = open_latest(host, recipe, precision)
            scored = _score(model, host.held_out(recipe.prepared), recipe)
    if not scored.tokens:
        raise ConfigError(f"{recipe.out} holds out too little: give a longer data.valid")
    loss = scored.loss / scored.tokens
    result = {"step": step, "loss": loss, "perplexity": math.exp(min(loss, 700))}
    result |= {"tokens": scored.tokens} | more
    if describe(recipe.prepared).repeated:
        print(
            "warning: the text was so short that it was repeated, so the model has seen what is "
            "held out: use a longer text, or data.valid",
            file=sys.stderr,
        )
    with contextlib.suppress(OSError):  # the run may be someone else's
        replace_text(recipe.folder / "eval.json", json.dumps(result) + "\n")
    print(json.dumps(result) if as_json else _sentence(result, recipe))
    return 0


def _sentence(result: dict[str, float], recipe: Recipe) -> str:
    text = (
        f"step {result['step']}: held-out loss {result['loss']:.4f}, "
        f"perplexity {result['perplexity']:.3f}, over {result['tokens']} tokens"
    )
    if "bleu" in result:
        text += (
            f"\nBLEU {result['bleu']:.2f} (sacreBLEU, of the decoded text); the host's "
            f"own output is in {recipe.folder / 'translations'}"
        )
    return text
