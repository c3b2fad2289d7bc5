"""`moe-layers eval`: the held-out loss of a run's latest checkpoint, in one process."""

import contextlib
import json
import math
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.monitoring.metrics import replace_text
from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Tokens, regroup
from moe_recipes.data.prepared import describe
from moe_recipes.data.vocabulary import Vocabulary
from moe_recipes.hosts import Host, LanguageModel, Scored, find_host
from moe_recipes.infer.loading import DEVICE, checked_checkpoint, open_latest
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
    length = recipe.data.sequence_length
    for inputs, targets in _microbatches(runs, length, recipe.microbatch_tokens // length):
        if (largest := int(max(inputs.max(), targets.max()))) >= model.vocab_size:
            raise ConfigError(
                f"the held-out data holds the token {largest}, and the model knows "
                f"{model.vocab_size}: train with a larger model.vocab_size"
            )
        logits = model.module(inputs).flatten(0, 1).float()
        loss += float(F.cross_entropy(logits, targets.flatten(), reduction="sum"))
        count += targets.numel()
    return Scored(loss, count)


def _losses(loss: float, tokens: int, recipe: Recipe) -> dict[str, Any]:
    if not tokens:
        raise ConfigError(f"{recipe.out} holds out too little: give a longer data.valid")
    return {
        "loss": loss / tokens,
        "perplexity": math.exp(min(loss / tokens, 700)),
        "tokens": tokens,
    }


def _quality(scored: Scored, vocabulary: Vocabulary, name: Path) -> dict[str, float]:
    """The lines that are scored go into `name`.hypotheses and `name`.references."""
    import sacrebleu

    found, wanted = (
        [" ".join(vocabulary.decode(pair[side]).splitlines()) for pair in scored.translations]
        for side in (0, 1)
    )
    with contextlib.suppress(OSError):  # the run may be someone else's
        name.parent.mkdir(exist_ok=True)
        for kind, lines in (("hypotheses", found), ("references", wanted)):
            Path(f"{name}.{kind}").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return {
        "bleu": float(sacrebleu.corpus_bleu(found, [wanted]).score),
        "chrf": float(sacrebleu.corpus_chrf(found, [wanted]).score),
    }


def _of_translation(host: Host, recipe: Recipe, checkpoint: Path) -> dict[str, Any]:
    translator = host.open_translator(checkpoint, recipe.prepared)
    scored = translator.score(folder := recipe.folder / "translations")
    vocabulary = Vocabulary(recipe.prepared, translator.symbols)
    losses = _losses(scored.loss, scored.tokens, recipe)
    return losses | _quality(scored, vocabulary, folder / "valid")


def _of_languages(host: Host, recipe: Recipe, checkpoint: Path) -> dict[str, Any]:
    """The loss is a mean over all tokens. In BLEU and chrF, each pair counts alike."""
    translators = host.open_translators(checkpoint, recipe.prepared)
    directions, folder = recipe.data.languages.directions, recipe.folder / "translations"
    vocabulary, pairs = Vocabulary(recipe.prepared, translators[directions[0]].symbols), {}
    for pair in directions:
        scored = translators[pair].score(folder)
        pairs[pair] = _losses(scored.loss, scored.tokens, recipe)
        pairs[pair] |= _quality(scored, vocabulary, folder / pair)
    loss = sum(one["loss"] * one["tokens"] for one in pairs.values())
    means = {key: statistics.mean(one[key] for one in pairs.values()) for key in ("bleu", "chrf")}
    tokens = sum(one["tokens"] for one in pairs.values())
    return _losses(loss, tokens, recipe) | means | {"pairs": pairs}


def evaluate(recipe: Recipe, as_json: bool, precision: str = "fp32", best: bool = False) -> int:
    """Print the run's held-out loss and perplexity, and BLEU and chrF if it translates. Return 0.

    The result is also stored in `OUT/eval.json`, which is what `as_json` prints. It is that of the
    latest checkpoint, or of the `best`.
    """
    host = find_host(recipe.host)
    checkpoint = checked_checkpoint(host, recipe, precision, best)
    require_same_data(host, recipe)
    result: dict[str, Any] = {
        "step": host.best_checkpoint(recipe)[1] if best else host.saved_step(recipe)
    }
    with quiet():
        if recipe.data.languages.pairs:
            result |= _of_languages(host, recipe, checkpoint)
        elif recipe.translates:
            result |= _of_translation(host, recipe, checkpoint)
        else:
            model = open_latest(host, recipe, precision, checkpoint)
            scored = _score(model, host.held_out(recipe.prepared), recipe)
            result |= _losses(scored.loss, scored.tokens, recipe)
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


def _sentence(result: dict[str, Any], recipe: Recipe) -> str:
    lines = [
        f"step {result['step']}: held-out loss {result['loss']:.4f}, "
        f"perplexity {result['perplexity']:.3f}, over {result['tokens']} tokens"
    ]
    if pairs := result.get("pairs"):
        width = max(map(len, [*pairs, "pair"]))
        lines.append(f"{'pair':<{width}}    loss    BLEU    chrF")
        lines += [
            f"{pair:<{width}}{one['loss']:8.4f}{one['bleu']:8.2f}{one['chrf']:8.2f}"
            for pair, one in pairs.items()
        ]
    if "bleu" in result:
        lines.append(
            f"BLEU {result['bleu']:.2f}, chrF {result['chrf']:.2f} (sacreBLEU, of the decoded text"
            f"{'; the mean of the pairs' * bool(pairs)}); the translations are in "
            f"{recipe.folder / 'translations'}"
        )
    return "\n".join(lines)
