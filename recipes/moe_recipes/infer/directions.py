"""Which two languages `moe-layers generate` translates between."""

import sys

from moe_layers.options import ConfigError, suggest
from moe_recipes.recipe.schema import Recipe


def choose_pair(recipe: Recipe, source: str | None, target: str | None) -> str | None:
    """Return a pair such as "en-de" from the user's flags; None for a run without languages."""
    languages, flags = recipe.data.languages, {"--source-lang": source, "--target-lang": target}
    for flag, name in flags.items():
        if name is not None and not languages.pairs:
            raise ConfigError(f"{flag} is for runs with data.languages: leave it out")
        if name is not None and name not in languages.names:
            raise ConfigError(f"{flag} {name} was not trained: {suggest(name, languages.names)}")
    if not languages.pairs:
        return None
    pairs = [pair.split("-") for pair in languages.directions]
    targets = sorted({pair[1] for pair in pairs})
    if target is None and len(fitting := {to for of, to in pairs if source in (None, of)}) == 1:
        target = fitting.pop()
    if target not in targets:
        fault = "is missing" if target is None else f"{target} was only ever a source"
        raise ConfigError(f"--target-lang {fault}: use one of {', '.join(targets)}")
    sources = [of for of, to in pairs if to == target]
    if source is None and len(sources) > 1 and languages.encoder_tag == "source":
        raise ConfigError(
            f"--source-lang is missing, and its tag begins the sentence: use one of "
            f"{', '.join(sources)}"
        )
    source = source or sources[0]
    if source == target:
        raise ConfigError(f"--source-lang and --target-lang are both {target}: change one")
    if source not in sources:
        print(f"warning: {source}-{target} was not trained, so this is zero-shot", file=sys.stderr)
    return f"{source}-{target}"
