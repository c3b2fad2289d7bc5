"""State dicts that hold Tutel's MoE layers, in a file for each rank."""

import functools
import glob
import re
from pathlib import Path
from typing import Any

import torch

from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.files.damage import DamagedError
from moe_layers.checkpoint.lazy import LazyTensor, concatenated, derived
from moe_layers.checkpoint.weights import PLAIN_PYTORCH, TensorPool, Weights
from moe_layers.convert.options import Options, checked_layer
from moe_layers.convert.protocol import Format
from moe_layers.options import ConfigError

_GATES = "gates.0."
_GATE = rf"(.*){re.escape(_GATES)}(wg\.weight|sim_matrix)"


def _is_pattern(path: Path) -> bool:
    return "{rank}" in str(path)


def _files(pattern: Path) -> list[Path]:
    if not _is_pattern(pattern):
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


def _flat(pools: list[TensorPool], key: str) -> list[LazyTensor]:
    shape = pools[0].shape(key)
    return [pool.take(key, shape).map(torch.flatten) for pool in pools]


def _plain_experts(
    pools: list[TensorPool], prefix: str, count: int, width: int
) -> dict[str, LazyTensor]:
    """A rank holds whole experts, or some of one's hidden units: either way, a contiguous range."""
    old = f"{prefix}0.fc1_weight" in pools[0]  # Tutel 0.1
    matrix, bias = (
        ("0.fc{}_weight", "0.fc{}_bias") if old else ("batched_fc{}_w", "batched_fc{}_bias")
    )
    found = {}
    for number, name in ((1, "w_in"), (2, "w_out")):
        key = prefix + matrix.format(number)
        *local, _, columns = pools[0].shape(key)
        held = (local[0] if local else 1) * len(pools)
        if columns != width:
            raise ConfigError(f"{key} has {columns} columns, and the gate is {width} wide")
        if held != count and (held != len(pools) or held % count):
            raise ConfigError(
                f"{key} holds {held} experts in {len(pools)} files, and the gate has {count}: "
                "name every rank's file, with {rank} in place of its number"
            )
        found[name] = concatenated(_flat(pools, key)).map(lambda t: t.view(count, -1, width))
    hidden = found["w_in"].shape[1]
    if old and hidden == width:
        raise ConfigError(
            f"{prefix}0.fc1_weight is square, and Tutel 0.1.4 and 0.1.5 store it each in the "
            "other's transpose: rename the tensors to experts.batched_fc1_w and so on"
        )
    found["w_out"] = found["w_out"].map(lambda t: t.mT)
    if any(prefix + bias.format(number) in pools[0] for number in (1, 2)):
        for number, name, size in ((1, "in_proj.bias", hidden), (2, "out_proj.bias", width)):
            if (key := prefix + bias.format(number)) in pools[0]:  # slices are padded to one size
                values = concatenated(_flat(pools, key)).read().view(count, -1)[:, :size]
            else:
                values = torch.zeros(count, size, dtype=found["w_in"].dtype)
            found[name] = LazyTensor.of(values)
    return found


def _gated_experts(
    pools: list[TensorPool], prefix: str, count: int, width: int
) -> dict[str, LazyTensor]:
    """Flat tensors. Where ranks share an expert, its last slice is padded."""
    sharing = len(pools) % count == 0
    if not sharing and count % len(pools):
        raise ConfigError(f"{prefix}W_fc1: {len(pools)} files cannot hold {count} experts")

    def matrices(number: int, *shape: int) -> LazyTensor:
        flat = concatenated(_flat(pools, f"{prefix}W_fc{number}"))
        size = flat.numel // count // width * width
        return flat.map(lambda t: t.view(count, -1)[:, :size].unflatten(1, shape).mT)

    w_in = derived(lambda *both: torch.cat(both, 1), matrices(1, width, -1), matrices(2, width, -1))
    return {"w_in": w_in, "w_out": matrices(3, -1, width)}


def _take_layer(
    pools: list[TensorPool], prefix: str, options: Options | None
) -> dict[str, LazyTensor]:
    pool, gate, known = pools[0], prefix + _GATES, dict[str, Any]()
    if f"{gate}sim_matrix" in pool:
        router = pool.take(f"{gate}sim_matrix", (None, None)).map(lambda t: t.T)
        dim = router.shape[1]
        projection = pool.take(f"{gate}cosine_projector.weight", (dim, None))
        found = {
            "router.cosine.weight": projection,
            "router.cosine.bias": pool.take(f"{gate}cosine_projector.bias", (dim,)),
            "router.cosine.log_scale": pool.take(f"{gate}temperature", (1,)),
        }
        known = {"routing.score": "cosine", "routing.cosine_dim": dim}
    else:
        router = projection = pool.take(f"{gate}wg.weight", (None, None))
        found = {}
    count, width = router.shape[0], projection.shape[1]
    if f"{prefix}_num_global_experts" in pool:
        pool.take(f"{prefix}_num_global_experts")
    take = _gated_experts if f"{prefix}experts.W_fc1" in pool else _plain_experts
    experts = take(pools, f"{prefix}experts.", count, width)
    found |= {"router.weight": router} | {f"experts.{k}": v for k, v in experts.items()}
    pool.finish(f"{prefix}gates.")
    for one in pools:
        one.finish(f"{prefix}experts.")
    return checked_layer("tutel", prefix, found, known, options)


def _read(pattern: Path, options: Options | None) -> Weights:
    files = _files(pattern)
    stated = re.search(r"of-(\d+)", files[0].name)
    if stated and int(stated[1]) != len(files):
        raise DamagedError(
            f"{pattern} is {len(files)} of {stated[1]} files, and the rest is missing (name every "
            "rank's file, with {rank} in place of its number)"
        )
    pools = [TensorPool(torch_save.state_dict_in(torch_save.read(file)), file) for file in files]
    prefixes = [found[1] for key in pools[0].left if (found := re.fullmatch(_GATE, key))]
    if not prefixes:
        raise ConfigError(f"{files[0]} holds no Tutel layer: no key has {_GATES}wg.weight")
    counted = stated or "{size}" in str(pattern) or options is None or "hidden_dim" in options
    if not counted and any(key.endswith("W_fc1") for key in pools[0].left):
        raise ConfigError(
            "flat tensors cannot show that no rank's file is missing: add hidden_dim=N"
        )
    tensors: dict[str, LazyTensor] = {}
    for prefix in prefixes:
        tensors |= _take_layer(pools, prefix, options)
    if orphans := [key for key in pools[0].left if re.search(r"batched_fc\d|\.W_fc\d", key)]:
        raise ConfigError(f"{files[0]} holds {orphans[0]}, and lacks its {_GATES}wg.weight")

    verify = functools.partial(torch_save.verify, *files)
    tensors |= pools[0].rest()
    return Weights(
        PLAIN_PYTORCH, tensors, format="Tutel", layout={"ranks": len(files)}, verify=verify
    )


class TutelFormat(Format):
    """One file, or a name in which `{rank}` and `{size}` stand for those of every rank's file."""

    name = "tutel"
    takes_options = True

    def locate(self, path: Path) -> Path | None:
        if _is_pattern(path):
            return path
        keys = torch_save.state_dict_in(torch_save.read(path)) if path.is_file() else ()
        return path if any(_GATES in key for key in keys) else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        return _read(path, options)

    def is_part(self, source: Path, file: Path) -> bool:
        wildcard = source.name.replace("{rank}", "*").replace("{size}", "*")
        return _is_pattern(source) and file.match(wildcard)
