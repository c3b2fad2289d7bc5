"""Raw gradients as hosts store them for `moe-layers verify`, and their comparison."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_KINDS = {
    "indexers": r"indexer\.",
    "router": r"router",
    "experts": r"experts\.",
    "norms": r"norm",
    "attention": r"attn|attention",
    "embeddings": r"embed|output_",
    "other": r"",
}
# A gradient that is zero in theory, as a key bias's is, holds only rounding noise. So no tensor is
# measured against less than this share of the whole norm.
_FLOOR = 1e-3


class Piece(NamedTuple):
    """A part of one parameter's gradient: `values` is `gradient[place]`, as one rank holds it.

    `name` and `whole_shape` are those of the unsplit parameter. An empty `place` is all of it.
    """

    name: str
    whole_shape: Sequence[int]
    place: tuple[slice, ...]
    values: Tensor


def save_pieces(folder: Path, step: int, rank: int, pieces: list[Piece]) -> None:
    """Store this rank's gradients, reduced but not yet clipped, for `moe-layers verify`.

    Args:
        folder: the folder of the gradient dump.
        step: from 1.
        rank: this rank's number among all.
        pieces: each gradient, with its place in the whole tensor.
    """
    plain = [
        (name, [*shape], [(part.start, part.stop) for part in place], values.cpu().clone())
        for name, shape, place, values in pieces
    ]
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(plain, folder / f"step{step}-rank{rank}.pt")


def _load(folder: Path, step: int) -> Iterator[Piece]:
    for path in sorted(folder.glob(f"step{step}-rank*.pt")):
        for name, shape, place, values in torch.load(path):
            yield Piece(name, shape, tuple(slice(*part) for part in place), values)


def largest_differences(found: Path, expected: Path, step: int) -> dict[str, float]:
    """Compare two runs' gradients at one step.

    Args:
        found: the folder that the run under test gave to `save_pieces`.
        expected: the same for the reference.
        step: counted from 1.

    Returns:
        By kind of parameter, such as "router", the largest relative error of any piece on any
        rank. It is infinite if no rank holds some part of a gradient.
    """
    wholes: dict[str, Tensor] = {}
    for piece in _load(expected, step):
        if piece.name not in wholes:
            wholes[piece.name] = torch.zeros(piece.whole_shape)
        wholes[piece.name][piece.place] = piece.values
    if not wholes:
        return {"other": math.inf}
    floor = _FLOOR * math.hypot(*(whole.norm().item() for whole in wholes.values()))
    unseen = {name: whole != 0 for name, whole in wholes.items()}
    errors: dict[str, float] = defaultdict(float)

    def note(name: str, error: float) -> None:
        kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))
        errors[kind] = max(errors[kind], math.inf if math.isnan(error) else error)

    for name, shape, place, values in _load(found, step):
        if name not in wholes or [*wholes[name].shape] != shape:
            note(name, math.inf if values.any() else 0)
            continue
        reference, unseen[name][place] = wholes[name][place], False
        note(name, (values - reference).norm().item() / max(reference.norm().item(), floor, 1e-30))
    for name, missing in unseen.items():
        note(name, math.inf if missing.any() else 0)
    return {kind: errors[kind] for kind in _KINDS if kind in errors}
