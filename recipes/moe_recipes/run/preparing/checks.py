"""Whether a trained run still has the data that it was trained with."""

import dataclasses

from moe_layers.options import ConfigError
from moe_recipes.data.prepared import corpus_folders, damage_in, describe
from moe_recipes.hosts import Host
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.preparing.keys import binarized_fingerprint


def require_whole_data(recipe: Recipe) -> None:
    """Refuse a run whose held-out data, dictionary or tokenizer is damaged."""
    for folder in (recipe.prepared, *corpus_folders(recipe.prepared).values()):
        damage = damage_in(folder, made := describe(folder), skipping=("train",))
        if folder != recipe.prepared and not made.fingerprint:
            damage = f"{folder} is missing or damaged"
        if damage:
            raise ConfigError(f"{damage}: run `moe-layers prepare` with the run's recipe")


def require_same_data(host: Host, recipe: Recipe) -> None:
    """Refuse a run whose binarised data, which lies outside its folder, has moved or changed."""
    for folder in corpus_folders(recipe.prepared).values() or [recipe.prepared]:
        if not (made := describe(folder)).binarized:
            continue
        data = dataclasses.replace(
            recipe.data, binarized=made.binarized, valid=made.valid, blend=None
        )
        try:
            found = binarized_fingerprint(host, dataclasses.replace(recipe, data=data))
        except ConfigError:
            found = None
        if found != made.fingerprint:
            paths = " and ".join(filter(None, [made.binarized, made.valid]))
            key = "data.binarized" if folder == recipe.prepared else "that corpus of data.blend"
            raise ConfigError(
                f"the data of {recipe.out}, {paths}, has {'changed' if found else 'gone'}: put it "
                f"back, or run `moe-layers prepare` with the run's recipe and {key} "
                "at its new place"
            )
