"""An error as text that can be stored, and that text as an error again."""

import hashlib
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from celery_retrykit.policy.context import active_context
from celery_retrykit.policy.http import response_of
from celery_retrykit.redaction import Redactor
from celery_retrykit.text import clean, one_line

TYPE_LIMIT = 255
MESSAGE_LIMIT = 4 * 1024
TRACEBACK_LIMIT = 32 * 1024

_WRAPPERS = ("celery_retrykit.execution.", "celery_retrykit.task.", "celery.app.")

# What differs between two occurrences of one cause: addresses, and any word with a digit in it.
_VARYING = re.compile(r"\b[a-z][a-z0-9+.-]{0,20}://\S+|[\w.+-]+@[\w.-]+|[\w.-]*\d[\w.-]*", re.IGNORECASE)


# In a URL, or as urllib3 words it.
_HOST = re.compile(r"(?:://(?:[^\s/@]{0,300}@)?|\bhost=')([\w-][\w.-]{0,250}(?::\d{1,5})?)")


@dataclass(frozen=True, slots=True)
class ErrorText:
    type: str
    message: str
    traceback: str = ""
    #: Equal for errors that have the same cause.
    cause: str = ""


def masked(text: str) -> str:
    """Without the secrets of the job that is running, if one is."""
    context = active_context.get()
    return (context.mask if context and context.mask else Redactor().text)(text)


def type_of(error: BaseException) -> str:
    cls = type(error)
    return one_line(f"{cls.__module__}.{cls.__qualname__}", TYPE_LIMIT)


def message_of(error: BaseException, limit: int = MESSAGE_LIMIT) -> str:
    try:
        return clean(masked(str(error)), limit)
    except Exception:
        return "<the error's __str__ raised>"


def host_in(text: str) -> str:
    return found[1].lower().rstrip(".") if (found := _HOST.search(text)) else ""


def host_of(error: BaseException, message: str) -> str:
    """The server that an HTTP client's error is about, if it says."""
    for holder in ("request", "request_info", "response", None):
        with suppress(Exception):
            if url := getattr(getattr(error, holder, None) if holder else error, "url", None):
                return host_in(masked(str(url)))
    return host_in(message)


def drop_our_frames(error: BaseException) -> None:
    """Start the error's traceback at the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__name__")).startswith(_WRAPPERS):
        frames = frames.tb_next
    error.__traceback__ = frames


def capture(error: BaseException) -> ErrorText:
    kind, message = type_of(error), message_of(error)
    try:
        trace = "".join(traceback.format_exception(error))
    except Exception:
        trace = "".join([*traceback.format_tb(error.__traceback__), f"{kind}: {message}"])
    return ErrorText(kind, message, clean(masked(trace), TRACEBACK_LIMIT), _cause(error, kind, message))


def answer_text(value: object) -> str:
    """What a handler returned, for people to read. It is masked before it is cut."""
    try:
        return one_line(masked(repr(value)), 300)
    except Exception:
        return f"a {type(value).__name__}"


def _cause(error: BaseException, kind: str, message: str) -> str:
    status = place = ""
    with suppress(Exception):
        status = str(response.status) if (response := response_of(error)) else ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        place = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
    return digest(kind, status, place, _VARYING.sub("#", message[:300]))


def digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def rebuild(type_name: str, message: str) -> Exception:
    """An error with this class name and message: an instance of the real class, if that is imported."""
    try:
        cls = _stand_in(type_name, _imported(type_name))
        error = cls.__new__(cls)
    except Exception:  # the class refuses subclasses, or its __new__ needs arguments
        error = _stand_in(type_name, Exception)()
    error.args = (message,)
    return error


def _imported(type_name: str) -> Any:
    parts = type_name.split(".")
    for split in range(len(parts) - 1, 0, -1):
        found: object = sys.modules.get(".".join(parts[:split]))
        for name in parts[split:]:
            found = getattr(found, name, None)
        if isinstance(found, type) and issubclass(found, Exception):
            return found
    return Exception


@lru_cache(maxsize=256)
def _stand_in(type_name: str, base: type[Exception]) -> type[Exception]:
    module, _, name = type_name.rpartition(".")
    if base is not Exception:
        module, name = base.__module__, base.__qualname__
    members = {
        "__module__": module,
        "__str__": lambda self: self.args[0],
        "__repr__": lambda self: f"{name}({self.args[0]!r})",
        "__reduce__": lambda self: (rebuild, (type_name, self.args[0])),
    }
    return type(name, (base,), members)
