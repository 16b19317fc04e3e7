"""The names of a job's arguments, and which of them are secret."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

#: An argument whose name nobody knows may be a secret.
UNNAMED = "#*"

_SECRET_PART = re.compile(
    r"passw(or)?d|passphrase|secret|token|credential|authori[sz]ation|cookie|signature|bearer|cardnumber"
    r"|(api|access|private|signing|encryption|license|auth|account)key|session(id|key)"
)
_SECRET_WORDS = {"auth", "pass", "pwd", "pin", "otp", "cvv", "cvc", "jwt", "ssn", "dsn", "sig"}
# A language model's `max_tokens` is a number of words, and not a credential.
_TOKEN_COUNT = re.compile(
    r"\b(max|min|num|n|total|prompt|completion|input|output)( new)? tokens\b|\btokens? (count|limit|budget)\b"
)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    words = _TOKEN_COUNT.sub("", " ".join(word.lower() for word in _WORDS.findall(name))).split()
    return bool(_SECRET_PART.search("".join(words)) or _SECRET_WORDS.intersection(words))


def is_listed(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def by_name(parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each argument under its parameter's name. The last parameter may be '*name', for all that are left."""
    named = {}
    for index, value in enumerate(args):
        name = parameters[min(index, len(parameters) - 1)] if parameters else ""
        if name.startswith("*"):
            name = f"{name[1:]}[{index - len(parameters) + 1}]"
        elif index >= len(parameters) or name in kwargs:
            name = f"#{index + 1}"
        named[name] = value
    return named | dict(kwargs)


def positional_names(signature: Any) -> list[str]:
    parameters = signature.parameters.values()
    return [
        ("*" if p.kind == p.VAR_POSITIONAL else "") + p.name for p in parameters if p.kind <= p.VAR_POSITIONAL
    ]
