"""`data.blend`: each corpus in a folder of its own, and a description of them all above those."""

import sys
from collections.abc import Iterator
from pathlib import Path

from moe_layers.options import ConfigError
from moe_recipes.data.blend import BlendCorpus, naming
from moe_recipes.data.prepared import Prepared, damage_in, describe, with_checksums
from moe_recipes.data.tokenizers import (
    Bytes,
    SentencePiece,
    is_binarized,
    open_saved,
    with_stated_end,
)
from moe_recipes.hosts import Host
from moe_recipes.recipe.schema import BLEND, Recipe
from moe_recipes.run.preparing import keys, writing
from moe_recipes.run.preparing.draft import Draft


def _check(host: Host, blend: BlendCorpus, recipe: Recipe) -> None:
    rows = host.vocab_size(recipe, blend)
    for name, _, own in recipe.corpora:
        if not recipe.data.train_tokenizer:
            blend.corpora[name].tokenizer = blend.tokenizer
        with naming(name):
            if own.data.binarized:
                host.binarized_files(own)
            if (size := host.vocab_size(own, blend.corpora[name])) != rows:
                raise ConfigError(
                    f"the vocabulary has {size} entries, and the model's has {rows}: make all "
                    "corpora with one data.tokenizer, or set model.vocab_size"
                )


def _find_tokenizer(
    blend: BlendCorpus, recipe: Recipe, draft: Draft, checksums: dict[Path, str]
) -> str:
    """Train it unless the run has it. Return the key of the text that it was trained on."""
    texts = [
        (keys.contents_of(blend.corpora[name], checksums)["data.text"], own.data.text_key)
        for name, _, own in recipe.corpora
    ]
    key = keys.digest(texts, recipe.data.train_tokenizer)
    earlier = describe(recipe.prepared)
    is_in_use = any(recipe.checkpoints.glob("*"))  # a model keeps its tokens if the blend changes
    if earlier.key and (earlier.key == key or is_in_use):
        is_whole = writing.whole(recipe.prepared, earlier.key)
        if is_whole and (model := recipe.prepared / SentencePiece.FILE).exists():
            blend.tokenizer = with_stated_end(SentencePiece(model), recipe)
            return earlier.key
    writing.train_tokenizer_once(blend, recipe, draft.tokenizers, key)
    return key


def write(
    host: Host, blend: BlendCorpus, recipe: Recipe, draft: Draft
) -> tuple[Prepared, dict[str, Path]]:
    """Prepare the corpora that the run lacks, and put the tokenizer into `draft.data`.

    Returns:
        The blend's description, and by name the folder in which each corpus lies now.
    """
    from moe_layers.training.blend import BlendOrder  # it loads torch

    weights = {name: weight for name, weight, _ in recipe.corpora}
    shares = BlendOrder([*weights.values()]).shares
    _check(host, blend, recipe)
    checksums = keys.checksums_of(blend)
    key = _find_tokenizer(blend, recipe, draft, checksums) if recipe.data.train_tokenizer else ""
    folders = {}
    for name, _, own in recipe.corpora:
        corpus = blend.corpora[name]
        corpus.tokenizer = blend.tokenizer
        with naming(name):
            own_key = "" if own.data.binarized else keys.key_of(host, corpus, own, checksums)
            is_there = own_key and writing.whole(own.prepared, own_key)
            folders[name] = own.prepared if is_there else draft.corpora / name
            if not is_there and not (own_key and writing.whole(folders[name], own_key)):
                draft.keep(name, made := draft.write(host, corpus, own, own_key, checksums))
                for note in made.left_out:
                    print(f"data: {name}: left out {note}", file=sys.stderr)
    parts = [describe(folder) for folder in folders.values()]
    made = Prepared(
        key,
        keys.digest([part.fingerprint for part in parts], shares)[:16],
        repeated=any(part.repeated for part in parts),
        binarized=parts[0].binarized if is_binarized(recipe) else None,
        version=blend.version,
        blend=weights,
    )
    writing.save_tokenizer(blend, draft.begin())
    return with_checksums(made, draft.data), folders


def check_change(blend: BlendCorpus, recipe: Recipe, made: Prepared) -> None:
    """A model that has begun may be allowed another blend, `made`, but not another tokenizer."""
    earlier = describe(recipe.prepared)
    if earlier.fingerprint in ("", made.fingerprint) or not any(recipe.checkpoints.glob("*")):
        return
    if damage_in(recipe.prepared, earlier):
        return
    before, now = (
        [*map(one.piece, range(one.size))]
        for one in (open_saved(recipe.prepared) or Bytes(), blend.tokenizer)
    )
    if before != now:
        raise ConfigError(
            f"{recipe.out} was trained with another tokenizer, which a change of {BLEND} does not "
            "allow: set data.tokenizer as it was, or use another `out`"
        )
    print(
        "data: the blend has changed. It goes on as if it had been this one from step 1, so a "
        "corpus repeats or skips sequences. Earlier checkpoints keep their held-out losses, and "
        "still compete for the best. To avoid both, start another `out` with train.init_from",
        file=sys.stderr,
    )


def epochs(host: Host, recipe: Recipe) -> Iterator[str]:
    """Yield a line for each prepared corpus: its share, its tokens, and the run's epochs of it."""
    from moe_layers.training.blend import BlendOrder  # it loads torch

    train, corpora = recipe.train, recipe.corpora
    order = BlendOrder([corpus.weight for corpus in corpora])
    drawn = order.drawn(train.steps * train.micro_batch * train.micro_batches)
    for (name, _, own), share, samples in zip(corpora, order.shares, drawn, strict=True):
        with naming(name):
            if not (tokens := host.training_tokens(own)):
                raise ConfigError("there are no tokens to train on: give other data")
        count = samples * recipe.data.sequence_length / tokens
        shown = f"{count:,.2f}" if count >= 0.1 else f"{count:.2g}"
        yield (
            f"{name} is {100 * share:.4g}% of the blend: {tokens:,} tokens, "
            f"{shown} epochs in {train.steps:,} step{'s' * (train.steps != 1)}"
        )
