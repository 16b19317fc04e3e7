"""Printing. Every text passes through here, so no control character reaches the terminal."""

import getpass
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from celery_retrykit.operations import readiness
from celery_retrykit.policy import durations
from celery_retrykit.runtime import Runtime
from celery_retrykit.text import clean, count_of, explained, one_line

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")


environment_option = click.option(
    "--any-environment", is_flag=True, help="Also take jobs that another ENVIRONMENT has stored."
)


def say(text: str, err: bool = False) -> None:
    click.echo(clean(explained(text), 1_000_000), err=err)


def say_json(data: Any) -> None:
    text = json.dumps(data, default=lambda v: v.isoformat() if isinstance(v, datetime) else str(v))
    text = json.dumps(json.loads(text, parse_constant=str), indent=2)  # JSON has no NaN and no Infinity
    click.echo(text.replace("\x7f", "\\u007f"))


def say_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(titles), *([one_line(explained(str(cell)), 160) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def from_now(moment: datetime) -> str:
    return durations.from_now(moment, datetime.now(UTC))


def warn_of_obstacles(runtime: Runtime) -> None:
    for obstacle in readiness.obstacles(runtime):
        say(obstacle, err=True)


def in_sentences(skipped: Counter[str]) -> list[str]:
    return [f"{count_of(count)} skipped: {why}." for why, count in skipped.most_common(10)]


def user() -> str:
    """Who is at the terminal, for a row's history."""
    try:
        return f"{getpass.getuser()} (terminal)"
    except (KeyError, OSError):  # a container's user may have no name
        return "someone at a terminal"
