"""A script's variables, and the expansion of words. What is not known stays in the word."""

import ast
import contextlib
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

from moe_layers.options import ConfigError
from moe_recipes.check.shell.tokens import end_of_group
from moe_recipes.hosts.commands import UNKNOWN

_BREAK, _QUOTED = "\0", "\1"  # in an expanded word: where it splits, and that it stays if empty
_LONGEST = 1 << 20
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])")
_BRACED = re.compile(r"(\w+|[@*])(?:\[([@*]|\d+)\])?(?:(:?)([-=+?])(.*))?", re.S)
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


class Variables:
    """Every variable is a list of words, as in bash, where a scalar is an array of one.

    Attributes:
        exported: the names that a program would see.
        doubts: the guesses that the values expanded since it was last cleared rest on.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._values = {name: [value] for name, value in environment.items()}
        self._doubts_of: dict[str, list[str]] = {}
        self.exported = set(environment)
        self.doubts: list[str] = []

    def assign(self, name: str, words: list[str]) -> None:
        """Set a variable, which takes on the present `doubts`."""
        self._values[name], self._doubts_of[name] = words, list(dict.fromkeys(self.doubts))

    def unset(self, name: str) -> None:
        """From here on the variable is known to be empty."""
        self.assign(name, [])
        self.exported.discard(name)

    @contextlib.contextmanager
    def arguments(self, words: list[str] | None) -> Iterator[None]:
        """Within a function, `$1` and `$@` are `words`. None leaves them unknown."""
        own = {}
        if words is not None:
            own = {str(at + 1): words[at : at + 1] for at in range(9)}
            own |= {"@": words, "*": words, "#": [str(len(words))]}
        outer = {name: self._values[name] for name in own if name in self._values}
        self._values |= own
        yield
        self._values = {k: v for k, v in self._values.items() if k not in own} | outer

    def get(self, name: str) -> list[str] | None:
        """Its words, or None if nothing has set it."""
        self.doubts += self._doubts_of.get(name, ())
        return self._values.get(name)

    def environment(self) -> dict[str, str]:
        """What a program that starts now would see."""
        return {name: words[0] for name in self.exported if (words := self._values.get(name))}

    def words(self, word: str) -> list[str]:
        """What a word on a command line becomes."""
        parts = self._expand(word, quoted=False, splits=True).split(_BREAK)
        return [part.replace(_QUOTED, "") for part in parts if part]

    def text(self, word: str, quoted: bool = False) -> str:
        """What an assignment's value becomes; with `quoted`, a here-document."""
        return self._expand(word, quoted, splits=False).replace(_BREAK, " ").replace(_QUOTED, "")

    def _expand(self, word: str, quoted: bool, splits: bool) -> str:
        parts, at, size = [], 0, 0
        while at < len(word):
            letter, end = word[at], at + 1
            if letter == "\\":
                escaped, end = word[end : end + 1], end + 1
                kept = quoted and escaped not in '$`"\\'
                part = "" if escaped == "\n" else letter * kept + escaped
            elif letter in "'\"" and not quoted:
                inside = word[end : (end := end_of_group(word, at)) - 1]
                part = self._expand(inside, True, splits) if letter == '"' else inside
                part = part if "@" in inside and not part else _QUOTED + part
            elif found := self._substitution(word, at):
                part, end = found
                part = re.sub(r"\s+", _BREAK, part) if splits and not quoted else part
            else:
                part = letter
            parts.append(part)
            at, size = end, size + len(part)
            if size > _LONGEST:
                raise ConfigError(f"a word grows to more than {_LONGEST} characters: shorten it")
        return "".join(parts)

    def _substitution(self, word: str, at: int) -> tuple[str, int] | None:
        """The value of the one that begins at `at`, and its end."""
        if found := _NAME.match(word, at):
            return self._parameter(found[1]), found.end()
        if not word.startswith(("${", "$(", "`"), at):
            return None
        start = at + (word[at] == "$")
        inside = word[start + 1 : (end := end_of_group(word, start)) - 1]
        if word[start] == "{":
            return self._parameter(inside), end
        if inside.startswith("(") and (number := self._arithmetic(inside)) is not None:
            return str(number), end
        if found := re.fullmatch(r"\s*(?:which|command -v) (\S+)\s*", inside):
            return self.text(found[1]), end
        name = re.search(r"[\w./-]+|$", inside)
        return f"$({name and name[0]}...)", end

    def _parameter(self, inside: str) -> str:
        if not (found := _BRACED.fullmatch(inside)):
            return "${" + re.sub(r"[\s{}]", "", inside) + "}"
        name, index, colon, action, other = found.groups()
        words, index = self.get(name), name if name in ("@", "*") else index
        if words is not None and index not in ("@", "*"):
            words = words[int(index or 0) :][:1]
        value = (_BREAK if index == "@" else " ").join(words or ())
        is_set = words is not None and bool(value or not colon) and not UNKNOWN.fullmatch(value)
        if action == "+":
            return self.text(other) if is_set else ""
        if action in ("-", "=") and not is_set:
            value = self.text(other)
            if action == "=":
                self.assign(name, [value])
            return value
        return "${" + name + "}" if words is None else value

    def _arithmetic(self, expression: str) -> int | None:
        def value_of(node: Any) -> int:
            if isinstance(node, ast.BinOp):
                left, right = value_of(node.left), value_of(node.right)
                return int(_ARITHMETIC[type(node.op)](left, right)) % 2**63
            return int((self.get(node.id) or [""])[0] if isinstance(node, ast.Name) else node.value)

        try:
            return value_of(ast.parse(self.text(expression, quoted=True), mode="eval").body)
        except (ArithmeticError, AttributeError, KeyError, SyntaxError, TypeError, ValueError):
            return None
