"""The status and the Retry-After header that an HTTP client's error carries."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import singledispatch
from http import HTTPStatus
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BeforeValidator

from celery_retrykit.policy.errors import PolicyError, brief
from celery_retrykit.policy.model import Listed

E = TypeVar("E", bound=BaseException)

#: OpenAI, Anthropic and Azure also give the wait in milliseconds.
_RETRY_AFTER_UNITS = {"retry-after": 1, "retry-after-ms": 1000, "x-ms-retry-after-ms": 1000}


class Response(NamedTuple):
    status: int
    headers: Any


@singledispatch
def _read(error: BaseException) -> tuple[Any, Any] | None:
    response = getattr(error, "response", None)
    if isinstance(response, Mapping) and "ResponseMetadata" in response:  # botocore
        metadata = response["ResponseMetadata"]
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    holders = (response, getattr(error, "resp", None), error)
    for holder in holders:
        for name in ("status_code", "http_status", "status", "code"):
            status = getattr(holder, name, None)
            # Many errors have a `code` of their own, which only looks like a status.
            if isinstance(status, HTTPStatus if name == "code" else int):
                found = (getattr(each, "headers", None) for each in holders)
                # The response of httplib2, which Google's client uses, is itself a dict of its headers.
                return status, next(filter(None, found), holder if isinstance(holder, Mapping) else None)
    return None


def register_http_error(
    cls: type[E], read: Callable[[E], tuple[int, Mapping[str, str] | None] | None]
) -> None:
    """Teach retrykit another client: `read(error)` returns `(status, headers)`, or None."""
    _read.register(cls, read)


def response_of(error: BaseException) -> Response | None:
    status, headers = _read(error) or (None, None)
    return Response(int(status), headers) if isinstance(status, int) and 100 <= status <= 599 else None


def response_behind(error: BaseException) -> Response | None:
    """The HTTP status and headers of the error, or of the error that it was raised from."""
    causes = filter(None, (error, error.__cause__, error.__context__))
    return next(filter(None, map(response_of, causes)), None)


def retry_after(response: Response, now: float) -> float:
    """The seconds that the server asked for. It is zero if the header is missing or invalid."""
    waits = [
        _seconds(str(value)[:200], now) / per_second
        for name, value in (response.headers or {}).items()
        if (per_second := _RETRY_AFTER_UNITS.get(name.lower()))
    ]
    return max(waits, default=0.0)


def _seconds(value: str, now: float) -> float:
    try:
        # Clients join a repeated header with commas.
        numbers = [float(part) for part in value.split(",")]
        return max([0.0, *filter(math.isfinite, numbers)])
    except ValueError:
        pass
    try:
        date = parsedate_to_datetime(value)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now)
    except (ValueError, OverflowError):
        return 0.0


def _to_status(value: object) -> int | str:
    text = str(int(value) if isinstance(value, int) else value).strip().lower()
    if re.fullmatch(r"[1-5]xx", text):
        return text
    if re.fullmatch(r"[1-5][0-9][0-9]", text):
        return int(text)
    raise PolicyError(f"{brief(value)} is not an HTTP status. Write a code (429) or a class ('5xx').")


StatusesLike = int | str | Iterable[int | str]
Statuses = Annotated[tuple[Annotated[int | str, BeforeValidator(_to_status)], ...], Listed]


def status_in(status: int, statuses: tuple[int | str, ...]) -> bool:
    return status in statuses or f"{status // 100}xx" in statuses
