"""Keys of a recipe that contradict each other, or that a host cannot honour."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from moe_layers.options import ConfigError, as_text, value_at
from moe_layers.parallel.sizes import check_layout
from moe_recipes.recipe import schema
from moe_recipes.recipe.schema import Recipe, default_of, values_of

# A language's code becomes part of file names and of a tag.
_PAIR = re.compile(r"[A-Za-z]\w*-[A-Za-z]\w*", re.ASCII)


def require_values(recipe: Recipe, allowed: dict[str, tuple[Any, ...]]) -> None:
    """For a host's `check`: refuse a key of `allowed` whose value is not among those listed."""
    for key, values in allowed.items():
        if (value := value_at(recipe, key)) not in values:
            use = " or ".join("null" if one is None else as_text(one) for one in values)
            shown = value.replace("\n", ",") if key == schema.PAIRS else as_text(value)
            raise ConfigError(
                f"{key}={shown} is not supported by host={recipe.host}: use {use}, or another host"
            )


def require_defaults(recipe: Recipe, honoured: Collection[str]) -> None:
    """For a host's `check`: refuse every key that is set, unless it is honoured.

    Args:
        recipe: the recipe to check.
        honoured: the keys and whole sections, such as "train.lr" or "moe", that may have any value.
    """
    free = tuple(f"{key}." for key in ("host", "out", *honoured))
    given = [key for key, value in values_of(recipe).items() if value is not None]
    fixed = [key for key in given if not f"{key}.".startswith(free)]
    require_values(recipe, {key: (default_of(key),) for key in fixed})
    if recipe.host_args and "host_args" not in honoured:
        raise ConfigError(f"host_args is not supported by host={recipe.host}: use null")


def require_optional_keys(recipe: Recipe, honoured: Collection[str]) -> None:
    """Refuse each key that only some hosts have, if it is set and not among `honoured`."""
    optional = (*schema.OPTIONAL_KEYS, *schema.PRETRAINING_KEYS, *schema.TRANSLATION_KEYS)
    lacking = [key for key in optional if key not in honoured]
    require_values(recipe, {key: (default_of(key),) for key in lacking})


def require_divisor(name: str, size: int, divided: str, value: int) -> None:
    """Refuse the key `name` unless its `size` divides `value`, which `divided` names."""
    if value % size:
        divisors = [divisor for divisor in range(1, min(value, 2**16) + 1) if value % divisor == 0]
        nearest = sorted(divisors, key=lambda divisor: abs(divisor - size))[:2]
        raise ConfigError(
            f"{name}={size} is not allowed: use a divisor of {divided} ({value}), "
            f"such as {' or '.join(map(str, sorted(nearest)))}"
        )


def check_totals(recipe: Recipe) -> None:
    """Raise a `ConfigError` if the keys together exceed one of `LARGEST_TOTALS`."""
    parallel, train = recipe.parallel, recipe.train
    tokens = recipe.microbatch_tokens * train.micro_batches
    sizes = "train.micro_batch, train.micro_batches and data.sequence_length"
    for what, total, keys, remedy in (
        (schema.RANKS, parallel.ranks, "parallel.*", "use fewer"),
        (schema.RANKS_OF_A_NODE, parallel.ranks // parallel.nodes, "parallel.*", "add nodes"),
        (
            schema.TOKENS_OF_A_STEP, tokens,
            "train.max_tokens and train.micro_batches" if train.max_tokens else sizes, "lower one",
        ),
    ):  # fmt: skip
        if total > (most := schema.LARGEST_TOTALS[what]):
            raise ConfigError(
                f"{keys} ask for {total:,} {what}, and the limit is {most:,}: {remedy}"
            )


def check_together(recipe: Recipe) -> None:
    """Raise a `ConfigError` if two keys of the recipe contradict each other."""
    _check_model(recipe)
    _check_latent_and_mtp(recipe)
    _check_languages(recipe)
    _check_data(recipe)
    _check_blend_and_documents(recipe)
    _check_schedule(recipe)
    _check_batches_and_bleu(recipe)
    _check_layout(recipe)
    _check_virtual_pipeline(recipe)


def _check_model(recipe: Recipe) -> None:
    model = recipe.model
    if not model.head_dim:
        require_divisor("model.heads", model.heads, "model.dim", model.dim)
    if model.kv_heads:
        require_divisor("model.kv_heads", model.kv_heads, "model.heads", model.heads)
    if recipe.moe and model.moe_every > model.layers:
        raise ConfigError(
            f"model.moe_every={model.moe_every} leaves no MoE layer: "
            f"use at most model.layers ({model.layers}), or moe=null for a dense model"
        )
    if recipe.moe and not recipe.moe_layers:
        raise ConfigError(
            f"model.dense_layers={model.dense_layers} leaves no MoE layer: "
            "use fewer, or moe=null for a dense model"
        )
    if not recipe.moe and model.experts_per_layer:
        raise ConfigError("model.experts_per_layer needs experts, and moe is null")
    if recipe.attention:
        recipe.attention.layers_of(model.layers)
        longest, length = recipe.attention.max_seq_length, recipe.data.sequence_length
        if longest and longest < length:
            raise ConfigError(
                f"attention.max_seq_length={longest} is not allowed: "
                f"use at least data.sequence_length ({length})"
            )


def _check_latent_and_mtp(recipe: Recipe) -> None:
    model = recipe.model
    for key, needed in (
        ("model.q_lora_rank", "model.kv_lora_rank"),
        ("model.qk_rope_head_dim", "model.kv_lora_rank"),
        ("model.v_head_dim", "model.kv_lora_rank"),
        ("train.mtp_loss_weight", "model.mtp_layers"),
    ):
        if value_at(recipe, key) and not value_at(recipe, needed):
            raise ConfigError(f"{key} would have no effect: set {needed} too, or set it to null")
    if model.kv_lora_rank and model.kv_heads not in (None, model.heads):
        raise ConfigError(
            f"model.kv_heads={model.kv_heads} cannot be used with model.kv_lora_rank, which gives "
            "each head its own keys: use null"
        )
    if model.rope_width % 2:
        raise ConfigError(f"model.qk_rope_head_dim={model.rope_width} is odd: use an even width")


def _check_virtual_pipeline(recipe: Recipe) -> None:
    parallel = recipe.parallel
    if parallel.virtual_pipeline == 1:
        return
    given = f"parallel.virtual_pipeline={parallel.virtual_pipeline}"
    if parallel.pipeline == 1:
        raise ConfigError(f"{given} interleaves pipeline stages: raise parallel.pipeline, or use 1")
    if recipe.train.micro_batches % (group := parallel.pipeline * parallel.data_size):
        raise ConfigError(
            f"train.micro_batches={recipe.train.micro_batches} cannot be used with {given}: use a "
            f"multiple of pipeline stages x data-parallel ranks ({group})"
        )


def _check_layout(recipe: Recipe) -> None:
    parallel = recipe.parallel
    for layer in dict.fromkeys(recipe.moe_layers):
        if not parallel.expert_tensor:
            require_divisor("parallel.tensor", parallel.tensor, "moe.hidden_dim", layer.hidden_dim)
        try:
            stage = parallel.data_size * parallel.context * parallel.tensor
            # Where `data` is not given, it follows whichever layout is chosen instead.
            any_stage = math.lcm(stage, layer.num_experts * parallel.expert_tensor_size)
            ranks = stage if parallel.data else any_stage
            check_layout(parallel.expert, parallel.expert_tensor_size, ranks, layer)
        except ConfigError as error:
            raise ConfigError(
                f"parallel.expert and parallel.expert_tensor (which defaults to tensor): {error}"
            ) from None
    require_divisor("parallel.nodes", parallel.nodes, "the number of ranks", parallel.ranks)
    per_node = recipe.moe and recipe.moe.exchange.ranks_per_node
    if per_node and per_node < (exchanging := parallel.expert * parallel.expert_tensor_size):
        require_divisor(
            "moe.exchange.ranks_per_node", per_node, "the ranks that exchange tokens", exchanging
        )
    if not recipe.moe and (parallel.expert > 1 or parallel.expert_tensor):
        raise ConfigError(
            "parallel.expert and parallel.expert_tensor need experts, and moe is null"
        )
    if recipe.train.micro_batches % parallel.data_size:
        raise ConfigError(
            f"train.micro_batches={recipe.train.micro_batches} cannot be shared among "
            f"{parallel.data_size} data-parallel ranks: use a multiple of that, or fewer ranks"
        )


def _check_data(recipe: Recipe) -> None:
    given = {name for name, value in dataclasses.asdict(recipe.data).items() if value}
    of_pairs = {"source", "target", "valid_source", "valid_target"}
    for name in sorted(given & ({"text", "valid"} if recipe.translates else of_pairs)):
        remedy = "use data.source and data.target" if recipe.translates else "set it above 0"
        raise ConfigError(
            f"data.{name} does not suit model.encoder_layers={recipe.model.encoder_layers}: "
            + remedy
        )
    for pair in ({"source", "target"}, {"valid_source", "valid_target"}):
        for name in pair - given if pair & given else ():
            raise ConfigError(f"data.{name} is missing: translation needs both languages")
    has_files = "source" in given or recipe.data.languages.files
    for name in sorted(given & {"source_key", "target_key"}) if not has_files else ():
        raise ConfigError(f"data.{name} names a column of no file: set data.source and data.target")
    for name in sorted(given & {"tokenizer", "binarized"}) if "train_tokenizer" in given else ():
        raise ConfigError(f"data.train_tokenizer and data.{name} are both given: set one to null")
    if "format" in given and "binarized" in given:
        raise ConfigError("data.format does not apply to data.binarized: set it to null")
    if "valid" in given and recipe.data.valid == recipe.data.binarized:
        raise ConfigError("data.valid is data.binarized, so it would be trained on: set it to null")
    for name in sorted(given & {"text", *of_pairs}) if "binarized" in given else ():
        raise ConfigError(f"data.{name} and data.binarized are both given: set one to null")


def _check_blend_and_documents(recipe: Recipe) -> None:
    data = recipe.data
    for name in ("blend", "end_of_document", "mask_documents") if recipe.translates else ():
        if getattr(data, name):
            raise ConfigError(
                f"data.{name} is for language models, and model.encoder_layers is above 0: "
                "set it to null"
            )
    if data.mask_documents and data.end_of_document == "none":
        raise ConfigError(
            "data.mask_documents finds documents by the token between them, and "
            "data.end_of_document is none: set one to null"
        )
    for name in ("text", "binarized", "valid") if data.blend else ():
        if getattr(data, name):
            raise ConfigError(
                f"data.{name} and {schema.BLEND} are both given: set data.{name} to null, and "
                f"give `{name}` to a corpus of the blend"
            )
    for corpus in recipe.corpora:
        try:
            _check_data(corpus.recipe)
        except ConfigError as error:
            raise ConfigError(f"{schema.BLEND}: in {corpus.name}, {error}") from None


def _check_schedule(recipe: Recipe) -> None:
    train = recipe.train
    if train.min_lr is not None and train.schedule == "constant":
        raise ConfigError("train.min_lr would have no effect on a constant rate: set it to null")
    if train.final_lr > train.lr:
        raise ConfigError(f"train.min_lr={train.min_lr} is above train.lr ({train.lr}): lower it")
    if train.decay_steps and train.schedule != "wsd":
        raise ConfigError("train.decay_steps would have no effect: set train.schedule=wsd, or null")
    if train.schedule == "wsd" and train.warmup_steps + train.wsd_decay_steps > train.steps:
        raise ConfigError(
            f"train.decay_steps ({train.wsd_decay_steps}) and train.warmup_steps "
            f"({train.warmup_steps}) do not fit in train.steps ({train.steps}): lower one"
        )
    if train.schedule == "inverse_sqrt" and not train.warmup_steps:
        raise ConfigError(
            "train.schedule=inverse_sqrt falls from the end of the warm-up: "
            "set train.warmup_steps above 0"
        )


def _check_languages(recipe: Recipe) -> None:
    languages, pairs = recipe.data.languages, recipe.data.languages.directions
    if not pairs:
        for name, value in dataclasses.asdict(languages).items():
            if value != default_of(key := f"data.languages.{name}"):
                raise ConfigError(f"{key} would have no effect: set {schema.PAIRS} too")
        return
    for pair, count in Counter(pairs).items():
        if not _PAIR.fullmatch(pair):
            raise ConfigError(
                f"{schema.PAIRS}: {pair!r} is no pair: join two codes of letters, digits and _ "
                "with one hyphen, as in en-de or eng_Latn-zho_Hans"
            )
        if len({*pair.split("-")}) == 1:
            raise ConfigError(f"{schema.PAIRS}: {pair} has one language: give its sides two codes")
        if count > 1:
            raise ConfigError(f"{schema.PAIRS}: {pair} is given twice: keep one")
    if not recipe.translates:
        raise ConfigError(f"{schema.PAIRS} needs an encoder: set model.encoder_layers above 0")
    for name in ("text", "valid", "source", "target", "valid_source", "valid_target", "binarized"):
        if getattr(recipe.data, name):
            raise ConfigError(
                f"data.{name} cannot be used with {schema.PAIRS}: set it to null, and name text "
                "files in data.languages.files and data.languages.valid"
            )
    if languages.valid and not languages.files:
        raise ConfigError("data.languages.valid is held out of no files: set data.languages.files")
    source, targets = Counter(pair.split("-")[0] for pair in pairs).most_common(1)[0]
    if targets > 1 and not languages.decoder_tag and languages.encoder_tag != "target":
        raise ConfigError(
            f"data.languages.decoder_tag=false leaves no way to choose among the {targets} targets "
            f"of {source}: use true, or data.languages.encoder_tag=target"
        )


def _check_batches_and_bleu(recipe: Recipe) -> None:
    train, length = recipe.train, recipe.data.sequence_length
    if train.max_tokens and train.micro_batch != default_of("train.micro_batch"):
        raise ConfigError("train.max_tokens and train.micro_batch are both given: set one to null")
    if train.max_tokens and train.max_tokens < length:
        raise ConfigError(
            f"train.max_tokens={train.max_tokens} has no room for a whole sequence: "
            f"use at least data.sequence_length ({length})"
        )
    if train.eval_bleu and not recipe.translates:
        raise ConfigError("train.eval_bleu is for translation: set model.encoder_layers, or null")
