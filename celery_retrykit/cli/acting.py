"""The commands that requeue and discard."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
from celery import Celery
from tqdm import tqdm

from celery_retrykit.cli.failed import filter_options, misspelt_task, where
from celery_retrykit.cli.output import dry_run_option, jobs, json_option, say, say_json, user
from celery_retrykit.operations import batches
from celery_retrykit.operations.dry_run import obstacle
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.queues import doubt_about
from celery_retrykit.operations.requeue import ONE_BY_ONE, Requeuer
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Row, Status


class _BulkAction:
    """One verb, applied to the rows that the command line chose."""

    def __init__(self, app: Celery, verb: str, allowed: tuple[str, ...], options: dict[str, Any]) -> None:
        self.runtime, self.verb, self.allowed = get_runtime(app), verb, allowed
        self.dry_run, self.as_json, everything = (
            options.pop(name) for name in ("dry_run", "as_json", "everything")
        )
        queue = options.pop("queue", None)
        if not (everything or any(options.values())):
            raise click.UsageError("Name the jobs by id or with a filter, or pass --all.")
        self.where, self.unknown = where(options), set(options["ids"])
        self.requeuer = Requeuer(self.runtime, by=user(), queue=queue)
        self.matched = self.done = 0
        self.facts: dict[str, Any] = {}
        self.lines: list[str] = []

    def rows(self) -> Iterator[Row]:
        found = self.runtime.need_failures().find(self.where)
        for row in tqdm(found, unit=" jobs", delay=1, leave=False, disable=None):
            self.matched += 1
            self.unknown -= {row.job_id, row.task_id}
            if row.status in self.allowed:
                yield row

    def act(self) -> None:
        act = self.requeuer.requeue if self.verb == "requeued" else self.requeuer.discard
        for row in self.rows():
            with suppress(RequeueError):
                self.done += self.dry_run or act(row.job_id, row.generation, allowed=self.allowed)

    def rehearse(self) -> None:
        store = self.runtime.need_failures()
        groups = Counter(
            (r.task_name, self.requeuer.queue or r.queue, obstacle(self.runtime, r, store.message(r.job_id)))
            for r in self.rows()
        )
        self.done = groups.total()
        self.facts["groups"] = [
            {"task": t, "queue": q, "obstacle": o, "jobs": n} for (t, q, o), n in groups.items()
        ]
        self.lines += [f"  {n:,} of {t} to the queue {q}: {o or 'ready'}" for (t, q, o), n in groups.items()]

    def start_batch(self, rate: float) -> None:
        members = ((row.job_id, row.generation) for row in self.rows())
        batch, self.done = batches.start(
            self.runtime, members, rate, user(), self.where.task or "From the terminal", self.requeuer.queue
        )
        if batch:
            self.facts["batch"] = batch.id
            self.lines.append(
                f"A dispatcher sends them at {rate:g} a second. To follow it: retrykit batches {batch.id}"
            )

    def report(self) -> None:
        skipped, trouble = self.matched - self.done, self.requeuer.trouble
        unroutable = self.requeuer.unroutable
        self.done -= len(unroutable) * (self.verb == "requeued")
        if self.as_json:
            counts = {
                "dry_run": self.dry_run,
                "matched": self.matched,
                self.verb: self.done,
                "skipped": skipped,
            }
            say_json(counts | {"unknown_ids": sorted(self.unknown), "not_sent_because": trouble} | self.facts)
        else:
            tense = "would be " if self.dry_run else "will be " if "batch" in self.facts else ""
            say("\n".join([f"{jobs(self.done)} {tense}{self.verb}.", *self.lines]))
        if doubt := doubt_about(self.runtime, self.requeuer.queue):
            say(doubt, err=True)
        problems = [f"No job matches the id {id_!r}." for id_ in sorted(self.unknown)]
        if not self.matched and (hint := misspelt_task(self.runtime.app, self.where.task)):
            problems.append(hint)
        if skipped:
            problems.append(
                f"{jobs(skipped)} skipped: only a row that is {' or '.join(self.allowed)} can be {self.verb}."
            )
        if unroutable:
            problems.append(f"{jobs(len(unroutable))} could not be sent. {unroutable[0]}")
        if trouble:
            problems.append(f"Not all were sent ({trouble}); a dispatcher will send them.")
        if problems:
            raise click.ClickException(" ".join(problems))


_all_option = click.option("--all", "everything", is_flag=True, help="Every failed job.")


@click.command()
@filter_options
@_all_option
@click.option(
    "--rate", type=batches.check_rate, metavar="N", help="Jobs a second, as a batch that brakes itself."
)
@click.option("--queue", metavar="NAME", help="Send the jobs to this queue, in place of their own.")
@click.option("--force", is_flag=True, help="Also send a requeued job again, if the broker lost its message.")
@dry_run_option
@json_option
@click.pass_obj
def requeue(app: Celery, /, rate: float | None, force: bool, **options: Any) -> None:
    """Send failed jobs again, each with a fresh set of attempts."""
    if rate and force:
        raise click.UsageError("A paced requeue takes only failed jobs, so --force cannot apply.")
    allowed = (Status.FAILED,) if rate else ONE_BY_ONE if force else (Status.FAILED, Status.RECOVERED)
    action = _BulkAction(app, "requeued", allowed, options)
    if action.dry_run:
        action.rehearse()
    elif rate:
        action.start_batch(rate)
    else:
        action.act()
    action.report()


@click.command()
@filter_options
@_all_option
@dry_run_option
@json_option
@click.pass_obj
def discard(app: Celery, /, **options: Any) -> None:
    """Give failed jobs up for good."""
    action = _BulkAction(app, "discarded", ONE_BY_ONE, options)
    action.act()
    action.report()


COMMANDS = (requeue, discard)
