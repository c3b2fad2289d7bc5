"""Load a language model for `eval` and `generate` from a checkpoint alone, without its run."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from moe_layers.convert import converting, finding, hub
from moe_layers.options import ConfigError
from moe_recipes.data.tokenizers import open_tokenizer
from moe_recipes.data.vocabulary import Vocabulary
from moe_recipes.hosts import LanguageModel, host_for_format
from moe_recipes.infer.loading import DEVICE
from moe_recipes.recipe.paths import expand_home
from moe_recipes.run.pretrained.tokenizer import tokenizer_of
from moe_recipes.run.resume import run_of

_DEFAULT_LENGTH = 1024


class Standalone(NamedTuple):
    """What the user said of a model.

    Attributes:
        name: a checkpoint of any format, a folder of them, or a Hugging Face name.
        precision: "fp32" or "bf16".
        tokenizer: as `data.tokenizer`, if not the checkpoint's own.
        data: the folder with the host's dictionary, if it needs one.
    """

    name: str
    precision: str = "fp32"
    tokenizer: str | None = None
    data: str | None = None


class Opened(NamedTuple):
    """A model on `DEVICE`. `tokenizer` names that of `vocabulary`; `length` suits its sequences."""

    model: LanguageModel
    vocabulary: Vocabulary
    tokenizer: str
    step: int
    length: int


def open_standalone(source: Standalone) -> Opened:
    """Load `source` in its host. Another format is first converted, in a temporary folder."""
    found = finding.find(hub.local_copy(source.name))
    weights = converting.read_verified(found)
    if (host := host_for_format(found.format.name) or host_for_format(weights.host)) is None:
        raise ConfigError(f"{found.path} is a {weights.host} model, which no host can build")
    if not (name := source.tokenizer or tokenizer_of(found.path, weights)):
        raise ConfigError(f"{source.name} has no tokenizer: add --tokenizer, with its own or bytes")
    tokenizer, run = open_tokenizer(name), run_of(found.path)
    data = expand_home(source.data) if source.data else run and run / "data"
    open_model = host.open_model_in_bf16 if source.precision == "bf16" else host.open_model
    if found.format.name == host.checkpoint_format:
        model = open_model(found.path, data, None)
    else:
        with tempfile.TemporaryDirectory(prefix="moe-layers-") as folder:
            converting.write_for_host(weights, converted := Path(folder) / "model.pt")
            model = open_model(finding.find(converted).path, data, None)
    model.module.to(DEVICE)
    length = min(weights.settings.get("seq_length") or _DEFAULT_LENGTH, model.max_length)
    vocabulary = Vocabulary(tokenizer, model.symbols, model.vocab_size)
    return Opened(model, vocabulary, name, weights.step or 0, length)
