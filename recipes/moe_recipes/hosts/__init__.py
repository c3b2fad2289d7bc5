"""A host is a training framework that recipes run in. See docs/extending.md for how to add one."""

from moe_recipes.hosts.commands import Command, Verdict
from moe_recipes.hosts.flags import attention_flags, word_for, words
from moe_recipes.hosts.interface import (
    Footprint,
    Host,
    LanguageModel,
    Scored,
    Translator,
    Weight,
    rows_for,
)
from moe_recipes.hosts.registry import find_host, host_for_format, host_names

__all__ = [
    "Command",
    "Footprint",
    "Host",
    "LanguageModel",
    "Scored",
    "Translator",
    "Verdict",
    "Weight",
    "attention_flags",
    "find_host",
    "host_for_format",
    "host_names",
    "rows_for",
    "word_for",
    "words",
]
