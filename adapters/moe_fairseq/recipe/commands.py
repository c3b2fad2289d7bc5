"""`moe-layers check` for a fairseq command. It loads fairseq only where it must."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from moe_layers.options import ConfigError
from moe_recipes.hosts import Command, Verdict
from moe_recipes.hosts.commands import UNKNOWN, flag_groups

_PROGRAM = re.compile(r"fairseq(-|_cli[./])(hydra[-_])?train(\.py)?$")


class ChecksCommands:
    """The part of `FairseqHost` that serves `moe-layers check`. `Host` documents the methods."""

    def find_arguments(self, words: Sequence[str]) -> int | None:
        has_arch = any(word.partition("=")[0] in ("--arch", "-a") for word in words)
        for at, word in enumerate(words[:-1]):
            if _PROGRAM.search(word) or (has_arch and word.endswith("train.py")):
                return at + 1
        return None

    def check_command(self, command: Command, start: int) -> Verdict:
        if "hydra" in PurePath(command.words[start - 1]).name:
            raise ConfigError(
                "fairseq-hydra-train composes YAML files, which are not read: "
                "give the same settings as flags of fairseq-train"
            )
        from moe_fairseq.config.branch_flags import IGNORED, reasons_in
        from moe_fairseq.recipe.checking import rehearsal

        verdict = Verdict()
        groups = [
            [*first.split("=", 1), *rest] if first.startswith("--") else [first, *rest]
            for first, *rest in flag_groups(command.words[start:])
        ]
        own_folder = _use_our_layer(groups, verdict)
        parsed = None
        while parsed is None:  # each pass leaves out one flag that the parser rejects
            try:
                parsed = rehearsal.parse([word for group in groups for word in group])
            except ConfigError as error:
                message = str(error)
                named = re.match(r"argument (\S+):", message)
                at_fault = [one for one in groups if named and one[0] in named[1].split("/")]
                unknown = any(UNKNOWN.search(word) for one in at_fault for word in one)
                if own_folder and "invalid choice" in message:
                    message += f". If {own_folder} defines it, that cannot be checked"
                message = re.sub(r" \(choose from .{200,}?\)", "", message)
                if not unknown or not at_fault or at_fault[0][0] in ("--arch", "-a"):
                    verdict.errors.append(f"fairseq cannot read it: {message}")
                if not at_fault or at_fault[0][0] in ("--arch", "-a", "--task", "--criterion"):
                    verdict.errors += [] if verdict.errors else [f"{at_fault[0][0]} is not known"]
                    return verdict
                groups = [one for one in groups if one not in at_fault]
        args, rest, known = parsed
        verdict.add_unparsed(rehearsal.refuse_branch_flags(verdict, rest), known, "fairseq 0.12")
        typed = {group[0] for group in groups}
        verdict.notes += [
            f"{flag} has no effect here: {instead}"
            for flag, instead in reasons_in(IGNORED).items()
            if flag in typed and not hasattr(args, flag[2:].replace("-", "_"))  # a task's own
        ]
        if getattr(args, "w2v_path", None):
            verdict.notes.append("the model was not checked: --w2v-path describes it")
            return verdict
        for message in rehearsal.refusals_of(args):
            named_flags = re.findall(r"--[\w-]+", message)
            verdict.refused += ([flag for flag in named_flags if flag in typed] or named_flags)[:1]
            verdict.refusals.append(message)
        verdict.never_run.append("our layer on a GPU: it is tested on CPUs")
        return verdict


def _use_our_layer(groups: list[list[str]], verdict: Verdict) -> str | None:
    """Change `groups` as the user will have to. Returns the user's own `--user-dir`, if any."""
    from fairseq.criterions import CRITERION_REGISTRY
    from fairseq.models import ARCH_MODEL_REGISTRY

    from moe_fairseq.model.twins import why_unknown

    def given(*flags: str) -> list[str] | None:
        return next((one for one in reversed(groups) if one[0] in flags and one[1:]), None)

    folder = given("--user-dir")
    own_folder = folder[1] if folder and PurePath(folder[1]).name != "moe_fairseq" else None
    if own_folder:
        verdict.notes.append(
            f"--user-dir {own_folder} was not imported: it must import moe_fairseq"
        )
    elif not folder:
        verdict.changes.append("add --user-dir moe_fairseq")
    # fairseq takes any start of a flag for it, and would import the folder.
    groups[:] = [
        one[2:] if len(one[0]) > 5 and "--user-dir".startswith(one[0]) else one for one in groups
    ]
    groups[:] = filter(None, groups)
    arch = given("--arch", "-a")
    if not arch:
        raise ConfigError("the command has no --arch: add one, such as moe_transformer_lm")
    if arch[1] not in ARCH_MODEL_REGISTRY or arch[1].startswith("moe_"):
        return own_folder
    if reason := why_unknown(f"moe_{arch[1]}"):
        verdict.refused.append(arch[0])
        verdict.refusals.append(f"{arch[0]} {reason}")
        return own_folder
    verdict.changes.append(f"replace {arch[0]} {arch[1]} by {arch[0]} moe_{arch[1]}")
    arch[1] = f"moe_{arch[1]}"
    criterion = given("--criterion")
    if criterion is None:
        verdict.changes.append("add --criterion moe_cross_entropy")
        groups.append(["--criterion", "moe_cross_entropy"])
    elif f"moe_{(name := criterion[1])}" in CRITERION_REGISTRY:
        verdict.changes.append(f"replace --criterion {name} by --criterion moe_{name}")
        criterion[1] = f"moe_{name}"
    if any(re.fullmatch(r"--(\w+-)?moe-freq", one[0]) for one in groups):  # a branch's command
        if not given("--moe-preset"):
            verdict.changes.append("add --moe-preset fairseq, which gives the branch's routing")
            groups.append(["--moe-preset", "fairseq"])
    elif not any(re.match(r"--(\w+-)?moe-|--sparse-attention", one[0]) for one in groups):
        example = [["--moe-freq", "1"], ["--moe-expert-count", "8"]]
        verdict.changes.append("add --moe-freq and --moe-expert-count, which were taken as 1 and 8")
        groups += example
    return own_folder
