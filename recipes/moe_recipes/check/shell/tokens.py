"""Cuts a script into words and operators. A word keeps its quotes, which `shlex` would not."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from moe_layers.options import ConfigError

_BLANK = re.compile(r"(?:[^\S\n]|\\\n|\\\Z)+|#.*")
_SPOILT_CONTINUATION = re.compile(r"\\[^\S\n]+(?:#.*)?(?:\n|\Z)")
_HERE_DOCUMENT = re.compile(r"""<<(?!<)-?[ \t]*(['"\\]?)(\w+)['"]?""")
_REDIRECTION = re.compile(r"(?:\d*|&)(?:>>|>&|<&|>\||<<<|[<>])")
_OPERATOR = re.compile(r"&&|\|\||\|&|;;|[\n;&|()]")
# A layer pattern or a pipeline layout, as in ([0]*3+[1]*58) and Et*2|(tt|)*5L.
_BARE_PATTERN = re.compile(r"(?=\S*[(|])(?=\S*[*\[E])[][()|*+,/\dA-Zmt-]+(?=\s|\Z)")
_CLOSING = {"'": "'", '"': '"', "`": "`", "(": ")", "{": "}"}


class Token(NamedTuple):
    """`kind` is word, operator, redirection, document (quoted if it is not expanded) or slip."""

    kind: str
    text: str
    line: int


def end_of_group(text: str, start: int) -> int:
    """The index behind the quote or bracket that closes the one at `start`."""
    opening, at = text[start], start + 1
    while at < len(text):
        letter = text[at]
        if letter == _CLOSING[opening]:
            return at + 1
        if opening == "'":
            at += 1
        elif letter == "\\":
            at += 2
        elif text.startswith(("$(", "${"), at):
            at = end_of_group(text, at + 1)
        elif opening in "({" and letter in f"'\"{opening}":
            at = end_of_group(text, at)
        else:
            at += 1
    line = text.count("\n", 0, start) + 1
    raise ConfigError(f"the {opening} on line {line} is never closed: add its {_CLOSING[opening]}")


def _end_of_word(text: str, at: int) -> int:
    while at < len(text) and not text[at].isspace() and text[at] not in ";&|()<>":
        if text[at] == "\\":
            if _SPOILT_CONTINUATION.match(text, at):
                break
            at += 2
        elif text.startswith(("$(", "${"), at):
            at = end_of_group(text, at + 1)
        else:
            at = end_of_group(text, at) if text[at] in "'\"`" else at + 1
    return at


def tokens_of(text: str) -> Iterator[Token]:
    """The tokens of `text`. A slip is a mistake whose meaning is plain, and is read as meant."""
    at, line, after_flag = 0, 1, False
    documents: list[re.Match[str]] = []
    while at < len(text):
        if found := _SPOILT_CONTINUATION.match(text, at):
            if text[found.end() :].strip():
                yield Token("slip", "the \\ must be the line's last character", line)
        elif found := _BLANK.match(text, at):
            pass
        elif found := _HERE_DOCUMENT.match(text, at):
            documents.append(found)
        elif found := _REDIRECTION.match(text, at):
            yield Token("redirection", found[0], line)
        elif after_flag and (found := _BARE_PATTERN.match(text, at)):
            yield Token("slip", f"{found[0]} needs quotes", line)
            yield Token("word", f"'{found[0]}'", line)
            after_flag = False
        elif found := _OPERATOR.match(text, at):
            yield Token("operator", found[0], line)
            after_flag = False
        end = found.end() if found else _end_of_word(text, at)
        if not found:
            yield Token("word", text[at:end], line)
            after_flag = text.startswith("--", at)
        while documents and text[at:end].startswith("\n"):
            quote, name = documents.pop(0).groups()
            last = re.compile(rf"^\s*{name}\s*$|\Z", re.M).search(text, end)
            assert last
            body, end = text[end : last.start()], last.end()
            yield Token("quoted document" if quote else "document", body, line + 1)
        line, at = line + text.count("\n", at, end), end
