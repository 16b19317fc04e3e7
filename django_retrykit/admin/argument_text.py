"""A job's arguments as plain JSON for a person to edit, and back.

What comes back is laid over the stored arguments: whatever is unchanged, masks included, keeps its stored
value, and a changed value keeps the type that was in its place.
"""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.policy.errors import brief
from celery_retrykit.redaction import MASK
from celery_retrykit.text import one_line

TEXT_LIMIT = 200_000

# Characters that JSON allows raw, but that would not survive a page and a form.
_FRAGILE = re.compile(r"[\x7f-\xa0\u200b-\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")
#: What is left of a mask.
_STARS = re.compile(r"\*\*|^\s*\*\s*$")
_NEW = object()


class Unsure(RequeueError):
    """The edit may be meant, and the person is to say so."""


class _Number(float):
    """A JSON number that remembers its digits, in case it is meant as a Decimal."""

    def __init__(self, text: str) -> None:
        self.text = text


def _is_text(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


def _finite(text: str) -> Decimal:
    if not (number := Decimal(text)).is_finite():
        raise ValueError(text)
    return number


def _type_of(value: object) -> tuple[str, Callable[[str], Any]] | None:
    """The name and the reader of a type that JSON lacks."""
    if isinstance(value, bytes):
        if _is_text(value):
            return "bytes, as text", str.encode
        return "bytes, in base64", lambda text: base64.b64decode("".join(text.split()), validate=True)
    kinds: tuple[tuple[type, str, Callable[[str], Any]], ...] = (
        (Decimal, "a Decimal, such as 19.90", _finite),
        (UUID, "a UUID", UUID),
        (datetime, "a datetime, such as 2030-01-31T09:30:00+00:00", datetime.fromisoformat),
        (date, "a date, such as 2030-01-31", date.fromisoformat),
        (time, "a time, such as 09:30:00", time.fromisoformat),
    )
    name, read = next(((name, read) for cls, name, read in kinds if isinstance(value, cls)), ("", str))
    return (name, lambda text: read(text.strip())) if name else None


def _plain(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode() if _is_text(value) else base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def write(masked: Mapping[str, Any]) -> str:
    text = json.dumps(masked, indent=2, ensure_ascii=False, default=_plain)
    if len(text) > TEXT_LIMIT:
        raise RequeueError(f"They take {len(text):,} characters, and the form holds {TEXT_LIMIT:,}.")
    return _FRAGILE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def typed_places(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if kind := _type_of(value):
        yield one_line(path, 200), kind[0]
    elif isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from typed_places(item, f"{path}.{key}".lstrip("."))


def read(
    text: str, stored: Mapping[str, Any], masked: Mapping[str, Any], is_sure: bool = False
) -> dict[str, Any]:
    if len(text) > 2 * TEXT_LIMIT:
        raise RequeueError(f"The text is longer than the limit of {TEXT_LIMIT:,} characters.")
    try:
        edited = json.loads(text, parse_float=_Number, object_pairs_hook=_unique)
        if not isinstance(edited, dict):
            raise RequeueError('Write the arguments as one JSON object: {"name": value}.')
        named = dict(_laid_over(edited, stored, masked, ""))
        nulls = set() if is_sure else set(_nulls(named, "")) - set(_nulls(stored, ""))
        for path, kind in typed_places(stored):
            if path in nulls:
                raise Unsure(f"{path} is {kind}, and would be null. If the task can take that, say so below.")
        return named
    except json.JSONDecodeError as error:
        found = f" Found {text[error.pos]!a}." if error.pos < len(text) else ""
        raise RequeueError(
            f"Not JSON at line {error.lineno}, column {error.colno}: {error.msg}.{found}"
        ) from None
    except RequeueError:
        raise
    except (RecursionError, ValueError):
        raise RequeueError("The text is nested too deeply, or has a number that is too long.") from None


def _nulls(value: Any, path: str) -> Iterator[str]:
    if value is None:
        yield one_line(path, 200)
    elif isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _nulls(item, f"{path}.{key}".lstrip("."))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise RequeueError(f"{brief(key)} is given twice. Remove one.")
        found[key] = value
    return found


def _as_written(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _laid_over(edited: Any, stored: Any, masked: Any, path: str) -> Any:
    if stored is not _NEW and not isinstance(edited, _Number) and _as_written(edited) == _as_written(masked):
        return stored
    if isinstance(edited, dict):
        keys = {str(key): key for key in masked} if isinstance(masked, Mapping) else {}
        return {
            keys.get(name, name): _laid_over(
                item, *_places(keys.get(name, _NEW), stored, masked), f"{path}.{name}".lstrip(".")
            )
            for name, item in edited.items()
        }
    if isinstance(edited, list):
        return [
            _laid_over(
                item, *_places(_origin(item, index, edited, masked, path), stored, masked), f"{path}.{index}"
            )
            for index, item in enumerate(edited)
        ]
    if isinstance(edited, str) and (MASK in edited or (MASK in str(masked) and _STARS.search(edited))):
        raise RequeueError(
            f"{path} still has a mask in it. Leave the value exactly as it was, or write all of it."
        )
    return _typed(edited, stored, path)


def _places(key: Any, stored: Any, masked: Any) -> tuple[Any, Any]:
    return (_NEW, _NEW) if key is _NEW else (stored[key], masked[key])


def _origin(item: Any, index: int, edited: list[Any], masked: Any, path: str) -> Any:
    """The index of the stored item that `item` was made from, which may have moved."""
    if not (isinstance(masked, list) and masked):
        return _NEW
    written, same_length = _as_written(item), len(edited) == len(masked)
    if same_length and written == _as_written(masked[index]):
        return index
    twins = [at for at, other in enumerate(masked) if _as_written(other) == written]
    if MASK in written and (len(twins) > 1 or not (twins or same_length)):
        raise RequeueError(
            f"It is unclear whose secret {path}.{index} has. Write it out, or keep the list's length."
        )
    return twins[0] if twins else min(index, len(masked) - 1)


def _typed(edited: Any, stored: Any, path: str) -> Any:
    if (kind := _type_of(stored)) is None or edited is None:
        return float(edited) if isinstance(edited, _Number) else edited
    text = edited.text if isinstance(edited, _Number) else str(edited)
    try:
        value = kind[1](text)
    except (ValueError, ArithmeticError):
        raise RequeueError(f"{path} is {kind[0]}; {brief(text)} is not one.") from None
    if isinstance(stored, datetime) and stored.tzinfo and not value.tzinfo:
        raise RequeueError(f"{path} needs its offset from UTC, such as +00:00.")
    return value
