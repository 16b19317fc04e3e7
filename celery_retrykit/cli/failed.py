"""The commands that show failed jobs."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import click
from celery import Celery

from celery_retrykit.cli.output import (
    from_now,
    json_option,
    say,
    say_json,
    say_table,
)
from celery_retrykit.jobs.revocations import parked_keys
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.arguments import Arguments
from celery_retrykit.policy.durations import to_seconds
from celery_retrykit.policy.errors import suggest
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Row, RowFilter, Status

_SUMMARY = (
    "job_id",
    "task_id",
    "task_name",
    "queue",
    "status",
    "reason",
    "attempts",
    "exception_type",
    "exception_message",
    "fingerprint",
    "failed_at",
)


def _ago(text: str) -> datetime:
    if not any(map(str.isalpha, text)):  # 7 is as likely to mean days as seconds
        raise ValueError(f"{text!r} needs a unit, such as 30m or 7d.")
    return datetime.now(UTC) - timedelta(seconds=to_seconds(text))


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    statuses = click.Choice([*map(str, Status), "all"], case_sensitive=False)
    for option in (
        click.option(
            "--newer-than", "failed_after", type=_ago, metavar="DURATION", help="Failed within this time."
        ),
        click.option(
            "--older-than", "failed_before", type=_ago, metavar="DURATION", help="Failed longer ago."
        ),
        click.option("--status", "statuses", type=statuses, multiple=True, help="Default: failed."),
        click.option("--error", type=str.strip, metavar="TEXT", help="Part of the error's class or message."),
        click.option(
            "--fingerprint", type=str.strip, metavar="HEX", help="One cause, as `list --json` gives it."
        ),
        click.option("--task", type=str.strip, metavar="NAME", help="A task's name, or a glob."),
        click.argument("ids", nargs=-1, type=str.strip),
    ):
        command = option(command)
    return command


def where(filters: dict[str, Any]) -> RowFilter:
    statuses = filters["statuses"] or (() if filters["ids"] else (Status.FAILED,))
    return replace(RowFilter(**filters), statuses=() if "all" in statuses else statuses)


def misspelt_task(app: Celery, pattern: str | None) -> str:
    """A hint, if no task has a name like that."""
    names = [name for name in app.tasks if not name.startswith("celery.")]
    if not (pattern and names) or any(fnmatchcase(name, pattern) for name in names):
        return ""
    return f"No task is named {pattern!r}. {suggest(pattern, [n for n in names if pattern in n] or names)}"


def _summary(row: Row) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _SUMMARY}


def _say_rows(rows: list[Row]) -> None:
    say_table(
        ("TASK ID", "TASK", "STATUS", "REASON", "ATTEMPTS", "FAILED", "ERROR"),
        (
            (
                r.task_id,
                r.task_name,
                r.status,
                r.reason,
                r.attempts,
                from_now(r.failed_at),
                f"{r.exception_type}: {r.exception_message}",
            )
            for r in rows
        ),
    )


@click.command("list")
@filter_options
@click.option("--limit", type=click.IntRange(min=0), default=100, show_default=True, help="0 for no limit.")
@json_option
@click.pass_obj
def list_(app: Celery, /, limit: int, as_json: bool, **filters: Any) -> None:
    """List failed jobs, newest first."""
    found = get_runtime(app).need_failures().find(where(filters))
    rows = list(islice(found, limit or None))
    if as_json:
        say_json([_summary(row) for row in rows])
    elif rows:
        _say_rows(rows)
    else:
        say(f"No job matches. {misspelt_task(app, filters['task'])}".strip())
    if next(found, None):
        say(f"More jobs match than these {limit}. Raise --limit to see them.", err=True)


@click.command()
@click.argument("id_", metavar="ID", type=str.strip)
@json_option
@click.pass_obj
def show(app: Celery, /, id_: str, as_json: bool) -> None:
    """Show one job, by its task id or job id. Secrets are masked."""
    runtime = get_runtime(app)
    rows = list(runtime.need_failures().find(RowFilter(ids=(id_,))))
    if not rows and parked_keys(runtime, id_):
        raise click.ClickException(
            "That job has no row, since it has not given up. It is parked: see `waiting`."
        )
    if len(rows) != 1:
        several = f"Several jobs have that task id. Name one: {', '.join(row.job_id for row in rows)}"
        raise click.ClickException(several if rows else f"No row has the whole id {id_!r}.")
    row = rows[0]
    arguments: dict[str, Any] | None = None
    try:
        arguments = Arguments(
            runtime, row, runtime.codec.load(runtime.need_failures().message(row.job_id))
        ).masked
        shown = [f"{name} = {value!r}" for name, value in arguments.items()]
    except UnreadableMessage as error:
        shown = [str(error)]
    if as_json:
        say_json(_summary(row) | {"arguments": arguments, "history": row.history, "traceback": row.traceback})
        return
    events = [
        " ".join([e["at"], e["event"], *(f"{k}={v!r}" for k, v in e.items() if k not in ("at", "event"))])
        for e in row.history
    ]
    for name, value in _summary(row).items():
        say(f"{name}: {value}")
    for title, lines in (
        ("arguments", shown),
        ("history", events),
        ("traceback", row.traceback.splitlines()),
    ):
        say("\n  ".join([f"\n{title}:", *lines]))


COMMANDS = (list_, show)
