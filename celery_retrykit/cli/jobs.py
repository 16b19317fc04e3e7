"""The command that finds a job in any state."""

from datetime import UTC, datetime
from itertools import islice

import click
from celery import Celery

from celery_retrykit.cli.failed import argument_option
from celery_retrykit.cli.output import dry_run_option, from_now, json_option, say, say_json, say_table, user
from celery_retrykit.cli.workflows import Shown
from celery_retrykit.operations import progress
from celery_retrykit.operations.search.found_jobs import STATES, FoundJob
from celery_retrykit.operations.search.jobs import find_jobs
from celery_retrykit.operations.stories import in_words
from celery_retrykit.operations.workflows.consequences import of_job
from celery_retrykit.operations.workflows.members import member_with_id
from celery_retrykit.runtime import Runtime, get_runtime


@click.command()
@click.argument("task_id", metavar="[ID]", required=False, type=str.strip)
@click.option("--task", type=str.strip, metavar="NAME", help="A task's name, or a glob.")
@click.option("--state", type=click.Choice(STATES, case_sensitive=False), help="Where the jobs are.")
@argument_option
@click.option("--limit", type=click.IntRange(min=0), default=100, help="0 for no limit. Default: 100.")
@click.option(
    "--cancel", is_flag=True, help="Give the job with this ID a discarded row, if it has not begun."
)
@click.option("--stop", is_flag=True, help="End the job with this ID while it runs.")
@click.option("--yes", is_flag=True, help="Do not ask before a cancel or a stop.")
@dry_run_option
@json_option
@click.pass_obj
def jobs(
    app: Celery,
    /,
    task_id: str | None,
    task: str | None,
    state: str | None,
    arguments: tuple[tuple[str, str], ...],
    limit: int,
    cancel: bool,
    stop: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """List jobs in any state, newest first; show one job's story, cancel it or stop it."""
    if cancel and stop:
        raise click.UsageError("Choose one of --cancel and --stop.")
    if (cancel or stop) and not task_id:
        raise click.UsageError("Name the job by its task id.")
    if len(dict(arguments)) < len(arguments):
        raise click.UsageError("Give each argument's name only once.")
    matches = find_jobs(task, state, dict(arguments), task_id=task_id, app=app)
    found = list(islice(matches, limit or None))
    if found and (cancel or stop) and not dry_run:
        _act(get_runtime(app), found[0], stop, yes, as_json)
    elif as_json:
        say_json([_as_json(job, with_story=bool(task_id)) for job in found])
    elif found:
        _say_jobs(found, with_story=bool(task_id))
        if task_id and (steps := progress.of_job(get_runtime(app), task_id)):
            say("\n  ".join(["\nsteps:", *steps.as_text()]))
        if task_id and (lines := Shown(get_runtime(app), member_with_id(get_runtime(app), task_id)).lines()):
            say("\n  ".join(["\nworkflow:", *lines]))
    elif not task_id:
        say("No job matches.")
    if task_id and not found:
        raise click.ClickException(f"No job that matches has the id {task_id!r}.")
    if next(matches, None):
        say(f"More jobs match than these {len(found)}. Raise --limit to reach them.", err=True)


def _act(runtime: Runtime, job: FoundJob, stop: bool, yes: bool, as_json: bool) -> None:
    verb, done = ("Stop", "stopped") if stop else ("Cancel", "cancelled")
    if not yes:
        for sentence in of_job(runtime, verb.lower(), member_with_id(runtime, job.task_id)):
            say(sentence, err=True)
        click.confirm(f"{verb} the job of {job.task_name!r}, which is {job.state}?", abort=True, err=True)
    if not (job.stop(user()) if stop else job.cancel(user())):
        rule = "that is running" if stop else "that has not begun"
        raise click.ClickException(f"The job is {job.state}. Only a tracked job {rule} can be {done}.")
    if as_json:
        say_json({"task_id": job.task_id, done: True})
    elif stop:
        say("Its worker has been told to stop it.")
    else:
        say("Cancelled. It has a discarded row, from which it can be requeued.")


def _as_json(job: FoundJob, with_story: bool) -> dict[str, object]:
    names = ("task_id", "task_name", "state", "queue", "since", "preview")
    fields: dict[str, object] = {name: getattr(job, name) for name in names}
    if with_story:
        fields["story"] = [
            each._asdict() | {"at": datetime.fromtimestamp(each.at, UTC)} for each in job.story
        ]
    return fields


def _say_jobs(found: list[FoundJob], with_story: bool) -> None:
    say_table(
        ("TASK ID", "TASK", "STATE", "SINCE", "QUEUE", "ARGUMENTS"),
        (
            (job.task_id, job.task_name, job.state, from_now(job.since), job.queue, job.preview)
            for job in found
        ),
    )
    if story := with_story and found[0].story:
        say("")
        for event in story:
            say(f"{datetime.fromtimestamp(event.at, UTC):%Y-%m-%d %H:%M:%S} UTC  {in_words(event)}")


COMMANDS = (jobs,)
