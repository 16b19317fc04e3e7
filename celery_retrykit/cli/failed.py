"""The commands that show failed jobs."""

from collections.abc import Callable
from dataclasses import asdict, replace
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
from celery_retrykit.cli.workflows import Shown
from celery_retrykit.jobs.describing import preview_text
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations import progress
from celery_retrykit.operations.arguments import Arguments, redactor_for
from celery_retrykit.operations.search import query as search
from celery_retrykit.operations.workflows.members import failed_member, member_with_id
from celery_retrykit.policy.durations import to_seconds
from celery_retrykit.policy.errors import suggest
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.waiting.cancelling import parked_keys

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
    "part",
    "environment",
)


def duration(text: str) -> float:
    if not any(map(str.isalpha, text)):  # 7 is as likely to mean days as seconds
        raise ValueError(f"{text!r} needs a unit, such as 30m or 7d.")
    return to_seconds(text)


def _ago(text: str) -> datetime:
    return datetime.now(UTC) - timedelta(seconds=duration(text))


argument_option = click.option(
    "--arg",
    "arguments",
    type=search.typed_argument,
    multiple=True,
    metavar="NAME=VALUE",
    help="An argument's value, at any depth.",
)
part_option = click.option(
    "--part", type=str.strip, metavar="TEXT", help="One part of an incident, such as a partner."
)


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
        click.option(
            "--workflow", type=str.strip, metavar="ID", help="The workflow of the job with this task id."
        ),
        part_option,
        argument_option,
        click.option("--task", type=str.strip, metavar="NAME", help="A task's name, or a glob."),
        click.argument("ids", nargs=-1, type=str.strip),
    ):
        command = option(command)
    return command


def where(runtime: Runtime, filters: dict[str, Any]) -> RowFilter:
    statuses = filters["statuses"] or (() if filters["ids"] else (Status.FAILED,))
    arguments = tuple(search.argument(runtime, *pair) for pair in filters["arguments"])
    if arguments and any(islice(runtime.need_failures().unindexed(), 1)):
        say("Some rows are not indexed yet, so --arg does not find them. Workers see to that.", err=True)
    if task_id := filters["workflow"]:
        if not (member := member_with_id(runtime, task_id)):
            raise click.ClickException(f"No job has the id {task_id!r}.")
        filters = filters | {"workflow": member.workflow}
    return replace(RowFilter(**filters), statuses=() if "all" in statuses else statuses, arguments=arguments)


def misspelt_task(app: Celery, pattern: str | None) -> str:
    """A hint, if no task has a name like that."""
    names = [name for name in app.tasks if not name.startswith("celery.")]
    if not (pattern and names) or any(fnmatchcase(name, pattern) for name in names):
        return ""
    return f"No task is named {pattern!r}. {suggest(pattern, [n for n in names if pattern in n] or names)}"


def masked(runtime: Runtime, row: Row) -> Row:
    redactor = redactor_for(runtime, row)
    return replace(
        row.changed_texts(redactor.text),
        part=row.part and redactor.text(row.part),
        preview=preview_text(row.preview, redactor, 60),
    )


def _summary(row: Row) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _SUMMARY}


def _say_rows(rows: list[Row]) -> None:
    say_table(
        ("TASK ID", "TASK", "STATUS", "REASON", "ATTEMPTS", "FAILED", "ARGUMENTS", "ERROR"),
        (
            (
                r.task_id,
                r.task_name,
                r.status,
                r.reason,
                r.attempts,
                from_now(r.failed_at),
                r.preview,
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
    runtime = get_runtime(app)
    store, ids = runtime.need_failures(), filters["ids"]
    prefixes = [
        id_ for id_ in ids if search.may_be_cut_short(id_) and not any(store.find(RowFilter(ids=(id_,))))
    ]
    found = store.find(replace(where(runtime, filters), prefixes=tuple(prefixes)))
    rows = [masked(runtime, row) for row in islice(found, limit or None)]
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
    """Show one job, by its task id or job id, or the start of one. Secrets are masked."""
    runtime = get_runtime(app)
    rows = list(runtime.need_failures().find(RowFilter(ids=search.whole_ids(runtime, [id_]))))
    if not rows and any(parked_keys(runtime, id_)):
        raise click.ClickException(
            "That job has no row, since it has not given up. It is parked: see `waiting`."
        )
    if len(rows) != 1:
        several = f"Several jobs have that task id. Name one: {', '.join(row.job_id for row in rows)}"
        raise click.ClickException(several if rows else f"No row has the id {id_!r}.")
    row = masked(runtime, rows[0])
    arguments: dict[str, Any] | None = None
    try:
        arguments = Arguments(
            runtime, row, runtime.codec.load(runtime.need_failures().message(row.job_id))
        ).masked
        shown = [f"{name} = {value!r}" for name, value in arguments.items()]
    except UnreadableMessage as error:
        shown = [str(error)]
    workflow = Shown(runtime, failed_member(runtime, rows[0]))
    steps = progress.of_row(runtime, rows[0])
    if as_json:
        details = {"arguments": arguments, "history": row.history, "traceback": row.traceback}
        say_json(
            _summary(row) | details | {"workflow": workflow.as_json(), "steps": [*map(asdict, steps.lines)]}
        )
        return
    events = [
        " ".join([e["at"], e["event"], *(f"{k}={v!r}" for k, v in e.items() if k not in ("at", "event"))])
        for e in row.history
    ]
    for name, value in _summary(row).items():
        say(f"{name}: {value}")
    for title, lines in (
        ("arguments", shown),
        *([("workflow", workflow.lines())] if workflow.drawing else []),
        *([("steps", [*steps.as_text()])] if steps else []),
        ("history", events),
        ("traceback", row.traceback.splitlines()),
    ):
        say("\n  ".join([f"\n{title}:", *lines]))


COMMANDS = (list_, show)
