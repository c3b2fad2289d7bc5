"""Follows a script's assignments and plain conditions, and lists the commands that it would run."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from moe_layers.options import ConfigError
from moe_recipes.check.shell.conditions import Truth, both, either, holds, negated
from moe_recipes.check.shell.statements import Statement, statements_of, take_function
from moe_recipes.check.shell.tokens import Token, tokens_of
from moe_recipes.check.shell.variables import Variables
from moe_recipes.hosts.commands import Command

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_ITEM = re.compile(r"([A-Za-z_]\w*)\[(\d{1,4})\]=(.*)", re.S)
_PASTED_AROUND = re.compile(r"^[ \t]*(?:```\w*[ \t]*$|\$ )", re.M)  # a fence or a prompt
_TAKES_A_SCRIPT = re.compile(r"-[a-z]*c|--wrap|--command")
_DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
_DEEPEST = 8  # scripts and functions within others
_MOST_CALLS = 1000


@dataclass
class _Block:
    """An `if`, a loop, a `case` or a pair of braces."""

    line: int
    runs: Truth = True  # the branch that is being read
    rest: Truth = True  # that no earlier branch has run
    in_condition: bool = False
    in_pattern: bool = False
    subject: str = ""  # of a `case`
    matches: Truth = False  # the patterns that are being read


class _Functions(dict[str, list[Statement]]):
    """The bodies by name, and the names that were called, in order."""

    def __init__(self) -> None:
        self.calls: list[str] = []


class _Reader:
    def __init__(
        self,
        variables: Variables,
        functions: _Functions,
        depth: int = 0,
        doubts: tuple[str, ...] = (),
    ) -> None:
        self.commands: list[Command] = []
        self._variables, self._functions = variables, functions
        self._depth, self._doubts = depth, doubts
        self._blocks: list[_Block] = []
        self._status: Truth = True
        self._joined_by = "\n"

    def read(self, statements: Iterable[Statement]) -> list[Command]:
        waiting = deque(statements)
        while waiting:
            if function := take_function(waiting):
                self._functions[function[0]] = function[1]
                continue
            statement, end = waiting.popleft()
            if statement:
                self._statement(self._after_keywords(statement))
            if statement or end != "\n":
                self._joined_by = end
            block = self._blocks[-1] if self._blocks else None
            if block and end == ";;":
                block.in_pattern, block.matches = True, False
            elif block and end == ")" and block.in_pattern:
                block.in_pattern, block.runs = False, both(block.rest, block.matches)
                block.rest = both(block.rest, negated(block.matches))
        return self.commands

    def _reached(self) -> Truth:
        return {"&&": self._status, "||": negated(self._status)}.get(self._joined_by, True)

    def _after_keywords(self, tokens: list[Token]) -> list[Token]:
        while tokens:
            keyword, blocks = tokens[0].text, self._blocks
            if keyword in ("if", "while", "until"):
                blocks.append(_Block(tokens[0].line, in_condition=True))
            elif keyword == "for":
                blocks.append(_Block(tokens[0].line, None))
                return []
            elif keyword == "case" and tokens[1:]:
                subject = self._variables.text(tokens[1].text)
                blocks.append(_Block(tokens[0].line, in_pattern=True, subject=subject))
                tokens = tokens[2:]  # and then `in`
            elif keyword == "{":
                blocks.append(_Block(tokens[0].line, self._reached()))
                self._joined_by = "\n"
            elif blocks and keyword in ("fi", "done", "esac", "}"):
                blocks.pop()
            elif blocks and keyword in ("elif", "else"):
                blocks[-1].runs, blocks[-1].in_condition = blocks[-1].rest, keyword == "elif"
            elif blocks and keyword in ("then", "do"):
                block, status = blocks[-1], self._status if keyword == "then" else None
                block.runs, block.rest = both(block.rest, status), both(block.rest, negated(status))
                block.in_condition = False
            elif blocks and blocks[-1].in_pattern:
                pattern = holds([blocks[-1].subject, "==", self._variables.text(keyword)])
                blocks[-1].matches = either(blocks[-1].matches, pattern)
            else:
                return tokens
            tokens = tokens[1:]
        return tokens

    def _statement(self, tokens: list[Token]) -> None:
        if not tokens:
            return
        before, joined_by, reached = self._status, self._joined_by, self._reached()
        gates = [(block.line, block.runs) for block in self._blocks] + [(tokens[0].line, reached)]
        if any(runs is False for _, runs in gates):
            return
        self._variables.doubts = [
            *self._doubts,
            *(
                f"line {line}: it cannot be told which way this goes, so every branch was read, "
                "and a variable has the last value that one gives it"
                for line, runs in gates
                if runs is None
            ),
            *(f"line {one.line}: {one.text}" for one in tokens if one.kind == "slip"),
        ]
        status = self._run([token for token in tokens if token.kind != "slip"])
        if joined_by == "||":
            status = either(before, status)
        self._status = both(before, status) if joined_by == "&&" else status

    def _run(self, tokens: list[Token]) -> Truth:
        variables = self._variables
        for document in (token for token in tokens if token.kind.endswith("document")):
            expands = document.kind == "document"
            self._read_inner(document.text, expands)
        tokens = [token for token in tokens if not token.kind.endswith("document")]
        if not tokens:
            return True
        if tokens[0].text in _DECLARATIONS or all(
            token.kind == "item" or _ASSIGNMENT.match(token.text) for token in tokens
        ):
            self._assign(tokens)
            return True
        if found := _ITEM.match(tokens[0].text):
            items, at = variables.get(found[1]) or [], int(found[2])
            variables.assign(found[1], [*items[:at], variables.text(found[3]), *items[at + 1 :]])
            return True
        if tokens[0].text == "[[":  # nothing is split or dropped there
            return holds([variables.text(token.text) for token in tokens[1:-1]])
        words = [word for token in tokens for word in variables.words(token.text)]
        match words:
            case ["[", *condition, "]"] | ["test", *condition]:
                return holds(condition)
            case ["true" | "false" as word]:
                return word == "true"
            case ["unset", *names]:
                for name in names:
                    variables.unset(name)
            case ["eval", *rest]:
                self._read_inner(" ".join(rest))
            case ["source" | ".", file, *_]:
                self._doubts += (f"line {tokens[0].line}: {file} was not read",)
            case [name, *arguments] if name in self._functions:
                self.call(name, arguments)
            case [first, *_] if first not in ("echo", "printf", ":"):
                self._record(words, tokens[0].line)
        # Any other command is taken to succeed, unless the script asks.
        return None if self._blocks and self._blocks[-1].in_condition else True

    def _assign(self, tokens: list[Token]) -> None:
        variables = self._variables
        for at, token in enumerate(tokens):
            if token.kind == "item":
                continue
            found = _ASSIGNMENT.match(token.text)
            name = found[1] if found else token.text
            if found:
                earlier = (variables.get(name) or []) if found[2] else []
                value = "".join(earlier[:1]) + variables.text(found[3])
                items = itertools.takewhile(lambda one: one.kind == "item", tokens[at + 1 :])
                words = [word for item in items for word in variables.words(item.text)]
                variables.assign(name, earlier + words if token.kind == "array" else [value])
            if tokens[0].text == "export":
                variables.exported.add(name)

    def _record(self, words: list[str], line: int) -> None:
        doubts = list(self._variables.doubts)
        if words[0].startswith("--") and self.commands:
            last = self.commands.pop()
            slip = f"line {line}: the shell would end the command before it: join it on with \\"
            slips = [] if any(slip[-20:] in doubt for doubt in last.doubts) else [slip]
            doubts = [*last.doubts, *doubts, *slips]
            self.commands.append(Command([*last.words, *words], last.variables, doubts))
            return
        variables = self._variables.environment()
        for word in words:  # in front of the program, or given to `env`, `docker -e` and the like
            if found := _ASSIGNMENT.match(word):
                variables[found[1]] = found[3]
        self.commands.append(Command(words, variables, doubts))
        for before, word in zip(["", *words], words, strict=False):
            script = word.removeprefix("--wrap=")
            given = script != word or _TAKES_A_SCRIPT.fullmatch(before) or words[0] == "ssh"
            if given and len(script.split()) > 1:
                self._read_inner(script)

    def _read_inner(self, text: str, expands: bool = False) -> None:
        if self._depth == _DEEPEST:
            return
        try:
            text = self._variables.text(text, quoted=True) if expands else text
            self._read_within(statements_of(tokens_of(text)))
        except ConfigError:  # it may be Python, or prose
            return

    def _read_within(self, statements: Iterable[Statement]) -> None:
        doubts = tuple(self._variables.doubts)
        reader = _Reader(self._variables, self._functions, self._depth + 1, doubts)
        self.commands += reader.read(statements)

    def call(self, name: str, arguments: list[str] | None) -> None:
        self._functions.calls.append(name)
        if self._depth < _DEEPEST and len(self._functions.calls) < _MOST_CALLS:
            with self._variables.arguments(arguments):
                self._read_within(self._functions[name])


def commands_of(script: str, environment: Mapping[str, str]) -> list[Command]:
    """The simple commands of `script`, with those that it hands to `bash -c`, `eval` or `sbatch`.

    Args:
        script: a whole shell script, or one pasted command.
        environment: the variables that are set before it starts.

    Raises:
        ConfigError: if a quote or a bracket is never closed.
    """
    reader = _Reader(Variables(environment), functions := _Functions())
    reader.read(statements_of(tokens_of(_PASTED_AROUND.sub("", script))))
    for name in list(functions):
        if name not in functions.calls:  # it may be called by a name that is not known here
            reader.call(name, None)
    return reader.commands
