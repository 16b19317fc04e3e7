"""The commands on parked jobs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click
from celery import Celery

from celery_retrykit.cli.failed import argument_option, part_option
from celery_retrykit.cli.output import (
    dry_run_option,
    environment_option,
    from_now,
    in_sentences,
    json_option,
    say,
    say_json,
    say_table,
    user,
    warn_of_obstacles,
)
from celery_retrykit.jobs.describing import preview_text
from celery_retrykit.operations import drain as draining
from celery_retrykit.operations.arguments import redactor_for_parked
from celery_retrykit.operations.search import query as search
from celery_retrykit.operations.search.parked_search import STATES, Found, ParkedFilter, find
from celery_retrykit.operations.waiting import CANCEL, NEVER, RUN_NOW, Handler, WaitingJob, as_waiting
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.index import About
from celery_retrykit.stores.parking import Parked
from celery_retrykit.text import count_of


@click.command()
@click.argument("ids", nargs=-1, type=str.strip)
@click.option("--task", type=str.strip, metavar="NAME", help="A task's name, or a glob.")
@argument_option
@part_option
@click.option("--state", type=click.Choice(STATES, case_sensitive=False), help="Why they wait.")
@click.option(
    "--limit", type=click.IntRange(min=0), help="0 for no limit. Default: 100 to list, none to act."
)
@click.option("--run-now", is_flag=True, help="Make the jobs due.")
@click.option("--cancel", is_flag=True, help="Give the jobs discarded rows, from which they can be requeued.")
@environment_option
@dry_run_option
@json_option
@click.pass_obj
def waiting(
    app: Celery,
    /,
    ids: tuple[str, ...],
    limit: int | None,
    run_now: bool,
    cancel: bool,
    dry_run: bool,
    as_json: bool,
    any_environment: bool,
    **filters: Any,
) -> None:
    """List parked jobs, soonest first; run them now, or cancel them."""
    runtime, acting = get_runtime(app), run_now or cancel
    if run_now and cancel:
        raise click.UsageError("Choose one of --run-now and --cancel.")
    if acting and not (ids or any(filters.values())):
        raise click.UsageError("Name the jobs by task id or with a filter (--task '*' for all).")
    filters["arguments"] = tuple(search.argument(runtime, *pair) for pair in filters["arguments"])
    limit = (None if acting else 100) if limit is None else limit or None
    found, problems = _find(runtime, ParkedFilter(**filters), ids, limit, acting)
    jobs = found.jobs[:limit]
    if acting:
        with Handler(runtime, user(), any_environment=any_environment) as handler:
            done = sum(
                dry_run or (handler.run_now(j.key, j.token) if run_now else handler.cancel(j.key))
                for j in jobs
            )
        if as_json:
            say_json({"dry_run": dry_run, "matched": len(jobs), "changed": done})
        else:
            say(f"{count_of(done)} {'would be ' if dry_run else ''}{RUN_NOW if run_now else CANCEL}.")
        if run_now and handler.done and not as_json:
            warn_of_obstacles(runtime)
        problems += in_sentences(handler.skipped)
    else:
        if_none = "No parked job matches." if ids or any(filters.values()) else "No job is parked."
        _say_jobs(runtime, jobs, as_json, "" if found.troubles else if_none)
    if found.is_cut or len(found.jobs) > len(jobs):
        say(f"More jobs match than these {len(jobs)}. Raise --limit to reach them.", err=True)
    if problems := found.troubles + problems * acting:
        raise click.ClickException(" ".join(problems))


def _find(
    runtime: Runtime, where: ParkedFilter, ids: Sequence[str], limit: int | None, acting: bool
) -> tuple[Found, list[str]]:
    """Find the parked jobs with these ids. Also returns a sentence for each id that no job has."""
    if not ids:
        return find(runtime, where, limit if where == ParkedFilter() else None), []
    found, unknown = Found(), []
    for id_ in dict.fromkeys(ids):
        own = find(runtime, replace(where, id_prefix=id_), None)
        known = {job.task_id for job in own.jobs if job.task_id == id_ or search.may_be_cut_short(id_)}
        known = {search.only_one(id_, known)} if acting or id_ in known else known
        jobs = [job for job in own.jobs if job.task_id in known]
        found.jobs, found.troubles = sorted(found.jobs + jobs, key=lambda job: job.due), own.troubles
        if not jobs:
            unknown.append(f"No parked job has the id {id_!r}.")
    return found, unknown


def _say_jobs(runtime: Runtime, parked: list[Parked], as_json: bool, if_none: str) -> None:
    jobs = [
        (as_waiting(runtime, job), job.about or About(), redactor_for_parked(runtime, job)) for job in parked
    ]
    if as_json:
        names = ("task_id", "task_name", "why", "due_at", "unsent_since")
        say_json(
            [
                {name: getattr(job, name) for name in names}
                | {"why": redactor.text(job.why), "part": redactor.text(about.part)}
                for job, about, redactor in jobs
            ]
        )
    elif jobs:
        say_table(
            ("TASK ID", "TASK", "WHY", "DUE", "ARGUMENTS"),
            (
                (
                    job.task_id,
                    job.task_name,
                    redactor.text(_why(job)),
                    "when released" if job.due_at == NEVER else from_now(job.due_at),
                    preview_text(about.preview, redactor, 60),
                )
                for job, about, redactor in jobs
            ),
        )
    elif if_none:
        say(if_none)


def _why(job: WaitingJob) -> str:
    return f"unsent since {from_now(job.unsent_since)}" if job.unsent_since else job.why


@click.command()
@dry_run_option
@json_option
@click.pass_obj
def drain(app: Celery, dry_run: bool, as_json: bool) -> None:
    """Hand every parked and held job back to the broker, for workers without retrykit."""
    drained = draining.drain(get_runtime(app), user(), dry_run)
    if as_json:
        say_json(
            {"dry_run": dry_run, "sent": drained.sent, "ended": drained.ended, "left": drained.left.total()}
        )
    else:
        ended = f" {count_of(drained.ended)} had ended, and needed no message." if drained.ended else ""
        say(f"{count_of(drained.sent)} {'would be ' if dry_run else ''}handed back to the broker.{ended}")
    if drained.left:
        left = (f"Still parked: {count_of(count)}. {why}" for why, count in drained.left.most_common(10))
        raise click.ClickException("\n".join([*left, "Mend that, and drain again."]))


COMMANDS = (waiting, drain)
