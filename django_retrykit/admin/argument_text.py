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
from itertools import pairwise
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
_HOSTS = re.compile(r"//[^/?#\s\"']*|host\W+[\w.-]+", re.IGNORECASE)
_NAMES_OF_MASKS = re.compile(rf"(\w{{1,60}})[^\w*]{{0,20}}{re.escape(MASK)}")
_NEW = object()


class Unsure(RequeueError):
    """The edit looks like a mistake but may be meant, so the person must confirm it."""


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
    """The caller must then call `check_masks`."""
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
        edited = _with_its_secrets(edited, stored, masked, path)
    return _typed(edited, stored, path)


def _with_its_secrets(edited: str, stored: Any, masked: Any, path: str) -> str:
    """A text that was edited around its masks, with the secrets that they stand for."""
    pieces, is_text = edited.split(MASK), isinstance(stored, str | bytes) and _plain(masked) != MASK
    secrets = _secrets_in(_plain(stored), _plain(masked)) if is_text else []
    is_damaged = any(a.endswith("*") or b.startswith("*") for a, b in pairwise(pieces))
    is_renamed = _NAMES_OF_MASKS.findall(edited) != _NAMES_OF_MASKS.findall(_plain(masked))
    # Or whoever may edit, but may not reveal, could have the secret sent to a server of their own.
    has_another_host = _HOSTS.findall(edited) != _HOSTS.findall(_plain(masked))
    if not secrets or len(secrets) != len(pieces) - 1 or is_damaged or has_another_host or is_renamed:
        raise RequeueError(
            f"{path} still has a mask in it. Change no mask, its name or a host, or write all of the value."
        )
    return "".join(piece + secret for piece, secret in zip(pieces, [*secrets, ""], strict=True))


def _secrets_in(stored: str, masked: str) -> list[str]:
    """What each mask stands for. There are none if that is unclear."""
    first, *others = masked.split(MASK)
    if not (others and stored.startswith(first) and stored.endswith(last := others.pop())):
        return []
    from_left = from_right = stored[len(first) : len(stored) - len(last)]
    secrets = []
    for between, backwards in zip(others, reversed(others), strict=True):
        secret, _, from_left = from_left.partition(between)
        secrets.append(secret)
        from_right = from_right.rpartition(backwards)[0]
    return [*secrets, from_left] if from_right == [*secrets, from_left][0] else []


def check_masks(text: str, masked_now: Mapping[str, Any]) -> None:
    """A mask that was moved to where nothing masks it would show its secret to whoever moved it."""
    if {value for value in _texts(json.loads(text)) if MASK in value} - set(_texts(masked_now)):
        raise RequeueError("The edit would uncover a secret. Leave the name before each mask as it was.")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str | bytes):
        yield _plain(value)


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
