"""Fill a recipe's keys from its checkpoint, and refuse those that contradict it."""

import json
import shlex
from pathlib import Path
from typing import Any

from moe_layers.options import ConfigError, as_text
from moe_recipes.data.tokenizers import Tokenizer, open_saved, open_tokenizer
from moe_recipes.recipe.building import checked_value
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import KEYS, default_of

SOURCE_FILE = "source.json"  # in the run's folder: what `describe` returned
_TOKENIZER = "data.tokenizer"


def describe(source: str) -> dict[str, Any]:
    """Return the keys that build the model in `source`, as text or None. It fetches no weights."""
    from moe_layers.convert import finding, host_flags, hub  # these load torch
    from moe_layers.convert.formats.transformers.format import outline
    from moe_recipes.run.pretrained.tokenizer import tokenizer_of

    if hub.is_hub_name(source):
        path = Path(hub.local_copy(source, weights=False))
        weights = outline(path)
    else:
        format, path = finding.find(source)
        with finding.explaining_damage(format, path):
            weights = format.read(path, None)
    if not (words := host_flags.model_keys(weights)):
        raise ConfigError(
            f"it is a {weights.host} model, which gives no keys: use `moe-layers upcycle`, and "
            "model.from_checkpoint=false"
        )
    keys = {key: None if text == "null" else text for key, text in (w.split("=", 1) for w in words)}
    return keys | {_TOKENIZER: tokenizer_of(path, weights)}


def _described(values: dict[str, Any]) -> dict[str, Any]:
    """A run that has saved no longer needs its source."""
    source, out = values["train.init_from"], expand_home(str(values.get("out")))
    if (out / SOURCE_FILE).is_file() and any((out / "checkpoints").glob("*")):
        try:
            keys = dict(json.loads((out / SOURCE_FILE).read_text()))
        except (ValueError, TypeError):
            raise ConfigError(f"{out / SOURCE_FILE} is damaged: delete it") from None
        has_copy = keys.get(_TOKENIZER) and not Path(keys[_TOKENIZER]).exists()
        return keys | (
            {_TOKENIZER: str(out / "data")} if has_copy and open_saved(out / "data") else {}
        )
    try:
        return describe(checked_value("train.init_from", source))
    except ConfigError as error:
        raise ConfigError(f"train.init_from={source}: {error}") from None


def with_checkpoints_keys(values: dict[str, Any]) -> dict[str, Any]:
    """For `load`: return `values`, with the checkpoint's if `model.from_checkpoint` is set."""
    asked = values.get("model.from_checkpoint")
    if not (
        asked and checked_value("model.from_checkpoint", asked) and values.get("train.init_from")
    ):
        return values
    found = _described(values)
    given = {key: value for key, value in values.items() if value is not None}
    more, own = tuple(shlex.split(found.pop("host_args", ""))), values["host_args"]
    tokenizer, biased = _tokenizer(given, found.pop(_TOKENIZER)), "--add-bias-linear" in more
    if "moe.num_experts" in found:
        if "moe.preset" in given:
            raise ConfigError("moe.preset contradicts the checkpoint, which has its own routing")
        routing = [key for key in given if key.startswith("moe.") and key in KEYS]
        found = {key: default_of(key) for key in routing if _is_of_the_model(key)} | found
    elif any(key.startswith("moe.") for key in given):  # the experts start as the dense layers
        found |= {"moe.activation": found["model.activation"], "moe.bias": biased}
    is_replaced = "attention" in values or "attention.mode" in given
    for key in [key for key in found if key.startswith("attention.")]:
        if is_replaced or key in given:
            del found[key]
    found.pop("attention.max_seq_length", None)  # it follows this run's sequences
    _refuse_contradictions(given, found)
    filled = {key: value for key, value in found.items() if key not in given and value is not None}
    host_args = own if own[: len(more)] == more else (*more, *own)
    return values | filled | {_TOKENIZER: tokenizer, "host_args": host_args}


def _is_of_the_model(key: str) -> bool:
    return key != "model.dropout" and (key == "host" or KEYS[key].rule.affects == "model")


def _refuse_contradictions(given: dict[str, Any], found: dict[str, Any]) -> None:
    for key in (key for key in given if key in found and _is_of_the_model(key)):
        ours = checked_value(key, given[key])
        theirs = None if found[key] is None else checked_value(key, found[key])
        if ours != theirs:
            has_experts = key.startswith("moe.") and "moe.num_experts" in found
            raise ConfigError(
                f"{key}={as_text(ours)} contradicts the checkpoint, which has "
                f"{'none' if theirs is None else as_text(theirs)}: set "
                + ("moe=null, which keeps its experts" if has_experts else "it to null")
            )


def _tokenizer(given: dict[str, Any], own: str | None) -> str | None:
    if "data.train_tokenizer" in given:
        raise ConfigError("data.train_tokenizer contradicts the checkpoint's tokens: use null")
    if _TOKENIZER not in given:
        if not own and "data.binarized" not in given:
            raise ConfigError(f"{_TOKENIZER} is missing: the checkpoint has none, so name its own")
        return own
    name: str = checked_value(_TOKENIZER, given[_TOKENIZER])
    if own and name != own and _pieces(open_tokenizer(name)) != _pieces(open_tokenizer(own)):
        raise ConfigError(
            f"{_TOKENIZER}={name} contradicts the checkpoint, whose own has other tokens: "
            "set it to null"
        )
    return name


def _pieces(tokenizer: Tokenizer) -> list[str]:
    return [tokenizer.piece(token) for token in range(tokenizer.size)]
