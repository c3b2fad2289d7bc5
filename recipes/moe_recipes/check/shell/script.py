"""Follows a script's assignments and plain conditions, and lists the commands that it would run."""

import fnmatch
import itertools
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from moe_layers.options import ConfigError
from moe_recipes.check.shell.tokens import Token, tokens_of
from moe_recipes.check.shell.variables import Variables
from moe_recipes.hosts.commands import UNKNOWN, Command

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_PASTED_AROUND = re.compile(r"^[ \t]*(?:```\w*[ \t]*$|\$ )", re.M)  # a fence or a prompt
_TAKES_A_SCRIPT = re.compile(r"-[a-z]*c|--wrap|--command")
_DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_DEEPEST = 8  # scripts within scripts

Truth = bool | None  # None: it cannot be told without running something


def _not(value: Truth) -> Truth:
    return None if value is None else not value


def _and(*values: Truth) -> Truth:
    return False if False in values else None if None in values else True


def _test(words: list[str]) -> Truth:
    """The result of `[ words ]`."""
    if any(UNKNOWN.search(word) for word in words):
        return None
    match words:
        case ["!", *rest]:
            return _not(_test(rest))
        case [word] | ["-n", word]:
            return bool(word)
        case ["-z", word]:
            return not word
        case [left, "=" | "==" | "!=" as sign, right]:
            return fnmatch.fnmatchcase(left, right) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS and left.isdecimal() and right.isdecimal():
            return bool(_COMPARISONS[sign](int(left), int(right)))
    return None


@dataclass
class _Block:
    """An `if`, a loop or a `case`."""

    line: int
    runs: Truth = True  # the branch that is being read
    rest: Truth = True  # that no earlier branch has run
    in_condition: bool = False
    in_pattern: bool = False


def _statements(tokens: Iterator[Token]) -> Iterator[tuple[list[Token], str]]:
    """Each simple command, with the operator that ends it. An array's items stay within it."""
    statement: list[Token] = []
    in_array = redirected = False
    for token in tokens:
        if token.kind == "redirection":
            redirected = True
        elif token.kind == "word" and redirected:
            redirected = False
        elif token.kind != "operator":
            statement.append(
                token._replace(kind="item") if in_array and token.kind == "word" else token
            )
        elif in_array:
            in_array = token.text != ")"
        elif token.text == "(" and statement and re.fullmatch(r"\w+\+?=", statement[-1].text):
            statement[-1], in_array = statement[-1]._replace(kind="array"), True
        else:
            yield statement, token.text
            statement, redirected = [], False
    if in_array:
        start = next(token for token in reversed(statement) if token.kind == "array")
        raise ConfigError(f"the ( on line {start.line} is never closed: add its )")
    yield statement, "\n"


class _Reader:
    def __init__(self, variables: Variables, depth: int = 0, doubts: tuple[str, ...] = ()) -> None:
        self.commands: list[Command] = []
        self._variables, self._depth, self._doubts = variables, depth, doubts
        self._blocks: list[_Block] = []
        self._status: Truth = True
        self._joined_by = "\n"

    def read(self, text: str) -> list[Command]:
        for statement, end in _statements(tokens_of(text)):
            if statement:
                self._statement(self._after_keywords(statement))
            if statement or end != "\n":
                self._joined_by = end
            if self._blocks and end in (";;", ")"):
                self._blocks[-1].in_pattern = end == ";;"
        return self.commands

    def _after_keywords(self, tokens: list[Token]) -> list[Token]:
        while tokens:
            keyword, blocks = tokens[0].text, self._blocks
            if keyword in ("if", "while", "until"):
                blocks.append(_Block(tokens[0].line, in_condition=True))
            elif keyword in ("for", "case"):
                blocks.append(_Block(tokens[0].line, None, in_pattern=keyword == "case"))
                return []
            elif blocks and keyword in ("fi", "done", "esac"):
                blocks.pop()
            elif blocks and keyword in ("elif", "else"):
                blocks[-1].runs, blocks[-1].in_condition = blocks[-1].rest, keyword == "elif"
            elif blocks and keyword in ("then", "do"):
                block, holds = blocks[-1], self._status if keyword == "then" else None
                block.runs, block.rest = _and(block.rest, holds), _and(block.rest, _not(holds))
                block.in_condition = False
            elif keyword not in ("{", "}"):
                return [] if blocks and blocks[-1].in_pattern else tokens
            tokens = tokens[1:]
        return tokens

    def _statement(self, tokens: list[Token]) -> None:
        if not tokens:
            return
        before, joined_by = self._status, self._joined_by
        reached = {"&&": before, "||": _not(before)}.get(joined_by, True)
        gates = [(block.line, block.runs) for block in self._blocks] + [(tokens[0].line, reached)]
        if any(runs is False for _, runs in gates):
            return
        self._variables.doubts = [
            *self._doubts,
            *(
                f"line {line}: it cannot be told which way this goes, so every branch was read"
                for line, runs in gates
                if runs is None
            ),
            *(f"line {one.line}: {one.text}" for one in tokens if one.kind == "slip"),
        ]
        status = self._run([token for token in tokens if token.kind != "slip"])
        if joined_by == "||":
            status = _not(_and(_not(before), _not(status)))
        self._status = _and(before, status) if joined_by == "&&" else status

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
        words = [word for token in tokens for word in variables.words(token.text)]
        match words:
            case ["[", *condition, "]"] | ["[[", *condition, "]]"] | ["test", *condition]:
                return _test(condition)
            case ["true" | "false" as word]:
                return word == "true"
            case ["unset", *names]:
                for name in names:
                    variables.unset(name)
            case ["eval", *rest]:
                self._read_inner(" ".join(rest))
            case ["[[", *_] | [*_, "]]"]:  # a part of a test with && or || inside
                return None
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
            reader = _Reader(self._variables, self._depth + 1, tuple(self._variables.doubts))
            self.commands += reader.read(text)
        except ConfigError:  # it may be Python, or prose
            return


def commands_of(script: str, environment: Mapping[str, str]) -> list[Command]:
    """The simple commands of `script`, with those that it hands to `bash -c`, `eval` or `sbatch`.

    Args:
        script: a whole shell script, or one pasted command.
        environment: the variables that are set before it starts.

    Raises:
        ConfigError: if a quote or a bracket is never closed.
    """
    return _Reader(Variables(environment)).read(_PASTED_AROUND.sub("", script))
