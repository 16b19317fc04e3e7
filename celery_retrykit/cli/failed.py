"""The commands on failed jobs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import click
from celery import Celery
from tqdm import tqdm

from celery_retrykit.cli.output import (
    dry_run_option,
    from_now,
    jobs,
    json_option,
    say,
    say_json,
    say_table,
    user,
)
from celery_retrykit.jobs.arguments import Arguments
from celery_retrykit.jobs.envelope import Envelope, UnreadableMessage
from celery_retrykit.jobs.kit import Kit, get_kit
from celery_retrykit.jobs.requeue import ONE_BY_ONE, RequeueError, Requeuer
from celery_retrykit.policy.durations import to_seconds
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
    return datetime.now(UTC) - timedelta(seconds=to_seconds(text))


def _filters(command: Callable[..., None]) -> Callable[..., None]:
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
        click.option("--task", type=str.strip, metavar="NAME", help="A task's name, or a glob."),
        click.argument("ids", nargs=-1, type=str.strip),
    ):
        command = option(command)
    return command


def _where(filters: dict[str, Any]) -> RowFilter:
    statuses = filters["statuses"] or (() if filters["ids"] else (Status.FAILED,))
    return replace(RowFilter(**filters), statuses=() if "all" in statuses else statuses)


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
@_filters
@click.option("--limit", type=click.IntRange(min=0), default=100, show_default=True, help="0 for no limit.")
@json_option
@click.pass_obj
def list_(app: Celery, /, limit: int, as_json: bool, **filters: Any) -> None:
    """List failed jobs, newest first."""
    found = get_kit(app).need_failures().find(_where(filters))
    rows = list(islice(found, limit or None))
    if as_json:
        say_json([_summary(row) for row in rows])
    elif rows:
        _say_rows(rows)
    else:
        say("No job matches.")
    if next(found, None):
        say(f"More jobs match than these {limit}. Raise --limit to see them.", err=True)


@click.command()
@click.argument("id_", metavar="ID", type=str.strip)
@json_option
@click.pass_obj
def show(app: Celery, /, id_: str, as_json: bool) -> None:
    """Show one job, by its task id or job id. Secrets are masked."""
    kit = get_kit(app)
    rows = list(kit.need_failures().find(RowFilter(ids=(id_,))))
    if len(rows) != 1:
        several = f"Several jobs have that task id. Name one: {', '.join(row.job_id for row in rows)}"
        raise click.ClickException(several if rows else f"No job has the id {id_!r}.")
    row = rows[0]
    arguments: dict[str, Any] | None = None
    try:
        arguments = Arguments(kit, row, Envelope.from_bytes(kit.need_failures().message(row.job_id))).masked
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


def _chosen(
    kit: Kit, everything: bool, filters: dict[str, Any]
) -> tuple[list[tuple[str, int, str]], list[str]]:
    """The job id, generation and status of each row that matches, and the ids that match none."""
    if not (everything or any(filters.values())):
        raise click.UsageError("Name the jobs by id or with a filter, or pass --all.")
    chosen, unknown = [], set(filters["ids"])
    for row in kit.need_failures().find(_where(filters)):
        chosen.append((row.job_id, row.generation, row.status))
        unknown -= {row.job_id, row.task_id}
    return chosen[::-1], sorted(unknown)


def _act(kit: Kit, verb: str, allowed: tuple[str, ...], options: dict[str, Any]) -> None:
    dry_run, as_json = options.pop("dry_run"), options.pop("as_json")
    chosen, unknown = _chosen(kit, options.pop("everything"), options)
    allowed = allowed if options["ids"] or options["statuses"] else (Status.FAILED,)
    requeuer = Requeuer(kit, by=user())
    act = requeuer.requeue if verb == "requeued" else requeuer.discard
    done = 0
    for job_id, generation, status in tqdm(chosen, unit="job", delay=1, leave=False, disable=None):
        with suppress(RequeueError):
            done += status in allowed if dry_run else act(job_id, generation, allowed=allowed)
    skipped = len(chosen) - done
    if as_json:
        result = {"dry_run": dry_run, "matched": len(chosen), verb: done, "skipped": skipped}
        say_json(result | {"unknown_ids": unknown, "not_sent_because": requeuer.trouble})
    else:
        say(f"{jobs(done)} {'would be ' * dry_run}{verb}.")
    problems = [f"No job matches the id {id_!r}." for id_ in unknown]
    problems += [f"{jobs(skipped)} skipped: only a row that is {' or '.join(allowed)} can be {verb}."] * bool(
        skipped
    )
    problems += [f"Not all were sent ({requeuer.trouble}); a dispatcher will send them."] * bool(
        requeuer.trouble
    )
    if problems:
        raise click.ClickException(" ".join(problems))


_all_option = click.option("--all", "everything", is_flag=True, help="Every failed job.")


@click.command()
@_filters
@_all_option
@click.option("--force", is_flag=True, help="Also send a requeued job again, if the broker lost its message.")
@dry_run_option
@json_option
@click.pass_obj
def requeue(app: Celery, /, force: bool, **options: Any) -> None:
    """Send failed jobs again, each with a fresh set of attempts."""
    _act(get_kit(app), "requeued", ONE_BY_ONE if force else (Status.FAILED, Status.RECOVERED), options)


@click.command()
@_filters
@_all_option
@dry_run_option
@json_option
@click.pass_obj
def discard(app: Celery, /, **options: Any) -> None:
    """Give failed jobs up for good."""
    _act(get_kit(app), "discarded", ONE_BY_ONE, options)


COMMANDS = (list_, show, requeue, discard)
