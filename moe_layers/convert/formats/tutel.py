"""State dicts that hold Tutel's MoE layers, in a file for each rank."""

import glob
import re
from pathlib import Path
from typing import Any

import torch

from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.files.raw import DamagedError
from moe_layers.checkpoint.lazy import Lazy, concatenated, derived
from moe_layers.checkpoint.weights import Pile, Weights
from moe_layers.convert.options import Options, checked_layer
from moe_layers.options import ConfigError

GATES = "gates.0."
_GATE = rf"(.*){re.escape(GATES)}(wg\.weight|sim_matrix)"


def is_pattern(path: Path) -> bool:
    return "{rank}" in str(path)


def state_dict_in(content: Any) -> dict[str, Any]:
    """A training script keeps it under a name of its own, beside the optimizer's.

    If there are several, each one's name goes before its keys.
    """
    if not isinstance(content, dict):
        return {}
    own = {key: value for key, value in content.items() if isinstance(key, str)}
    if own and all(isinstance(value, Lazy) for value in own.values()):
        return own
    inner = {name: state_dict_in(value) for name, value in own.items() if "optim" not in name}
    inner = {name: state for name, state in inner.items() if state}
    if len(inner) == 1:
        return inner.popitem()[1]
    return {f"{name}.{key}": value for name, state in inner.items() for key, value in state.items()}


def _files(pattern: Path) -> list[Path]:
    if not is_pattern(pattern):
        return [pattern]
    text = str(pattern)
    regex = re.escape(text).replace(r"\{rank\}", r"(?P<rank>\d+)", 1)
    regex = regex.replace(r"\{size\}", r"(?P<size>\d+)", 1)
    wildcard = glob.escape(text).replace("{rank}", "*").replace("{size}", "*")
    found = [m for name in glob.glob(wildcard) if (m := re.fullmatch(regex, name))]  # noqa: PTH207
    sizes = {int(match.groupdict().get("size", 0)) for match in found}
    if len(sizes) != 1:
        raise ConfigError(
            f"{pattern} matches {'several sizes' if sizes else 'no file'}: "
            "write {rank} where the rank stands in the files' names, and the size as it is"
        )
    files = {int(match["rank"]): Path(match[0]) for match in found}
    size = sizes.pop() or max(files) + 1
    if missing := set(range(size)) - files.keys():
        name = text.replace("{rank}", str(min(missing))).replace("{size}", str(size))
        raise DamagedError(f"{name} is missing")
    return [files[rank] for rank in range(size)]


def _flat(piles: list[Pile], key: str) -> list[Lazy]:
    shape = piles[0].shape(key)
    return [pile.take(key, shape).map(torch.flatten) for pile in piles]


def _plain_experts(piles: list[Pile], prefix: str, count: int, width: int) -> dict[str, Lazy]:
    """Ranks hold runs of experts, or slices of one's hidden units: either way, runs of numbers."""
    old = f"{prefix}0.fc1_weight" in piles[0]  # Tutel 0.1
    matrix, bias = (
        ("0.fc{}_weight", "0.fc{}_bias") if old else ("batched_fc{}_w", "batched_fc{}_bias")
    )
    found = {}
    for number, name in ((1, "w_in"), (2, "w_out")):
        key = prefix + matrix.format(number)
        *local, _, columns = piles[0].shape(key)
        held = (local[0] if local else 1) * len(piles)
        if columns != width:
            raise ConfigError(f"{key} has {columns} columns, and the gate is {width} wide")
        if held != count and (held != len(piles) or held % count):
            raise ConfigError(
                f"{key} holds {held} experts in {len(piles)} files, and the gate has {count}: "
                "name every rank's file, with {rank} in place of its number"
            )
        found[name] = concatenated(_flat(piles, key)).map(lambda t: t.view(count, -1, width))
    hidden = found["w_in"].shape[1]
    if old and hidden == width:
        raise ConfigError(
            f"{prefix}0.fc1_weight is square, and Tutel 0.1.4 and 0.1.5 store it each in the "
            "other's transpose: rename the tensors to experts.batched_fc1_w and so on"
        )
    found["w_out"] = found["w_out"].map(lambda t: t.mT)
    if any(prefix + bias.format(number) in piles[0] for number in (1, 2)):
        for number, name, size in ((1, "in_proj.bias", hidden), (2, "out_proj.bias", width)):
            if (key := prefix + bias.format(number)) in piles[0]:  # slices are padded to one size
                values = concatenated(_flat(piles, key)).read().view(count, -1)[:, :size]
            else:
                values = torch.zeros(count, size, dtype=found["w_in"].dtype)
            found[name] = Lazy.of(values)
    return found


def _gated_experts(piles: list[Pile], prefix: str, count: int, width: int) -> dict[str, Lazy]:
    """Flat tensors. Where ranks share an expert, its last slice is padded."""
    sharing = len(piles) % count == 0
    if not sharing and count % len(piles):
        raise ConfigError(f"{prefix}W_fc1: {len(piles)} files cannot hold {count} experts")

    def matrices(number: int, *shape: int) -> Lazy:
        flat = concatenated(_flat(piles, f"{prefix}W_fc{number}"))
        size = flat.numel // count // width * width
        return flat.map(lambda t: t.view(count, -1)[:, :size].unflatten(1, shape).mT)

    w_in = derived(lambda *both: torch.cat(both, 1), matrices(1, width, -1), matrices(2, width, -1))
    return {"w_in": w_in, "w_out": matrices(3, -1, width)}


def _take_layer(piles: list[Pile], prefix: str, options: Options | None) -> dict[str, Lazy]:
    pile, gate, known = piles[0], prefix + GATES, dict[str, Any]()
    if f"{gate}sim_matrix" in pile:
        router = pile.take(f"{gate}sim_matrix", (None, None)).map(lambda t: t.T)
        dim = router.shape[1]
        projection = pile.take(f"{gate}cosine_projector.weight", (dim, None))
        found = {
            "router.cosine.weight": projection,
            "router.cosine.bias": pile.take(f"{gate}cosine_projector.bias", (dim,)),
            "router.cosine.log_scale": pile.take(f"{gate}temperature", (1,)),
        }
        known = {"routing.score": "cosine", "routing.cosine_dim": dim}
    else:
        router = projection = pile.take(f"{gate}wg.weight", (None, None))
        found = {}
    count, width = router.shape[0], projection.shape[1]
    if f"{prefix}_num_global_experts" in pile:
        pile.take(f"{prefix}_num_global_experts")
    take = _gated_experts if f"{prefix}experts.W_fc1" in pile else _plain_experts
    experts = take(piles, f"{prefix}experts.", count, width)
    found |= {"router.weight": router} | {f"experts.{k}": v for k, v in experts.items()}
    pile.finish(f"{prefix}gates.")
    for one in piles:
        one.finish(f"{prefix}experts.")
    return checked_layer("tutel", prefix, found, known, options)


def read(pattern: Path, options: Options | None) -> Weights:
    files = _files(pattern)
    stated = re.search(r"of-(\d+)", files[0].name)
    if stated and int(stated[1]) != len(files):
        raise DamagedError(
            f"{pattern} is {len(files)} of {stated[1]} files, and the rest is missing (name every "
            "rank's file, with {rank} in place of its number)"
        )
    piles = [Pile(state_dict_in(torch_save.read(file)), file) for file in files]
    prefixes = [found[1] for key in piles[0].left if (found := re.fullmatch(_GATE, key))]
    if not prefixes:
        raise ConfigError(f"{files[0]} holds no Tutel layer: no key has {GATES}wg.weight")
    counted = stated or "{size}" in str(pattern) or options is None or "hidden_dim" in options
    if not counted and any(key.endswith("W_fc1") for key in piles[0].left):
        raise ConfigError(
            "flat tensors cannot show that no rank's file is missing: add hidden_dim=N"
        )
    tensors: dict[str, Lazy] = {}
    for prefix in prefixes:
        tensors |= _take_layer(piles, prefix, options)
    if orphans := [key for key in piles[0].left if re.search(r"batched_fc\d|\.W_fc\d", key)]:
        raise ConfigError(f"{files[0]} holds {orphans[0]}, and lacks its {GATES}wg.weight")

    def verify() -> None:
        for file in files:
            torch_save.verify(file)

    tensors |= piles[0].rest()
    return Weights("pytorch", tensors, format="Tutel", layout={"ranks": len(files)}, verify=verify)
