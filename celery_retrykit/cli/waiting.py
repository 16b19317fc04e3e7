"""The commands on parked jobs."""

from itertools import islice

import click
from celery import Celery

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
from celery_retrykit.operations import drain as draining
from celery_retrykit.operations.waiting import WaitingJob, waiting_jobs
from celery_retrykit.runtime import get_runtime


@click.command()
@click.argument("ids", nargs=-1, type=str.strip)
@click.option("--task", type=str.strip, metavar="NAME", help="A task's name, or a glob.")
@click.option(
    "--limit", type=click.IntRange(min=0), help="0 for no limit. Default: 100 to list, none to act."
)
@click.option("--run-now", is_flag=True, help="Make the jobs due.")
@click.option("--cancel", is_flag=True, help="Drop the jobs for good.")
@dry_run_option
@json_option
@click.pass_obj
def waiting(
    app: Celery,
    ids: tuple[str, ...],
    task: str | None,
    limit: int | None,
    run_now: bool,
    cancel: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """List parked jobs, soonest first; run them now, or cancel them."""
    acting = run_now or cancel
    if run_now and cancel:
        raise click.UsageError("Choose one of --run-now and --cancel.")
    if acting and not (ids or task):
        raise click.UsageError("Name the jobs by task id, or with --task ('*' for all).")
    matching = (job for job in waiting_jobs(task, app) if not ids or job.task_id in ids)
    found = list(islice(matching, (None if acting else 100) if limit is None else limit or None))
    if acting:
        done = sum(dry_run or (job.run_now() if run_now else job.cancel()) for job in found)
        verb = "made due" if run_now else "cancelled"
        if as_json:
            say_json({"dry_run": dry_run, "matched": len(found), "changed": done})
        else:
            say(f"{jobs(done)} {'would be ' * dry_run}{verb}.")
        if done < len(found) or set(ids) - {job.task_id for job in found}:
            raise click.ClickException("Some of those jobs are not parked.")
    elif as_json:
        say_json(
            [
                {
                    name: getattr(job, name)
                    for name in ("task_id", "task_name", "why", "due_at", "unsent_since")
                }
                for job in found
            ]
        )
    elif found:
        say_table(
            ("TASK ID", "TASK", "WHY", "DUE"),
            ((j.task_id, j.task_name, _why(j), from_now(j.due_at)) for j in found),
        )
    else:
        say("No job is parked.")
    if next(matching, None):
        say(f"More jobs match than these {len(found)}. Raise --limit to reach them.", err=True)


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
        ended = f" {jobs(drained.ended)} had ended, and needed no message." * bool(drained.ended)
        say(f"{jobs(drained.sent)} {'would be ' * dry_run}handed back to the broker.{ended}")
    if drained.left:
        left = (f"Still parked: {jobs(count)}. {why}" for why, count in drained.left.most_common(10))
        raise click.ClickException("\n".join([*left, "Mend that, and drain again."]))


COMMANDS = (waiting, drain)
