"""The text of a job's key, for a guard or for uniqueness. Equal values give the same text in every process."""

import inspect
import json
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

#: Equal values of these types have equal pickles.
_SIMPLE = (bytes, date, time, timedelta, Decimal, UUID, type)


def key_value(
    key: Any, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> object:
    """`key` is an argument's name, a function of the arguments, or None."""
    if not isinstance(key, str):
        return key and key(*args, **kwargs)
    bound = signature.bind_partial(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments[key] if key in signature.parameters else kwargs.get(key)


def key_text(value: object) -> str | None:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return json.dumps(_ordered(value, str))
    return None if value is None else str(value)


def arguments_text(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """For a key that is all of the job's arguments, however they were passed."""
    bound = signature.bind_partial(*args, **kwargs)
    bound.apply_defaults()
    try:
        return json.dumps(_ordered(bound.arguments, _contents))
    except RecursionError:  # an object refers to itself
        return pickle.dumps(bound.arguments, 4).hex()


def within_tenant(key: str, tenant: str) -> str:
    return f"{key}\n{tenant}" if tenant else key


def _ordered(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The value in JSON's types, with its mappings and sets sorted. `convert` is for any other type."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_ordered(item, convert) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_ordered(item, convert) for item in value), key=json.dumps)
    if isinstance(value, dict):
        names = (name if isinstance(name, str) else json.dumps(_ordered(name, convert)) for name in value)
        pairs = sorted(zip(names, value.values(), strict=True), key=lambda pair: pair[0])
        return {name: _ordered(item, convert) for name, item in pairs}
    return _ordered(convert(value), convert)


def _contents(value: Any) -> Any:
    """What pickle would store of an object. Its `str` will not do, since two different objects can share that."""
    if isinstance(value, datetime) and value.utcoffset() is not None:
        value = value.astimezone(UTC)
    if not (isinstance(value, _SIMPLE) or inspect.isroutine(value)):
        try:
            return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
        except TypeError:  # only pickle's own table knows its type, as for a compiled pattern
            pass
    return pickle.dumps(value, 4).hex()
