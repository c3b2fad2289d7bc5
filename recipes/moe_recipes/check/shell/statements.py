"""Groups a script's tokens into simple commands, and finds its functions."""

import re
from collections import deque
from collections.abc import Iterator

from moe_layers.options import ConfigError
from moe_recipes.check.shell.tokens import Token

Statement = tuple[list[Token], str]
_BEFORE_A_COMMAND = ("{", "}", "then", "else", "do")


def statements_of(tokens: Iterator[Token]) -> Iterator[Statement]:
    """Each simple command, with the operator that ends it. An array's items stay within it."""
    statement: list[Token] = []
    in_array = in_test = redirected = False
    for token in tokens:
        in_test = token.text == "[[" or (in_test and token.text not in ("]]", ";"))
        if in_test:  # its operators are words
            statement += [token._replace(kind="word")] if token.text != "\n" else []
        elif token.kind == "redirection":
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


def take_function(waiting: deque[Statement]) -> tuple[str, list[Statement]] | None:
    """If `waiting` begins with a function's definition, remove it, and return its name and body."""
    tokens, end = waiting[0]
    words = [token.text for token in tokens]
    has_brackets = end == "(" and len(waiting) > 1 and waiting[1] == ([], ")")
    start = 2 if words[:1] == ["function"] else 1
    if len(words) < start or not (start == 2 or (has_brackets and len(words) == 1)):
        return None
    waiting.popleft()
    if has_brackets:
        waiting.popleft()
    else:
        waiting.appendleft((tokens[start:], end))
    body, depth = [], 0
    while waiting:
        body.append(waiting.popleft())
        for token in body[-1][0]:
            if token.text not in _BEFORE_A_COMMAND:
                break
            depth += (token.text == "{") - (token.text == "}")
        if body[-1][0] and depth <= 0:
            break
    return words[start - 1], body
