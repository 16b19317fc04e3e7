"""Keeping secrets out of what people read. The message itself is never changed."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from celery_retrykit.text import explained

MASK = "********"
#: An argument whose name nobody knows may be a secret.
UNNAMED = "#*"

_SECRET_PART = re.compile(
    r"passw(or)?d|passphrase|secret|token|credential|authori[sz]ation|cookie|signature|bearer|cardnumber"
    r"|(api|access|private|signing|encryption|license|auth)key|session(id|key)"
)
_SECRET_WORDS = {"auth", "pass", "pwd", "pin", "otp", "cvv", "cvc", "jwt", "ssn", "dsn", "sig"}
# A language model's `max_tokens` is a number of words, and not a credential.
_TOKEN_COUNT = re.compile(
    r"\b(max|min|num|n|total|prompt|completion|input|output)( new)? tokens\b|\btokens? (count|limit|budget)\b"
)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_URL_USER = re.compile(r"(?<=://)([^\s/?#'\"]{1,2000})(?=@)")
_QUERY_FIELD = re.compile(r"(?<=[?&;])([\w.%\[\]-]{1,100})=([^\s&;#'\"]+)")
_QUOTED_FIELD = re.compile(
    r"""(?<![\w-])([\w-]{1,100})(["']? ?[:=] ?b?(["']))((?:(?!\3)[^\\\n]|\\.){1,4000})(?=\3)"""
)

_DEPTH = 50
_MOST_SECRETS = 2000
_FEW_SECRETS = 50
_SHORT = 4


@lru_cache(maxsize=4096)
def _looks_secret(name: str) -> bool:
    words = _TOKEN_COUNT.sub("", " ".join(word.lower() for word in _WORDS.findall(name))).split()
    return bool(_SECRET_PART.search("".join(words)) or _SECRET_WORDS.intersection(words))


def _is_listed(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class Redactor:
    """Knows which names are secret and, once it has learnt a job's arguments, which values are."""

    def __init__(self, names: Iterable[str] = (), harmless: Iterable[str] = ()) -> None:
        """`names` are secret whatever they look like. `harmless` names only look secret."""
        self.names = [name.lower() for name in names]
        self.harmless = [name.lower() for name in harmless]
        self._values: set[str] = set()
        #: For the first characters of each value, the lengths of the values that start so.
        self._lengths: dict[str, set[int]] = {}
        self._start_sizes: set[int] = set()
        self._is_secret_name: dict[str, bool] = {}

    def is_secret(self, name: object) -> bool:
        text = (name.decode(errors="replace") if isinstance(name, bytes) else str(name))[:200]
        if text not in self._is_secret_name:
            lower = text.lower()
            looks_secret = _looks_secret(text) and not _is_listed(lower, self.harmless)
            self._is_secret_name[text] = looks_secret or _is_listed(lower, self.names)
        return self._is_secret_name[text]

    def learn(self, arguments: Mapping[str, Any]) -> "Redactor":
        for secret in self._secrets(arguments, False, _DEPTH, set()):
            if len(self._values) >= _MOST_SECRETS:
                break
            for value in _spellings(secret):
                self._values.add(value)
                self._start_sizes.add(min(len(value), _SHORT))
                self._lengths.setdefault(value[:_SHORT], set()).add(len(value))
        return self

    def text(self, text: str) -> str:
        """Mask every known secret, credentials in URLs, and the values of fields with secret names."""
        text = explained(text)
        for value in sorted(self._values_in(text), key=len, reverse=True):
            if len(value) >= _SHORT:
                text = text.replace(value, MASK)
            else:
                text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", MASK, text)
        text = _URL_USER.sub(MASK, text)
        text = _QUERY_FIELD.sub(lambda m: f"{m[1]}={MASK}" if self._is_secret_in_url(m[1]) else m[0], text)
        return _QUOTED_FIELD.sub(lambda m: f"{m[1]}{m[2]}{MASK}" if self.is_secret(m[1]) else m[0], text)

    def value(self, value: Any, depth: int = _DEPTH) -> Any:
        """A copy of decoded arguments with every secret masked."""
        if depth == 0:
            return MASK
        if isinstance(value, Mapping):
            return {
                key: MASK if self.is_secret(key) and item is not None else self.value(item, depth - 1)
                for key, item in value.items()
            }
        if self.is_secret_pair(value):
            return [value[0], MASK]
        if isinstance(value, list | tuple):
            return [self.value(item, depth - 1) for item in value]
        if isinstance(value, bytes):
            text = value.decode("latin-1")
            return self.text(text).encode("latin-1")
        return self.text(value) if isinstance(value, str) else value

    def _values_in(self, text: str) -> set[str]:
        """In a time that grows with the text, and not with the number of secrets."""
        if len(self._values) <= _FEW_SECRETS:
            return {value for value in self._values if value in text}
        pieces = (
            text[start : start + length]
            for size in self._start_sizes
            for start in range(len(text))
            for length in self._lengths.get(text[start : start + size], ())
        )
        return self._values.intersection(pieces)

    def _is_secret_in_url(self, name: str) -> bool:
        return name.lower() == "key" or self.is_secret(unquote(name))

    def is_secret_pair(self, value: object) -> bool:
        """Such as a header in a list of them."""
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        return is_pair and isinstance(name := value[0], str) and len(name) <= 40 and self.is_secret(name)  # type: ignore[index]

    def _secrets(self, value: Any, secret: bool, depth: int, seen: set[int]) -> Iterator[str]:
        if isinstance(value, bytes):
            yield from [repr(value)[2:-1]] * secret
            value = value.decode(errors="replace")
        if isinstance(value, str):
            yield from (user.partition(":")[2] or user for user in _URL_USER.findall(value))
            yield from (item for name, item in _QUERY_FIELD.findall(value) if self._is_secret_in_url(name))
        if value is None or isinstance(value, bool) or depth == 0 or id(value) in seen:
            return
        items: Iterable[tuple[object, Any]]
        if self.is_secret_pair(value):
            items = [(value[0], value[1])]
        elif isinstance(value, list | tuple | set | frozenset):
            items = (("", item) for item in value)
        elif isinstance(value, Mapping) or getattr(value, "__dict__", None):
            items = (value if isinstance(value, Mapping) else vars(value)).items()
        else:
            yield from [str(value)] * secret
            return
        if not secret:  # an object that is also reached through a secret name is looked at again
            seen.add(id(value))
        for name, item in items:
            hidden = secret or bool(name and self.is_secret(name))
            yield from self._secrets(
                item, hidden, min(depth, 6 if hidden else depth) - 1, set() if hidden else seen
            )


def _spellings(secret: str) -> set[str]:
    """The forms in which a value reaches error text."""
    forms = {secret, secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1], unquote(secret)}
    data = secret.encode(errors="replace")
    forms |= {quote(data), quote(data, safe=""), quote_plus(data)}
    scheme, _, rest = secret.partition(" ")
    if scheme.lower() in ("bearer", "basic", "token"):
        forms.add(rest)
    return {form for form in forms if form.strip() and form not in MASK}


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
    return ["*" * (p.kind == p.VAR_POSITIONAL) + p.name for p in parameters if p.kind <= p.VAR_POSITIONAL]
