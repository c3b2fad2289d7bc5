"""Megatron evaluates layer patterns. Its guard admits no names, but it admits 9**9**9."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from moe_layers.options import ConfigError

_MOST = 100_000


def _size(node: Any) -> int:
    """No value within the expression is longer or larger than this."""
    if isinstance(node, ast.BinOp):
        left, right = _size(node.left), _size(node.right)
        if isinstance(node.op, ast.Pow):
            return _MOST + 1
        return left + right if isinstance(node.op, ast.Add) else left * right
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return max(node.value, 1)
    return max(sum(map(_size, ast.iter_child_nodes(node))), 1)


def _expanded(value: str) -> int:
    try:
        return _size(ast.parse(value, mode="eval").body) if "[" in value else _repeated(value)
    except SyntaxError:
        return _repeated(value)
    except (MemoryError, RecursionError):
        return _MOST + 1


def _repeated(layout: str) -> int:
    """A pipeline layout repeats letters within groups, and the groups."""
    *_, inner, outer = sorted([1, 1, *map(int, re.findall(r"\*(\d{1,9})", layout))])
    return inner * outer


def refuse_huge(flag: str, values: Sequence[str]) -> None:
    """Raise a `ConfigError` if Megatron would take minutes or gigabytes to expand the values."""
    counts_layers = flag.endswith("num-layers")
    for value in values:
        size = int(value[:9]) if counts_layers and value.isdecimal() else 0
        if size > _MOST or ("*" in value and _expanded(value) > _MOST):
            raise ConfigError(f"{flag} {value[:60]} comes to over {_MOST} layers: correct it")
