"""`moe-layers eval`: the loss of a checkpoint on held-out data or any text, in one process."""

import contextlib
import json
import math
import os
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe_layers.convert.finding import find
from moe_layers.monitoring.metrics import replace_text
from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Corpus, Tokens, regroup
from moe_recipes.data.prepared import describe
from moe_recipes.data.tokenizers import open_saved
from moe_recipes.data.vocabulary import Vocabulary
from moe_recipes.hosts import Host, LanguageModel, Scored, find_host
from moe_recipes.infer.loading import DEVICE, checked_checkpoint, open_latest
from moe_recipes.infer.standalone import Standalone, open_standalone
from moe_recipes.quiet import quiet
from moe_recipes.recipe.building import build
from moe_recipes.recipe.paths import find_files
from moe_recipes.recipe.schema import BLEND_FOLDER, Recipe
from moe_recipes.run.preparing import require_same_data


class Text(NamedTuple):
    """What is scored, where it is not as in training.

    Attributes:
        files: files, folders or globs, in place of the held-out data.
        key: the field or column, as `data.text_key`.
        length: tokens per sequence.
    """

    files: tuple[str, ...] = ()
    key: str | None = None
    length: int | None = None

    def tokens(
        self, model: LanguageModel, tokenizer: str, vocabulary: Vocabulary, out: str
    ) -> Iterator[Tokens]:
        """Yield the model's ids, read as a recipe with this `tokenizer` and `out` would."""
        keys = {"data.valid": [*self.files], "data.text_key": self.key, "data.tokenizer": tokenizer}
        yield np.array(model.before_text, np.int64)
        try:
            for run in Corpus(build({"host": "any", "out": out} | keys, ())).valid():
                yield np.array(vocabulary.numbered(run.tolist()), np.int64)
        except ConfigError as error:
            said = str(error).replace("data.valid=", "--text ").replace("data.valid", "--text")
            raise ConfigError(said.replace("data.text_key", "--text-key")) from None

    def length_for(self, model: LanguageModel, default: int) -> int:
        """Return `length` or else `default`. One that `model` cannot take is refused."""
        if self.length and self.length > model.max_length:
            raise ConfigError(
                f"--sequence-length {self.length} is not allowed: use at most {model.max_length}"
            )
        return self.length or default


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
def _score(model: LanguageModel, runs: Iterable[Tokens], length: int, rows: int) -> Scored:
    loss, count = 0.0, 0
    for inputs, targets in _microbatches(runs, length, rows):
        if (largest := int(max(inputs.max(), targets.max()))) >= model.vocab_size:
            raise ConfigError(
                f"the held-out data holds the token {largest}, and the model knows "
                f"{model.vocab_size}: train with a larger model.vocab_size"
            )
        logits = model.module(inputs).flatten(0, 1).float()
        # On a CPU, `cross_entropy` rounds away part of a large vocabulary's tail: about 1e-5 nats.
        losses = logits.logsumexp(1) - logits.gather(1, targets.reshape(-1, 1))[:, 0]
        loss += float(losses.double().sum())
        count += targets.numel()
    return Scored(loss, count)


def _of_language_model(
    host: Host, recipe: Recipe, model: LanguageModel, text: Text
) -> dict[str, Any]:
    length, made = text.length_for(model, recipe.data.sequence_length), describe(recipe.prepared)

    def losses_of(runs: Iterable[Tokens]) -> dict[str, Any]:
        scored = _score(model, runs, length, max(recipe.microbatch_tokens // length, 1))
        return _losses(scored.loss, scored.tokens, None if text.files else recipe)

    if text.files:
        has_tokenizer = open_saved(recipe.prepared)
        if made.binarized and not has_tokenizer:
            raise ConfigError(
                f"--text needs a tokenizer, and {recipe.out} has none: add --tokenizer"
            )
        vocabulary = Vocabulary(recipe.prepared, model.symbols, model.vocab_size)
        tokenizer = str(recipe.prepared) if has_tokenizer else "bytes"
        return losses_of(text.tokens(model, tokenizer, vocabulary, recipe.out))
    if not made.blend:
        return losses_of(host.held_out(recipe.prepared))
    folder = recipe.prepared / BLEND_FOLDER
    corpora = {name: losses_of(host.held_out(folder / name)) for name in made.blend}
    mean = statistics.fmean([one["loss"] for one in corpora.values()], [*made.blend.values()])
    tokens = sum(one["tokens"] for one in corpora.values())
    return _losses(mean * tokens, tokens, recipe) | {"corpora": corpora}


def _losses(loss: float, tokens: int, recipe: Recipe | None) -> dict[str, Any]:
    if not tokens:
        if recipe is None:
            raise ConfigError("--text has one token, which nothing predicts: give a longer one")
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


def evaluate(
    recipe: Recipe,
    as_json: bool,
    precision: str = "fp32",
    best: bool = False,
    chosen: Path | None = None,
    text: Text | None = None,
) -> int:
    """Print the run's held-out loss and perplexity, and BLEU and chrF if it translates. Return 0.

    It is that of the latest checkpoint, or of the `best`, and is also stored in `OUT/eval.json`,
    which is what `as_json` prints. That of a `chosen` checkpoint or another `text` is not stored.
    """
    host, text = find_host(recipe.host), text or Text()
    if recipe.translates and any(text):
        raise ConfigError(
            "--text and --sequence-length are for language models, and this one translates: "
            "leave them out"
        )
    checkpoint = checked_checkpoint(host, recipe, precision, best, chosen)
    if not text.files:
        require_same_data(host, recipe)
    if chosen:
        format, _ = find(chosen)
        result: dict[str, Any] = {"step": format.read(chosen, None).step or 0}
    else:
        result = {"step": host.best_checkpoint(recipe)[1] if best else host.saved_step(recipe)}
    with quiet():
        if recipe.data.languages.pairs:
            result |= _of_languages(host, recipe, checkpoint)
        elif recipe.translates:
            result |= _of_translation(host, recipe, checkpoint)
        else:
            model = open_latest(host, recipe, precision, checkpoint)
            result |= _of_language_model(host, recipe, model, text)
    if describe(recipe.prepared).repeated and not text.files:
        print(
            "warning: the text was so short that it was repeated, so the model has seen what is "
            "held out: use a longer text, or data.valid",
            file=sys.stderr,
        )
    if not (chosen or any(text)):
        with contextlib.suppress(OSError):  # the run may be someone else's
            replace_text(recipe.folder / "eval.json", json.dumps(result) + "\n")
    said = _of_losses(result, "loss") if text.files else _sentence(result, recipe)
    print(json.dumps(result) if as_json else said)
    return 0


def evaluate_standalone(source: Standalone, as_json: bool, text: Text) -> int:
    """As `evaluate`, for a checkpoint that lies in no run, and so has no held-out data."""
    if not text.files:
        raise ConfigError(f"{source.name} has no held-out data here: add --text FILE")
    for name in text.files:  # before the model is loaded
        find_files("--text", name, Path(os.devnull))
    with quiet():
        opened = open_standalone(source)
        runs = text.tokens(opened.model, opened.tokenizer, opened.vocabulary, os.devnull)
        scored = _score(opened.model, runs, text.length_for(opened.model, opened.length), 1)
    result = {"step": opened.step} | _losses(scored.loss, scored.tokens, None)
    print(json.dumps(result) if as_json else _of_losses(result, "loss"))
    return 0


def _of_losses(result: dict[str, Any], what: str) -> str:
    return (
        f"step {result['step']}: {what} {result['loss']:.4f}, "
        f"perplexity {result['perplexity']:.3f}, over {result['tokens']} tokens"
    )


def _sentence(result: dict[str, Any], recipe: Recipe) -> str:
    lines = [_of_losses(result, "held-out loss")]
    if corpora := result.get("corpora"):
        width = max(map(len, [*corpora, "corpus"]))
        lines[0] += " (the mean under the blend's weights)"
        lines.append(f"{'corpus':<{width}}    loss  perplexity    tokens")
        lines += [
            f"{name:<{width}}{one['loss']:8.4f}{one['perplexity']:12.3f}{one['tokens']:10}"
            for name, one in corpora.items()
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
