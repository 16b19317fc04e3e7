"""Masking the secrets in a job's arguments, and in any text about the job."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from celery_retrykit.redaction.fields import secrets_in
from celery_retrykit.redaction.names import is_listed, looks_secret
from celery_retrykit.redaction.values import MASK, KnownValues, readings
from celery_retrykit.text import explained

_DEPTH = 50


class Redactor:
    """Knows which names are secret and, once it has learnt a job's arguments, which values are."""

    def __init__(self, names: Iterable[str] = (), harmless: Iterable[str] = ()) -> None:
        """`names` are secret whatever they look like. `harmless` names only look secret."""
        self.names = [name.lower() for name in names]
        self.harmless = [name.lower() for name in harmless]
        self._known = KnownValues()
        self._is_secret_name: dict[str, bool] = {}

    def is_secret(self, name: object) -> bool:
        text = (name.decode(errors="replace") if isinstance(name, bytes) else str(name))[:200]
        if text not in self._is_secret_name:
            lower = text.lower()
            seems_secret = looks_secret(text) and not is_listed(lower, self.harmless)
            self._is_secret_name[text] = seems_secret or is_listed(lower, self.names)
        return self._is_secret_name[text]

    def learn(self, arguments: Mapping[str, Any]) -> "Redactor":
        for secret in self._secrets(arguments, False, _DEPTH, set()):
            if self._known.is_full:
                break
            self._known.add(secret)
        return self

    def text(self, text: str) -> str:
        """Mask every known secret, credentials in URLs, and the values of fields with secret names."""
        text = explained(text)
        fields = (found[:2] for found in secrets_in(text, self.is_secret))
        pieces, shown_from = list[str](), 0
        for start, end in sorted({*fields, *self._known.places_in(text)}):
            if start > shown_from or not pieces:
                pieces += (text[shown_from:start], MASK)
            shown_from = max(shown_from, end)
        return "".join([*pieces, text[shown_from:]])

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

    def is_secret_pair(self, value: object) -> bool:
        """Such as a header in a list of them."""
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        return is_pair and isinstance(name := value[0], str) and len(name) <= 40 and self.is_secret(name)  # type: ignore[index]

    def _secrets(self, value: Any, secret: bool, depth: int, seen: set[int]) -> Iterator[str]:
        if isinstance(value, bytes):
            if secret:
                yield repr(value)[2:-1]
            value = value.decode(errors="replace")
        if isinstance(value, str):
            for found in secrets_in(value, self.is_secret):
                yield from readings(found.value)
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
            if secret:
                yield str(value)
            return
        if not secret:  # an object that is also reached through a secret name is looked at again
            seen.add(id(value))
        for name, item in items:
            hidden = secret or bool(name and self.is_secret(name))
            yield from self._secrets(
                item, hidden, min(depth, 6 if hidden else depth) - 1, set() if hidden else seen
            )
