"""The formats: those of other packages, and then the built-in ones."""

import functools
import inspect
import warnings
from importlib.metadata import EntryPoint, entry_points

from moe_layers.convert.formats.deepspeed import DeepSpeedFormat
from moe_layers.convert.formats.fairseq import FairseqFormat
from moe_layers.convert.formats.fairseq_branches import FairseqBranchFormat
from moe_layers.convert.formats.megatron import MegatronFormat
from moe_layers.convert.formats.pytorch.folder import FolderFormat
from moe_layers.convert.formats.pytorch.merged import MergedFormat
from moe_layers.convert.formats.pytorch.state_dict import StateDictFormat
from moe_layers.convert.formats.transformers.format import TransformersFormat
from moe_layers.convert.formats.tutel import TutelFormat
from moe_layers.convert.protocol import Format
from moe_layers.options import ConfigError

_GROUP = "moe_layers.formats"
# The first that recognises a path gets it. So those that go by names come before those that open
# the file, and a bare state dict comes last.
_BUILT_IN: tuple[Format, ...] = (
    MergedFormat(), FolderFormat(), MegatronFormat(), TransformersFormat(), FairseqBranchFormat(),
    FairseqFormat(), DeepSpeedFormat(), TutelFormat(), StateDictFormat(),
)  # fmt: skip
_registered: dict[str, Format] = {}


def register_format(format_class: type[Format]) -> type[Format]:
    """Add a format for this process. It can be used as a class decorator.

    To add one to the `moe-layers` command too, name its class in the entry point group
    `moe_layers.formats`.

    Args:
        format_class: a subclass of `Format` that takes no arguments. It replaces an earlier one of
            the same name, but never a built-in one.

    Returns:
        `format_class`.
    """
    format = _instance(format_class)
    _registered[format.name] = format
    return format_class


def _instance(format_class: type[Format]) -> Format:
    complete = hasattr(format_class, "name") and not inspect.isabstract(format_class)
    if not (complete and Format in getattr(format_class, "__mro__", ())):
        raise ConfigError(
            f"{format_class!r} is not a format: give a subclass of moe_layers.convert.Format "
            "that has `name`, `locate` and `read`"
        )
    format = format_class()
    if any(format.name == known.name for known in _BUILT_IN):
        raise ConfigError(f"the format {format.name!r} is built in: choose another name")
    return format


@functools.cache
def _installed(entry: EntryPoint) -> Format | None:
    try:
        return _instance(entry.load())
    except Exception as error:  # another package's code can raise anything
        warnings.warn(  # and no error, which would take all other formats down with it
            f"moe-layers: the format {entry.name} = {entry.value} could not be loaded ({error}): "
            "repair or uninstall its package",
            stacklevel=1,
        )
        return None


def added_formats() -> list[Format]:
    """List the formats that are not built in.

    Returns:
        Those of other packages, and then those of `register_format`.
    """
    installed = filter(None, map(_installed, entry_points(group=_GROUP)))
    return list({format.name: format for format in (*installed, *_registered.values())}.values())


def formats() -> dict[str, Format]:
    """List all formats.

    Returns:
        The formats by name, in the order in which they are asked to recognise a path.
    """
    return {format.name: format for format in (*added_formats(), *_BUILT_IN)}


def writers() -> dict[str, Format]:
    """List the formats that can be written.

    Returns:
        Those of `formats()` that define `write`.
    """
    return {name: one for name, one in formats().items() if type(one).write is not Format.write}
