"""fairseq's `moe` and `nllb` branches: NAME-shared.pt, and NAME-rank-R.pt with a rank's experts."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.files.damage import DamagedError
from moe_layers.checkpoint.lazy import LazyTensor, stacked
from moe_layers.checkpoint.weights import TensorPool, Weights, refuse_features, stamped, total_bytes
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import fairseq
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format
from moe_layers.options import ConfigError

_PART = r"-(shared|rank-\d+)(-shard\d+)?\.pt$"
_EXPERT = r"(\w+\.layers\.\d+\.)moe_layer\.experts\.(\d+)\.(.*)"
_ONLY_ON_BRANCHES = """
    moe_cmr moe_fom alibi use_stable_embedding alternate_ffn_embed_dim
    alternate_decoder_ffn_embed_dim base_layers scale_fc pass_tokens_transformer_layer
    """
# What a stack may hold beside its layers.
_OF_STACK = (
    r"(en|de)coder\.(version|embed_tokens\..*|embed_positions\..*|adaptive_softmax\..*|embed_out"
    r"|(layer_norm|layernorm_embedding|output_projection|project_in_dim|project_out_dim)\.\w+)"
)


def _is_part(path: Path) -> bool:
    return bool(re.search(_PART, path.name))


def _shared_file(path: Path) -> Path:
    """From any of the files, or from the NAME.pt that the branches' own tools are given."""
    if re.search(r"-shard\d+\.pt$", path.name):
        raise ConfigError(f"{path} is sharded by FSDP: consolidate it with the branch's script")
    return path.parent / (re.sub(f"{_PART}|\\.pt$", "", path.name) + "-shared.pt")


def _config(settings: dict[str, Any], width: int, hidden: int) -> MoEConfig:
    fraction = settings.get("moe_eval_capacity_token_fraction")
    policy = settings.get("moe_second_expert_policy") or "sampling"
    top_1 = bool(settings.get("moe_top1_expert"))
    prioritized = settings.get("moe_batch_prioritized_routing") and not top_1
    return MoEConfig.from_preset(
        "fairseq", width, hidden, settings["moe_expert_count"], top_k=1 if top_1 else 2,
        activation=fairseq.activation_of(settings), bias=True,
        dropout=settings.get("activation_dropout") or settings.get("relu_dropout") or 0.0,
        losses={"balance": None},
        routing={
            "renormalize_after_drop": not settings.get("moe_normalize_gate_prob_before_dropping")
        },
        noise={
            "second_expert": fairseq.POLICIES[policy],
            "output_masking": settings.get("moe_eom"),
        },
        capacity={
            "eval_fraction": 0.25 if fraction is None else max(fraction, 0.0),
            "overflow": "batch_priority" if prioritized else "choice",
        },
    )  # fmt: skip


def _dense_parts(settings: dict[str, Any], stack: str) -> Iterator[tuple[str, int, int | None]]:
    """The modules of a layer but its feed-forward, with the shape of their weight."""
    width, crosses = (
        settings[f"{stack}_embed_dim"],
        not settings["arch"].startswith("transformer_lm"),
    )
    yield "final_layer_norm", width, None
    for attention in ("self_attn", *(["encoder_attn"] if stack == "decoder" and crosses else [])):
        source = settings["encoder_embed_dim"] if attention == "encoder_attn" else width
        yield f"{attention}_layer_norm", width, None
        for name, inputs in (("q", width), ("k", source), ("v", source), ("out", width)):
            yield f"{attention}.{name}_proj", width, inputs


def _take_module(
    pool: TensorPool, name: str, outputs: int, inputs: int | None
) -> dict[str, LazyTensor]:
    shapes = {"weight": (outputs,) if inputs is None else (outputs, inputs), "bias": (outputs,)}
    return {f"{name}.{kind}": pool.take(f"{name}.{kind}", shape) for kind, shape in shapes.items()}


def _take_experts(pools: list[TensorPool], layer: str, config: MoEConfig) -> dict[str, LazyTensor]:
    width, hidden = config.model_dim, config.hidden_dim
    parts = {
        "fc1.weight": ("w_in", (hidden, width)),
        "fc1.bias": ("in_proj.bias", (hidden,)),
        "fc2.weight": ("w_out", (width, hidden)),
        "fc2.bias": ("out_proj.bias", (width,)),
    }
    local, prefix = range(config.num_experts // len(pools)), f"{layer}moe_layer.experts."
    return {
        prefix + ours: stacked(
            [pool.take(f"{prefix}{at}.{theirs}", shape) for pool in pools for at in local]
        )
        for theirs, (ours, shape) in parts.items()
    }


def _read(shared: Path) -> Weights:
    def file_of(rank: int) -> Path:
        return shared.with_name(shared.name.replace("-shared.pt", f"-rank-{rank}.pt"))

    common, first = torch_save.read(shared), torch_save.read(file_of(0))
    settings = fairseq.settings_in(first)
    refuse_features(settings, dict.fromkeys(_ONLY_ON_BRANCHES.split()), "our model")
    numbers = {int(found[2]) for key in first["model"] if (found := re.fullmatch(_EXPERT, key))}
    if not numbers:
        raise ConfigError(f"{file_of(0)} holds no experts under moe_layer.experts")
    # With more ranks than experts, the later files repeat the first ones.
    files = [file_of(rank) for rank in range(settings["moe_expert_count"] // (max(numbers) + 1))]
    states = [first, *map(torch_save.read, files[1:])]
    for file, state in zip(files, states, strict=True):
        if fairseq.step_in(state) != fairseq.step_in(common) and "optimizer_history" in common:
            raise ConfigError(f"{file} and {shared} were saved at different steps: use one set")
    pool = TensorPool(common["model"], shared)
    experts = [TensorPool(state["model"], file) for state, file in zip(states, files, strict=True)]
    tensors, configs = _take_model(pool, experts, settings)
    for one in (pool, *experts):
        one.finish()

    verify = functools.partial(torch_save.verify, shared, *files)
    optimizer = total_bytes([state.get("last_optimizer_state") for state in (common, *states)])
    return Weights(
        fairseq.HOST, tensors, fairseq.with_moe(settings, configs), fairseq.step_in(first),
        "fairseq's moe or nllb branch", fairseq.layout_in(first), optimizer, verify,
    )  # fmt: skip


def _take_model(
    pool: TensorPool, experts: list[TensorPool], settings: dict[str, Any]
) -> tuple[dict[str, LazyTensor], dict[str, MoEConfig]]:
    tensors, configs = dict[str, LazyTensor](), dict[str, MoEConfig]()
    for stack in ("encoder", "decoder")[settings["arch"].startswith("transformer_lm") :]:
        width, dense = settings[f"{stack}_embed_dim"], settings[f"{stack}_ffn_embed_dim"]
        if not settings.get("adaptive_input"):
            pool.shape(f"{stack}.embed_tokens.weight")
        for layer in (f"{stack}.layers.{at}." for at in range(settings[f"{stack}_layers"])):
            for name, outputs, inputs in _dense_parts(settings, stack):
                tensors |= _take_module(pool, layer + name, outputs, inputs)
            if not any(key.startswith(layer) for key in experts[0].left):
                tensors |= _take_module(pool, f"{layer}fc1", dense, width)
                tensors |= _take_module(pool, f"{layer}fc2", width, dense)
                continue
            hidden = experts[0].shape(f"{layer}moe_layer.experts.0.fc1.weight")[0]
            config = configs[layer] = _config(settings, width, hidden)
            gate = pool.take(f"{layer}moe_layer.gate.wg.weight", (config.num_experts, width))
            tensors |= {f"{layer}moe_layer.router.weight": gate}
            tensors |= _take_experts(experts, layer, config) | stamped(f"{layer}moe_layer.", config)
    tensors |= {key: pool.take(key) for key in list(pool.left) if re.fullmatch(_OF_STACK, key)}
    return tensors, configs


class FairseqBranchFormat(Format):
    """A set of files, named by any of them or by NAME.pt. It is read as a model of our plugin."""

    name = "fairseq branch"

    def locate(self, path: Path) -> Path | None:
        shared = _shared_file(path)
        if shared.is_file():
            return shared if _is_part(path) or not path.is_file() else None
        if _is_part(path) and path.is_file():
            raise DamagedError(f"{shared} is missing")
        return None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        return _read(path)

    def is_part(self, source: Path, file: Path) -> bool:
        return _is_part(file) and _shared_file(file).name == source.name

    def latest_in(self, folder: Path) -> Path | None:
        """The only set in a folder. A run's folder has checkpoint_last, as in stock fairseq."""
        shared = list(folder.glob("*-shared.pt"))
        only = len(shared) == 1 and not fairseq.FairseqFormat().latest_in(folder)
        return shared[0] if only else None
