"""`moe-layers check`: whether we accept the training command in a file."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

from moe_layers.options import ConfigError
from moe_recipes.check.shell.script import commands_of
from moe_recipes.hosts import Command, Host, Verdict, find_host, host_names
from moe_recipes.hosts.commands import UNKNOWN
from moe_recipes.quiet import quiet
from moe_recipes.text_files import read_text

_LONGEST = 1 << 20  # characters
_LABELS = {
    "errors": "error",
    "refusals": "refused",
    "changes": "change",
    "host": "host",
    "notes": "note",
    "never_run": "never run",
}


def _of_command(name: str, command: Command, start: int) -> Verdict:
    host = find_host(name)  # this time its framework must be installed
    with quiet():
        verdict = host.check_command(command, start)
    verdict.notes += command.doubts
    unknown = [found for word in command.words[start:] for found in UNKNOWN.findall(word)]
    if unknown:
        verdict.notes.append(
            f"not known, and so not checked: {' '.join(dict.fromkeys(unknown))}. "
            "A variable can be given in the environment of `moe-layers check`"
        )
    return verdict


def _of_file(file: str, hosts: dict[str, Host], environment: dict[str, str]) -> Verdict:
    verdicts = []
    for command in commands_of(read_text(Path(file), _LONGEST), environment):
        starts = {name: host.find_arguments(command.words) for name, host in hosts.items()}
        found = [(name, start) for name, start in starts.items() if start is not None]
        verdicts += [_of_command(name, command, start) for name, start in found[:1]]
    if not verdicts:
        raise ConfigError(
            "it holds no training command: give one that runs a Megatron pretrain script or "
            "fairseq-train, with its flags"
        )
    merged = {
        field.name: [*dict.fromkeys(one for each in verdicts for one in vars(each)[field.name])]
        for field in dataclasses.fields(Verdict)
    }
    if len(verdicts) > 1:
        merged["notes"].append(f"the file holds {len(verdicts)} training commands, and all count")
    return Verdict(**merged)


def _verdict_of(file: str, hosts: dict[str, Host], environment: dict[str, str]) -> Verdict:
    """The verdict on one file. Whatever goes wrong is an error in it, and spares other files."""
    try:
        return _of_file(file, hosts, environment)
    except ConfigError as error:
        return Verdict(errors=[str(error)])
    except Exception as error:  # a host's code, on values that it did not expect
        return Verdict(errors=[f"it could not be checked ({type(error).__name__}: {error})"])


def _lines(verdict: Verdict) -> list[str]:
    return [f"{label}: {text}" for name, label in _LABELS.items() for text in vars(verdict)[name]]


def _headline(verdict: Verdict) -> str:
    if verdict.accepted:
        return "accepted, but see what the host says" if verdict.host else "accepted"
    return f"refused {' '.join(verdict.refused)}".strip() if verdict.refusals else "not accepted"


def check(files: Sequence[str], as_json: bool) -> int:
    """Print the verdict on each of `files`. Return 0 if all are accepted, and otherwise 2."""
    hosts = {name: find_host(name, installed=False) for name in host_names()}
    environment, records = dict(os.environ), []  # importing a host adds to it
    for file in files:
        verdict = _verdict_of(file, hosts, environment)
        lines = _lines(verdict)
        records.append(
            {
                "file": file,
                "accepted": verdict.accepted,
                "refused": verdict.refused,
                "notices": lines,
            }
        )
        if not as_json:
            print(f"{file}: {_headline(verdict)}", *lines, sep="\n  ", flush=True)
    if as_json:
        print(json.dumps(records, indent=2))
    return 0 if all(record["accepted"] for record in records) else 2
