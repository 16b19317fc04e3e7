"""The commands on what has happened: to the tasks, and at people's hands."""

from dataclasses import asdict
from datetime import UTC, datetime
from fnmatch import fnmatchcase

import click
from celery import Celery

from celery_retrykit.cli.failed import duration, misspelt_task
from celery_retrykit.cli.output import from_now, json_option, say, say_json, say_table
from celery_retrykit.operations import trends
from celery_retrykit.operations.activity import latest
from celery_retrykit.runtime import get_runtime


@click.command()
@click.option(
    "--since", type=duration, default="24h", show_default=True, metavar="DURATION", help="Up to 30d."
)
@click.option("--task", type=str.strip, metavar="NAME", help="A task's name, or a glob.")
@json_option
@click.pass_obj
def report(app: Celery, since: float, task: str | None, as_json: bool) -> None:
    """For each task: its retries, the jobs that succeeded after retrying, and those that gave up."""
    runtime = get_runtime(app)
    runtime.need_failures()
    first = trends.first_hour(since)
    found = {
        name: counts
        for name, counts in trends.by_task(runtime, first).items()
        if fnmatchcase(name, task or "*")
    }
    start = f"{datetime.fromtimestamp(first * 3600, UTC):%Y-%m-%d %H:%M} UTC"
    if as_json:
        say_json(
            [
                {"task": name, **asdict(c), "succeeded_after_retry": c.succeeded_after_retry}
                for name, c in found.items()
            ]
        )
    elif found:
        say(f"Since {start}:")
        say_table(
            ("TASK", "RETRIES", "GAVE UP", "SUCCEEDED AFTER RETRYING", "AT ATTEMPT"),
            (
                (name, c.retries, c.give_ups, c.succeeded_after_retry, c.attempts_in_words)
                for name, c in found.items()
            ),
        )
    else:
        say(f"No job has been retried or has given up since {start}. {misspelt_task(app, task)}".strip())


@click.command()
@click.option("--limit", type=click.IntRange(1, 10_000), default=50, show_default=True)
@json_option
@click.pass_obj
def activity(app: Celery, limit: int, as_json: bool) -> None:
    """List what people have done, newest first."""
    runtime = get_runtime(app)
    runtime.need_failures()
    actions = [(datetime.fromtimestamp(a.at, UTC), a) for a in latest(runtime, None, limit)]
    if as_json:
        say_json(
            [
                {"at": at, "by": a.by, "did": a.verb, "subject": a.subject, "detail": a.detail}
                for at, a in actions
            ]
        )
    else:
        rows = ((from_now(at), a.by or "(code)", f"{a.verb} {a.subject}", a.detail) for at, a in actions)
        say_table(("WHEN", "WHO", "WHAT", "DETAIL"), rows)


COMMANDS = (report, activity)
