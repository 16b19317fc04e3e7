"""Jobs as lines of JSON, to take them to another machine."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from celery.app.task import Context
from kombu.utils import json as typed_json
from pydantic import BaseModel, Field, ValidationError

from celery_retrykit.jobs import progress
from celery_retrykit.messages.envelope import Envelope, UnopenedMessage, UnreadableMessage
from celery_retrykit.messages.header import HEADER, load_state
from celery_retrykit.messages.routes import route_to
from celery_retrykit.operations.arguments import Arguments, redactor_for
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.progress import masked_entries
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.progress import Entry, Kind

#: Format 2 has the job's progress. A job that has none is written in format 1.
EXPORT_FORMAT = 2
_LARGEST_FILE = 2**29
_EXPORTED = {"kind", "name", "value", "source", "done", "total", "is_finished"}


@dataclass(frozen=True, kw_only=True)
class StoredJob:
    """A job as it was stored, ready to run once more."""

    job_id: str
    task_id: str
    task_name: str
    args: list[Any]
    kwargs: dict[str, Any]
    #: The message's headers, without Celery's own.
    headers: dict[str, Any]
    state: dict[str, Any]
    #: The number of the attempt with which it gave up.
    attempt: int
    #: Some of its values are masks.
    is_masked: bool = False
    #: Its steps and loops, as far as it had come.
    progress: tuple[Entry, ...] = ()


def stored_job(runtime: Runtime, row: Row, trusted: bool) -> StoredJob:
    envelope = runtime.codec.load(runtime.need_failures().message(row.job_id))
    args, kwargs, _ = envelope.payload(trusted)
    return StoredJob(args=args, kwargs=kwargs, **_about(runtime, row, envelope))


def _about(runtime: Runtime, row: Row, envelope: Envelope) -> dict[str, Any]:
    entries = progress.entries_of(runtime, header := envelope.header())
    headers = {
        name: value for name, value in (Context(envelope.headers).headers or {}).items() if name != HEADER
    }
    names = {"job_id": row.job_id, "task_id": row.task_id, "task_name": row.task_name}
    return names | {
        "headers": headers,
        "state": load_state(progress.latest_state(header, entries)),
        "progress": tuple(entry.but(state=None) for entry in entries if entry.kind != Kind.STATE),
        "attempt": envelope.attempt,
    }


def line_for(runtime: Runtime, row: Row, reveal: bool) -> str:
    """One line of an export. Raises UnreadableMessage.

    If only a worker may open the message, the line has the body as it is stored, and only with `reveal`.
    """
    envelope = runtime.codec.load(runtime.need_failures().message(row.job_id))
    fields, redactor = _about(runtime, row, envelope), redactor_for(runtime, row)
    entries = fields.pop("progress")
    try:
        arguments = Arguments(runtime, row, envelope)
        redactor = arguments.redactor.learn(fields["headers"]).learn(fields["state"])
        args, kwargs = arguments.split(arguments.named if reveal else redactor.value(arguments.named))
        fields |= {
            "args": args,
            "kwargs": kwargs,
            "is_masked": not reveal and redactor.value(arguments.named) != arguments.named,
        }
    except UnopenedMessage:
        body = base64.b64encode(envelope.body).decode() if reveal else None
        fields |= {
            "content_type": envelope.content_type,
            "content_encoding": envelope.content_encoding,
            "body": body,
        }
    if not reveal:
        masked = {name: redactor.value(fields[name]) for name in ("headers", "state")}
        fields |= masked | {
            "is_masked": fields.get("is_masked") or any(masked[name] != fields[name] for name in masked)
        }
    if entries:
        shown = entries if reveal else masked_entries(entries, redactor)
        fields["progress"] = [entry.model_dump(include=_EXPORTED, exclude_defaults=True) for entry in shown]
        fields["is_masked"] = fields.get("is_masked") or list(shown) != list(entries)
    error = {
        "error_type": row.exception_type,
        "error": redactor.text(row.exception_message),
        "traceback": redactor.text(row.traceback),
    }
    facts = {
        "status": row.status,
        "reason": row.reason,
        "queue": row.queue,
        "failed_at": row.failed_at.isoformat(),
    }
    return str(typed_json.dumps({"v": EXPORT_FORMAT if entries else 1, **fields, **facts, **error}))


class _Line(BaseModel):
    v: int
    job_id: str
    task_id: str
    task_name: str
    headers: dict[str, Any]
    state: dict[str, Any]
    attempt: int = Field(ge=1)
    is_masked: bool = False
    progress: tuple[Entry, ...] = ()
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None
    content_type: str | None = None
    content_encoding: str = "binary"
    body: str | None = None


def read(path: str | Path, id_: str | None = None, trust_pickle: bool = False) -> list[StoredJob]:
    """Read the jobs in a file, or those whose id has this start. Raises RequeueError that names a damaged line."""
    try:
        if Path(path).stat().st_size > _LARGEST_FILE:
            raise RequeueError(f"{path} is larger than 512 MiB. Export fewer jobs.")
        data = Path(path).read_bytes()
    except OSError as error:
        raise RequeueError(f"Cannot read {path}: {error.strerror}.") from None
    lines = list(_lines(path, data.decode(json.detect_encoding(data), errors="replace")))
    chosen = [(n, line) for n, line in lines if line.task_id == id_] or [
        (n, line)
        for n, line in lines
        if line.task_id.startswith(id_ or "") or line.job_id.startswith(id_ or "")
    ]
    if not chosen:
        raise RequeueError(f"{path} has no job{f' with the id {id_!r}' if id_ else ''}.")
    return [_job(f"{path}, line {number}", line, trust_pickle) for number, line in chosen]


def _lines(path: str | Path, text: str) -> Iterator[tuple[int, _Line]]:
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not line.strip():
            continue
        try:
            if "\ufffd" in line:
                raise ValueError("it has bytes that are not UTF-8")
            fields = typed_json.loads(line)
            if isinstance(fields, dict) and isinstance(fields.get("v"), int) and fields["v"] > EXPORT_FORMAT:
                raise ValueError(f"it is in format {fields['v']}; upgrade retrykit to read it")
            yield number, _Line.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            raise RequeueError(
                f"{path}, line {number}: {'.'.join(map(str, problem['loc'])) or 'it'}: {problem['msg']}."
            ) from None
        except Exception as error:
            why = (
                f"not JSON at column {error.colno} ({error.msg})"
                if isinstance(error, json.JSONDecodeError)
                else f"a value does not fit its type ({error})"
                if isinstance(error, ArithmeticError)
                else error
            )
            raise RequeueError(f"{path}, line {number}: {why}.") from None


def _job(place: str, line: _Line, trust_pickle: bool) -> StoredJob:
    args, kwargs = line.args, line.kwargs
    if line.content_type is None:
        if args is None or kwargs is None:
            raise RequeueError(f"{place}: it lacks its args or its kwargs.")
    elif line.body is None:
        raise RequeueError(
            f"{place}: a message of type {line.content_type} cannot be masked. Export it with --reveal."
        )
    else:
        try:
            body = base64.b64decode(line.body, validate=True)
            args, kwargs, _ = Envelope(
                body, line.content_type, line.content_encoding, {}, {}, route_to("")
            ).payload(trust_pickle)
        except UnopenedMessage:
            raise RequeueError(
                f"{place}: to open {line.content_type} can run any code. If you trust it, say --trust-pickle."
            ) from None
        except (UnreadableMessage, ValueError) as error:
            raise RequeueError(f"{place}: {error}") from None
    fields = {
        name: getattr(line, name)
        for name in ("job_id", "task_id", "task_name", "headers", "state", "attempt", "is_masked", "progress")
    }
    return StoredJob(args=args, kwargs=kwargs, **fields)
