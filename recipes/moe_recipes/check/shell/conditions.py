"""What a script's tests give, where that can be told without running anything."""

import fnmatch
import operator

from moe_recipes.hosts.commands import UNKNOWN

_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

Truth = bool | None  # None: it cannot be told


def negated(value: Truth) -> Truth:
    return None if value is None else not value


def both(*values: Truth) -> Truth:
    return False if False in values else None if None in values else True


def either(*values: Truth) -> Truth:
    return negated(both(*map(negated, values)))


def holds(words: list[str]) -> Truth:
    """The result of `[[ words ]]`."""
    if "(" in words:
        return None
    for sign, join in (("||", either), ("&&", both)):
        if sign in words:
            at = words.index(sign)
            return join(holds(words[:at]), holds(words[at + 1 :]))
    if any(UNKNOWN.search(word) for word in words):
        return None
    match words:
        case ["!", *rest]:
            return negated(holds(rest))
        case [word] | ["-n", word]:
            return bool(word)
        case ["-z", word]:
            return not word
        case [left, "=" | "==" | "!=" as sign, right]:
            return fnmatch.fnmatchcase(left, right) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS and left.isdecimal() and right.isdecimal():
            return bool(_COMPARISONS[sign](int(left), int(right)))
    return None
