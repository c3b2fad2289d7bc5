"""What `moe-layers check` gives a host, and what it gets back."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# How a word shows a variable or a command's output whose value is not known.
UNKNOWN = re.compile(r"\$\{[^}]*\}|\$\([^)]*\)")
_FLAG = re.compile(r"[-\u2010-\u2015\u2212]+[A-Za-z]")  # editors turn -- into dashes
_NEAR = 0.92  # a letter or two in a long flag; scripts' own flags lie further off


class Command(NamedTuple):
    """One command of a shell script.

    Attributes:
        words: all of them, with the launcher's, expanded as far as that is possible.
        variables: its environment.
        doubts: a sentence for each guess that was made in reading it.
    """

    words: list[str]
    variables: dict[str, str]
    doubts: list[str]


@dataclass
class Verdict:
    """What is to be said of a command. All but `refused` are sentences.

    Attributes:
        refused: the flags that moe-layers cannot honour.
        refusals: why, and what to do.
        errors: why the command cannot be read or judged. These too keep it from being accepted.
        changes: what to add or replace, so that it uses our layer.
        host: the host's own objections, and the flags that its parser does not know.
        notes: flags that mean something else with our layer, and what was not checked.
        never_run: the accepted parts that have never run.
    """

    refused: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    host: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    never_run: list[str] = field(default_factory=list)

    @property
    def accepted(self) -> bool:
        """Whether nothing is refused, and nothing kept the command from being judged."""
        return not (self.refusals or self.errors)

    def add_unparsed(self, words: Sequence[str], known: Iterable[str], parser: str) -> None:
        """Account for the `words` that a host's parser has left over.

        Args:
            words: flags with their values, and stray words.
            known: all flags that it takes. One that is nearly such a flag is an error.
            parser: its name, such as "Megatron 0.21.0".
        """
        foreign, known = [], list(known)
        for group in flag_groups(words):
            flag = group[0].partition("=")[0]
            plain = "--" + re.sub(r"^\W+", "", flag).replace("_", "-").lower()
            if near := _FLAG.match(flag) and difflib.get_close_matches(
                plain, known, 1, _near(plain)
            ):
                self.errors.append(f"{parser} does not know {flag}: did you mean {near[0]}?")
            elif _FLAG.match(flag):
                foreign.append(flag)
            else:
                foreign += [word for word in group if not UNKNOWN.fullmatch(word)]
        if foreign:
            self.host.append(
                f"{parser} does not know {' '.join(foreign)}. That was not checked, and stops the "
                "run unless your script or version has it"
            )


def _near(flag: str) -> float:
    """One wrong letter must count in a short flag too."""
    return min(_NEAR, 1 - 1.01 / len(flag))


def flag_groups(words: Sequence[str]) -> list[list[str]]:
    """Cut `words` before each flag, so that a group is a flag with its values."""
    groups: list[list[str]] = []
    for word in words:
        if _FLAG.match(word) or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups
