"""The keys of a recipe. `moe.*` is `MoEConfig` itself."""

import dataclasses
import json
import math
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from moe_layers import Capacity, MoEConfig, presets
from moe_layers.attention.settings import OPTIONS as ATTENTION_OPTIONS
from moe_layers.attention.settings import AttentionSettings
from moe_layers.config import EXPERTS_PER_LAYER, experts_of_layers
from moe_layers.options import (
    Option,
    flatten,
    option,
    options_of,
    value_at,
)
from moe_recipes.recipe.paths import expand_home

# Stated even at their default: hosts differ on the first, and the second switches capacity on.
_STATED = ("routing.bias", "capacity.factor")

# `affects="speed"` marks the keys that may differ when a run resumes.


def _files(help: str) -> Any:
    """A resume compares their content, not their names."""
    return option(None, help=help, affects="speed")


def _size(help: str) -> Any:
    return option(None, help=help, at_least=1)


@dataclass(frozen=True)
class Languages:
    """The keys `data.languages.*`: translation among several languages."""

    pairs: str | None = option(None, help="the directions to learn, such as en-de (fairseq)")
    files: str | None = _files(
        "each pair's text, such as corpus/train.{pair}.{language} (default: numbers, spelt out)"
    )
    valid: str | None = _files("each pair's text to hold out, likewise (default: its last lines)")
    temperature: float = option(
        1.5, help="a pair is drawn in proportion to its size to the power of 1 / this", at_least=1
    )
    encoder_tag: str = option(
        "source",
        help="the language whose tag begins the source sentence",
        choices=("source", "target", "none"),
    )
    decoder_tag: bool = option(True, help="the target language's tag begins the translation")

    @property
    def directions(self) -> list[str]:
        """`pairs`, as a list."""
        return (self.pairs or "").replace(",", " ").split()

    @property
    def names(self) -> list[str]:
        """The languages, in the order of their tags in the dictionary."""
        return sorted({name for pair in self.directions for name in pair.split("-")})


@dataclass(frozen=True)
class Data:
    """The keys `data.*`."""

    text: str | None = _files("files, folders or globs to train on (default: Python's own manual)")
    valid: str | None = _files("files, or a Megatron prefix, to hold out (default: the end)")
    source: str | None = _files("translation: a sentence per line (default: numbers in English)")
    target: str | None = _files("translation: the same lines in the other language")
    valid_source: str | None = _files("translation: lines to hold out (default: the last ones)")
    valid_target: str | None = _files("translation: those lines in the other language")
    binarized: str | None = _files("the host's own data: fairseq's folder, or Megatron's prefix")
    text_key: str = option(
        "text",
        help="the field of JSON Lines, or the column of a table (without a header, its number)",
        affects="speed",
    )
    tokenizer: str | None = _files(
        "a SentencePiece model, a tokenizer.json, or a Hugging Face name (default: bytes)"
    )
    sequence_length: int = option(64, help="tokens per sequence", at_least=2)
    format: str | None = option(
        None,
        help="of all files (default: by each one's name)",
        choices=("text", "jsonl", "csv", "tsv", "parquet", "arrow"),
        affects="speed",
    )
    source_key: str | None = _files("translation: the source's field or column (default: text_key)")
    target_key: str | None = _files("translation: the target's field or column (default: text_key)")
    train_tokenizer: int | None = option(
        None,
        help="train a SentencePiece model of this many pieces on the corpus, and use it",
        at_least=300,
    )
    languages: Languages = Languages()
    blend: str | None = _files("in place of text: several corpora with weights")
    end_of_document: str | None = option(
        None,
        help="the token between documents: its text, its number, or none (default: the "
        "tokenizer's end token)",
    )
    mask_documents: bool = option(
        False, help="documents in one sequence do not see each other, and each starts at position 0"
    )


@dataclass(frozen=True)
class Model:
    """The keys `model.*`."""

    layers: int = option(2, help="transformer layers; in translation, the decoder's", at_least=1)
    encoder_layers: int = option(0, help="above 0, the model translates (fairseq)", at_least=0)
    dim: int = option(96, help="hidden size of the model", at_least=2)
    heads: int = option(4, help="attention heads", at_least=1)
    kv_heads: int | None = _size("key and value heads (Megatron; default: heads)")
    head_dim: int | None = _size("width of a head (Megatron; default: dim / heads)")
    qk_norm: bool = option(
        False, help="normalise each head's queries and keys, or their latents (Megatron)"
    )
    ffn_dim: int = option(256, help="hidden width of the dense layers", at_least=1)
    activation: str = option(
        "gelu",
        help="of the dense layers (relu: fairseq; swiglu: Megatron)",
        choices=("gelu", "relu", "swiglu"),
    )
    norm: str = option("layer", help="the norms (rms: Megatron)", choices=("layer", "rms"))
    norm_epsilon: float | None = option(
        None, help="of the norms (Megatron; default: 1e-5)", above=0
    )
    rope_base: int | None = _size("use rotary positions with this base (Megatron)")
    vocab_size: int | None = _size("rows of the embedding (default: as the tokenizer needs)")
    tie_embeddings: bool | None = option(
        None, help="tie input and output embeddings (default: in Megatron and in translation)"
    )
    moe_every: int = option(1, help="every n-th layer is an MoE layer", at_least=1)
    dense_layers: int = option(0, help="this many first layers stay dense", at_least=0)
    experts_per_layer: tuple[int, ...] | None = option(
        None, help=EXPERTS_PER_LAYER.rule.help, at_least=1
    )
    dropout: float = option(0.0, help="dropout on the residual branches", at_least=0, below=1)
    kv_lora_rank: int | None = _size(
        "use latent attention, with this rank for keys and values (Megatron)"
    )
    q_lora_rank: int | None = _size("latent attention: the queries' rank (default: not compressed)")
    qk_rope_head_dim: int | None = _size(
        "latent attention: rotary width of a query and key, beside head_dim (default: 64)"
    )
    v_head_dim: int | None = _size("latent attention: width of a value (default: head_dim)")
    mtp_layers: int = option(
        0, help="layers of multi-token prediction, which only training uses (Megatron)", at_least=0
    )
    from_checkpoint: bool = option(
        False,
        help="take the sizes and the tokenizer from train.init_from, and upcycle it (Megatron)",
    )

    @property
    def head_width(self) -> int:
        """`head_dim`, or its default."""
        return self.head_dim or self.dim // self.heads

    @property
    def rope_width(self) -> int:
        """What latent attention adds to a query and key: `qk_rope_head_dim`, or its default."""
        return (self.qk_rope_head_dim or 64) if self.kv_lora_rank else 0

    @property
    def value_width(self) -> int:
        """`v_head_dim`, or its default."""
        return self.v_head_dim or self.head_width

    def moe_positions(self, depth: int) -> list[int]:
        """Return the indices, from 0, of the MoE layers in a stack of `depth` layers."""
        return [at for at in range(self.dense_layers, depth) if (at + 1) % self.moe_every == 0]


@dataclass(frozen=True)
class Parallel:
    """The keys `parallel.*`: the parallel layout."""

    data: int | None = option(
        None,
        help="data-parallel ranks (default: the fewest that fit expert)",
        at_least=1,
        affects="speed",
    )
    expert: int = option(1, help="expert-parallel ranks", at_least=1, affects="speed")
    tensor: int = option(1, help="tensor-parallel ranks", at_least=1, affects="speed")
    expert_tensor: int | None = option(
        None, help="ranks that split one expert (default: tensor)", at_least=1, affects="speed"
    )
    pipeline: int = option(1, help="pipeline stages (Megatron)", at_least=1, affects="speed")
    nodes: int = option(1, help="machines, each with as many ranks", at_least=1, affects="speed")
    virtual_pipeline: int = option(
        1,
        help="chunks of layers on each pipeline stage, for the interleaved schedule (Megatron)",
        at_least=1,
        affects="speed",
    )
    context: int = option(
        1, help="ranks that split each sequence (Megatron)", at_least=1, affects="speed"
    )

    @property
    def expert_tensor_size(self) -> int:
        """`expert_tensor`, or its default."""
        return self.expert_tensor or self.tensor

    @property
    def data_size(self) -> int:
        """`data`, or else the smallest size that gives a stage one whole copy of its experts."""
        one_copy = self.tensor * self.context
        return self.data or math.lcm(self.expert * self.expert_tensor_size, one_copy) // one_copy

    @property
    def ranks(self) -> int:
        """The world size."""
        return self.data_size * self.context * self.tensor * self.pipeline

    @property
    def chunks(self) -> int:
        """The number of parts into which the layers are cut. Part i is on stage i % pipeline."""
        return self.pipeline * self.virtual_pipeline

    def depths(self, layers: int) -> list[int]:
        """Return how many of `layers` each chunk has.

        What does not divide goes to the inner chunks first: the two ends have the embeddings.
        """
        depth, rest = divmod(layers, self.chunks)
        deeper = [*range(1, self.chunks - 1), 0][:rest]
        return [depth + (chunk in deeper) for chunk in range(self.chunks)]


@dataclass(frozen=True)
class Train:
    """The keys `train.*`."""

    steps: int = option(100, help="length of the run and its schedule", at_least=1, affects="speed")
    stop_after: int | None = option(
        None, help="save and stop at this step", at_least=1, affects="speed"
    )
    micro_batch: int = option(4, help="sequences per microbatch", at_least=1)
    micro_batches: int = option(4, help="microbatches per step, over all ranks", at_least=1)
    lr: float = option(1e-3, help="peak learning rate", above=0)
    warmup_steps: int = option(
        10, help="steps over which the learning rate rises from 0", at_least=0
    )
    weight_decay: float = option(0.01, help="decoupled weight decay", at_least=0)
    clip_norm: float = option(1.0, help="largest gradient norm; 0 is no limit", at_least=0)
    label_smoothing: float = option(0.0, help="of the cross-entropy (fairseq)", at_least=0, below=1)
    seed: int = option(1, help="seeds weights, data order and dropout", at_least=1, below=2**31)
    precision: str = option("fp32", help="dtype of the model", choices=("fp32", "bf16", "fp16"))
    device: str = option(
        "auto", help="where to run", choices=("auto", "cpu", "cuda"), affects="speed"
    )
    recompute: bool = option(
        False, help="activation recomputation: keep only each layer's input", affects="speed"
    )
    shard_optimizer: bool = option(
        False, help="shard its state over data-parallel ranks (Megatron)", affects="speed"
    )
    tensorboard: bool = option(False, help="also log to OUT/tensorboard", affects="speed")
    init_from: str | None = option(
        None,
        help="a checkpoint of the same host and model whose weights start the run; with "
        "model.from_checkpoint, also one of transformers, or a Hugging Face name",
    )
    save_every: int = option(1000, help="steps between checkpoints", at_least=1, affects="speed")
    grace_seconds: int = option(
        600,
        help="a Slurm job saves and stops this long before its time limit",
        at_least=1,
        affects="speed",
    )
    check_memory: bool = option(
        True, help="refuse a run whose estimate exceeds the machine's memory", affects="speed"
    )
    mtp_loss_weight: float | None = option(
        None, help="of the mean loss of model.mtp_layers (default: 0.1)", above=0
    )
    max_tokens: int | None = _size(
        "in place of micro_batch: a microbatch's tokens, with padding (fairseq)"
    )
    eval_bleu: bool | None = option(
        None,
        help="validate by BLEU, and keep the best checkpoint by it (default: with data.languages)",
    )
    eval_every: int | None = option(
        None,
        help="log the held-out loss at step 0, after every so many, and at the last",
        at_least=1,
        affects="speed",
    )
    keep_checkpoints: int | None = option(
        None,
        help="keep the last so many and the best (default: all in Megatron, two in fairseq)",
        at_least=1,
        affects="speed",
    )
    schedule: str = option(
        "linear",
        help="of the learning rate after its warm-up",
        choices=("linear", "cosine", "wsd", "inverse_sqrt", "constant"),
    )
    min_lr: float | None = option(
        None,
        help="the final learning rate (default: a tenth of lr; for inverse_sqrt a floor, of 0)",
        at_least=0,
    )
    decay_steps: int | None = option(
        None,
        help="wsd: the last steps, over which the rate falls (default: a tenth of steps)",
        at_least=1,
        affects="speed",
    )
    optimizer: str = option(
        "adamw", help="muon takes the matrices, and AdamW the rest (Megatron)",
        choices=("adamw", "muon"),
    )  # fmt: skip
    adam_beta1: float = option(0.9, help="AdamW's decay of the mean", at_least=0, below=1)
    adam_beta2: float = option(0.95, help="AdamW's decay of the variance", at_least=0, below=1)
    wandb: str | None = option(
        None,
        help="also log to this Weights & Biases project, or ENTITY/PROJECT; true is moe-layers",
        affects="speed",
    )

    @property
    def last_step(self) -> int:
        """The step after which this launch saves and exits."""
        return min(self.steps, self.stop_after or self.steps)

    @property
    def final_lr(self) -> float:
        """The learning rate at `steps`; for inverse_sqrt, the least."""
        default = {"constant": self.lr, "inverse_sqrt": 0.0}.get(self.schedule, self.lr / 10)
        return default if self.min_lr is None else self.min_lr

    @property
    def wsd_decay_steps(self) -> int:
        """`decay_steps`, or its default."""
        return self.decay_steps or max(min(self.steps // 10, self.steps - self.warmup_steps), 1)


@dataclass(frozen=True)
class Settings:
    """All keys that are declared as options."""

    host: str = option(help="fairseq, megatron, or a host that another package registers")
    out: str = option(help="the run's folder; the same one again resumes", affects="speed")
    data: Data = Data()
    model: Model = Model()
    moe: MoEConfig | None = None
    attention: AttentionSettings | None = None
    parallel: Parallel = Parallel()
    train: Train = Train()


class Blended(NamedTuple):
    """One corpus of `data.blend`, with a recipe that has it as its only data."""

    name: str
    weight: float
    recipe: "Recipe"


@dataclass(frozen=True)
class Recipe(Settings):
    """A checked recipe, and the paths in its run's folder. `loading.load` makes one."""

    host_args: tuple[str, ...] = ()
    corpus_name: str | None = None  # only in a `Blended`

    @property
    def corpora(self) -> list[Blended]:
        """The corpora of `data.blend`, or none. Their files' keys default to those of `data`."""
        found = []
        for name, own in json.loads(self.data.blend or "{}").items():
            weight = own.pop("weight")
            shared = {"format": None} if "binarized" in own else {}
            data = dataclasses.replace(self.data, **{"blend": None} | shared | own)
            alone = dataclasses.replace(self, data=data, corpus_name=name)
            found.append(Blended(name, weight, alone))
        return found

    @property
    def moe_options(self) -> dict[str, Any]:
        """The `moe.*` values that a host's flags must state. Routing defaults are left out.

        So `host_args` may still set those.
        """
        values = flatten(self.moe) | {"experts_per_layer": self.model.experts_per_layer}
        plain = flatten(MoEConfig(1, 1, 1, 1, capacity=Capacity()))
        return {
            path: value
            for path, value in values.items()
            if value is not None
            and (value != plain.get(path) or "." not in path or path in _STATED)
        }

    @property
    def translates(self) -> bool:
        """Whether the model has an encoder."""
        return self.model.encoder_layers > 0

    @property
    def validates_by_bleu(self) -> bool:
        """`train.eval_bleu`, or its default."""
        stated = self.train.eval_bleu
        return bool(self.data.languages.pairs) if stated is None else stated

    @property
    def microbatch_tokens(self) -> int:
        """The most tokens in a microbatch; in translation, on each side."""
        return self.train.max_tokens or self.train.micro_batch * self.data.sequence_length

    @property
    def moe_layers(self) -> list[MoEConfig]:
        """The config of each MoE layer, the encoder's first."""
        if self.moe is None:
            return []
        model = self.model
        layers = sum(len(model.moe_positions(n)) for n in (model.encoder_layers, model.layers))
        counts = experts_of_layers(model.experts_per_layer, layers, "model.experts_per_layer")
        return [
            dataclasses.replace(self.moe, num_experts=count) if count else self.moe
            for count in counts
        ]

    @property
    def mtp_moe(self) -> MoEConfig | None:
        """The experts of each multi-token prediction layer, which are like the last layer's."""
        model = self.model
        routed = self.moe and model.layers - 1 in model.moe_positions(model.layers)
        return self.moe_layers[-1] if routed and model.mtp_layers else None

    @property
    def folder(self) -> Path:
        """`out`, as a path."""
        return expand_home(self.out)

    @property
    def prepared(self) -> Path:
        """The folder of the corpus in the host's format."""
        data = self.folder / "data"
        return data / BLEND_FOLDER / self.corpus_name if self.corpus_name else data

    @property
    def checkpoints(self) -> Path:
        """The folder in which the host saves."""
        return self.folder / "checkpoints"

    @property
    def first_weights(self) -> Path | None:
        """The checkpoint that the host starts from: `train.init_from`, or what was made of it."""
        if self.model.from_checkpoint:
            return self.folder / "start"
        return expand_home(self.train.init_from) if self.train.init_from else None

    @property
    def metrics(self) -> Path:
        """The file of the host's `StepLog`."""
        return self.folder / "metrics.jsonl"

    @property
    def stop_file(self) -> Path:
        """Once it exists, the host saves and stops."""
        return self.folder / "stop"

    @property
    def tensorboard(self) -> Path | None:
        """TensorBoard's folder, or None if `train.tensorboard` is off."""
        return self.folder / "tensorboard" if self.train.tensorboard else None


BLEND, BLEND_FOLDER = "data.blend", "blend"
# The keys of `data` that each corpus of a blend may have for itself.
CORPUS_KEYS = ("text", "binarized", "valid", "text_key", "format")
# The keys that are not options.
SPECIAL_KEYS = {
    "extends": "a recipe whose keys this one starts from: a path from this file, or a bundled name",
    "host_args": "more words for the host's command: a list, or one string",
}
# Refused unless the host lists them in `Host.optional_keys`.
OPTIONAL_KEYS = (
    "model.kv_lora_rank", "model.q_lora_rank", "model.qk_rope_head_dim", "model.v_head_dim",
    "model.mtp_layers", "train.mtp_loss_weight", "parallel.virtual_pipeline", "parallel.context",
    "model.from_checkpoint", "train.optimizer",
)  # fmt: skip
# Likewise, for what pre-training needs.
PRETRAINING_KEYS = (
    "train.eval_every", "train.keep_checkpoints", "train.schedule", "train.min_lr",
    "train.decay_steps", "train.adam_beta1", "train.adam_beta2", "train.wandb", BLEND,
    "data.mask_documents",
)  # fmt: skip
# Likewise. The other keys of `data.languages` need its `pairs`.
TRANSLATION_KEYS = ("data.languages.pairs", "train.max_tokens", "train.eval_bleu")
# The largest value of each key that is a whole number. They lie well above any real model, and
# keep a slip of the finger from costing minutes or gigabytes.
_LARGEST = {
    64: "model.mtp_layers",
    1024: """
        parallel.tensor parallel.expert_tensor parallel.pipeline parallel.virtual_pipeline
        parallel.context moe.exchange.chunks
        """,
    4096: "model.heads model.kv_heads moe.top_k",
    10_000: "model.layers model.encoder_layers model.dense_layers model.moe_every attention.layers",
    16_384: "model.head_dim model.qk_rope_head_dim model.v_head_dim",
    65_535: "train.grace_seconds",  # Slurm's own limit
    2**16: """
        moe.num_experts model.experts_per_layer moe.routing.groups moe.routing.top_groups
        moe.routing.group_rank_by parallel.expert parallel.nodes train.micro_batch
        """,
    2**17: "model.dim model.kv_lora_rank model.q_lora_rank moe.routing.cosine_dim",
    2**18: "parallel.data train.micro_batches",
    2**20: "model.ffn_dim moe.hidden_dim moe.shared.hidden_dim moe.latent.dim",
    2**22: "model.vocab_size data.train_tokenizer",
    10**12: """
        train.steps train.stop_after train.warmup_steps train.save_every model.rope_base
        attention.dense_steps train.eval_every train.decay_steps
        """,
}
_LARGEST_OF_THE_REST = 2**25  # they count a sequence's tokens or blocks
RANKS, RANKS_OF_A_NODE, TOKENS_OF_A_STEP = "ranks", "ranks on one node", "tokens in one step"
LARGEST_TOTALS = {RANKS: 2**18, RANKS_OF_A_NODE: 1024, TOKENS_OF_A_STEP: 2**34}


def _limited(key: str, declared: Option) -> Option:
    if declared.kind not in (int, tuple) or key.endswith("seed"):
        return declared
    most = next((n for n, keys in _LARGEST.items() if key in keys.split()), _LARGEST_OF_THE_REST)
    return dataclasses.replace(declared, rule=dataclasses.replace(declared.rule, at_most=most))


# A layer's width is `model.dim`.
KEYS = {
    key: _limited(key, one) for key, one in options_of(Settings).items() if key != "moe.model_dim"
}
KEYS["moe.preset"] = presets.PRESET  # it leaves only its values in a `Recipe`
# A list of paths is kept as one text, with a path on each line.
PATH_LISTS = tuple(
    f"data.{name}" for name in ("text", "valid", "source", "target", "valid_source", "valid_target")
)
PATTERN_LISTS = ("data.languages.files", "data.languages.valid")  # paths with placeholders
PAIRS = "data.languages.pairs"
LISTS = (*PATH_LISTS, *PATTERN_LISTS, PAIRS)
_OPTIONAL_SECTIONS = {"moe": options_of(MoEConfig), "attention": ATTENTION_OPTIONS}
SECTIONS = {path[:at] for path in KEYS for at, letter in enumerate(path) if letter == "."}


def values_of(recipe: Recipe) -> dict[str, Any]:
    """Return every dotted key with its value, defaults included."""
    return {path: value_at(recipe, path) for path in KEYS}


def default_of(key: str) -> Any:
    """Return a key's default, or None. In `moe` and `attention`, it holds once they are present."""
    section, _, path = key.partition(".")
    declared = _OPTIONAL_SECTIONS.get(section, {}).get(path, KEYS[key])
    if path.startswith("capacity."):
        declared = options_of(Capacity)[path.removeprefix("capacity.")]
    return None if declared.default is MISSING else declared.default
