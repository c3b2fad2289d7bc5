"""DeepSpeed's MoE layers and sparse attention: an engine's folder, or a bare state dict."""

import functools
import re
from pathlib import Path
from typing import Any

import torch

from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.files.damage import DamagedError
from moe_layers.checkpoint.lazy import LazyTensor, concatenated, stacked
from moe_layers.checkpoint.weights import PLAIN_PYTORCH, TensorPool, Weights, listed
from moe_layers.convert.options import Options, checked_layer
from moe_layers.convert.protocol import Format
from moe_layers.options import ConfigError

_GATE, _EXPERTS = "deepspeed_moe.gate.wg.weight", "deepspeed_moe.experts.deepspeed_experts."
_MODEL_FILE = "mp_rank_00_model_states.pt"
# The names by which an expert with three matrices is known: gate, up, down.
_GATED = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def _matrices(pool: TensorPool, expert: str) -> list[str]:
    """An expert is any module of the user's. Its linear layers, in the order of their use."""
    inner = [key.removeprefix(expert) for key in pool.left if key.startswith(expert)]
    names = [key[:-7] for key in inner if key.endswith(".weight")]
    if len(names) == 2:
        return names
    if found := [list(known) for known in _GATED if set(known) == set(names)]:
        return found[0]
    raise ConfigError(
        f"{expert} holds {listed(inner) or 'nothing'}, which cannot be converted: an expert is "
        f"two linear layers, or three named {' or '.join('/'.join(known) for known in _GATED)}"
    )


def _take_experts(pool: TensorPool, experts: list[str], width: int) -> dict[str, LazyTensor]:
    *inputs, output = _matrices(pool, experts[0])
    rows, hidden = (
        pool.shape(f"{experts[0]}{inputs[0]}.weight")[0],
        pool.shape(f"{experts[0]}{output}.weight")[-1],
    )

    def take(names: list[str], kind: str, *shape: int) -> LazyTensor:
        return stacked(
            [concatenated([pool.take(f"{e}{n}.{kind}", shape) for n in names]) for e in experts]
        )

    found = {
        "w_in": take(inputs, "weight", rows, width),
        "w_out": take([output], "weight", width, hidden),
    }
    if any(f"{experts[0]}{name}.bias" in pool for name in (*inputs, output)):
        found["in_proj.bias"] = take(inputs, "bias", rows)
        found["out_proj.bias"] = take([output], "bias", width)
    return found


def _take_layer(pool: TensorPool, prefix: str, options: Options | None) -> dict[str, LazyTensor]:
    router = pool.take(prefix + _GATE, (None, None))
    count, width = router.shape
    experts = _take_experts(pool, [f"{prefix}{_EXPERTS}{at}." for at in range(count)], width)
    found = {"router.weight": router} | {f"experts.{k}": v for k, v in experts.items()}
    known: dict[str, Any] = {}
    if f"{prefix}coefficient.weight" in pool:
        shared = _take_experts(pool, [f"{prefix}mlp."], width)
        found |= {f"shared.expert.{name}": tensor for name, tensor in shared.items()}
        found["shared.gate.weight"] = pool.take(f"{prefix}coefficient.weight", (2, width))
        found["shared.gate.bias"] = pool.take(f"{prefix}coefficient.bias", (2,))
        known = {"shared.hidden_dim": shared["w_out"].shape[2], "shared.gate": "residual"}
        pool.finish(f"{prefix}mlp.")
    return checked_layer("deepspeed", prefix, found, known, options)


def _layout(master: LazyTensor) -> LazyTensor:
    """We keep one attention layout for all heads where they are alike."""
    layout = master.read().bool()
    return LazyTensor.of(
        layout[:1] if torch.equal(layout, layout[:1].expand_as(layout)) else layout
    )


def _engines_files(folder: Path) -> tuple[list[Path], dict[str, Any], dict[str, Any]]:
    if others := list(folder.glob("*mp_rank_01*")) + list(folder.glob("zero_pp_*model_states.pt")):
        raise ConfigError(
            f"{others[0]} shows tensor parallelism or ZeRO stage 3, which cannot be converted: "
            "merge the ranks with DeepSpeed's tools first"
        )
    state = torch_save.read(folder / _MODEL_FILE)
    files, tensors = [folder / _MODEL_FILE], dict(state["module"])
    gates = [tensor for key, tensor in tensors.items() if key.endswith(_GATE)]
    for layer, gate in enumerate(gates):
        for expert in range(gate.shape[0]):
            files.append(folder / f"layer_{layer}_expert_{expert}_{_MODEL_FILE}")
            if not files[-1].exists():
                raise DamagedError(f"{files[-1]} is missing")
            # The engine puts a dot before the keys of a model that is itself the layer.
            tensors |= {key.lstrip("."): t for key, t in torch_save.read(files[-1]).items()}
    return files, tensors, state


def _read(path: Path, options: Options | None) -> Weights:
    if path.is_dir():
        files, saved, state = _engines_files(path)
    else:
        files, saved, state = [path], torch_save.state_dict_in(torch_save.read(path)), {}
    pool, tensors = TensorPool(saved, path), dict[str, LazyTensor]()
    for key in list(saved):
        if key.endswith(_GATE):
            tensors |= _take_layer(pool, key.removesuffix(_GATE), options)
        elif re.search(r"(^|\.)master_layout$", key):
            master = pool.take(key, (None, None, None))
            tensors[key.removesuffix("master_layout") + "layout"] = _layout(master)
    for key in pool.left:
        if "deepspeed_moe." in key:
            pool.finish(key[: key.index("deepspeed_moe.")] + "deepspeed_moe.")

    verify = functools.partial(torch_save.verify, *files)
    layout = {"ranks": state["dp_world_size"]} if "dp_world_size" in state else {}
    return Weights(
        PLAIN_PYTORCH, tensors | pool.rest(), {}, state.get("global_steps"), "DeepSpeed", layout,
        verify=verify,
    )  # fmt: skip


class DeepSpeedFormat(Format):
    """The folder of one step, or a file with DeepSpeed's keys."""

    name = "deepspeed"
    takes_options = True

    def locate(self, path: Path) -> Path | None:
        if not path.is_file():
            return path if (path / _MODEL_FILE).exists() else None
        keys = torch_save.state_dict_in(torch_save.read(path))
        return path if any("deepspeed_moe." in k or "master_layout" in k for k in keys) else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        return _read(path, options)

    def latest_in(self, folder: Path) -> Path | None:
        tracker = folder / "latest"
        return folder / tracker.read_text().strip() if tracker.is_file() else None
