"""The commands that requeue and discard."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import click
from celery import Celery
from tqdm import tqdm

from celery_retrykit.cli.failed import filter_options, misspelt_task, where
from celery_retrykit.cli.output import (
    dry_run_option,
    environment_option,
    in_sentences,
    json_option,
    say,
    say_json,
    user,
)
from celery_retrykit.operations import batches, readiness, search
from celery_retrykit.operations.dry_run import obstacle
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.queues import doubt_about
from celery_retrykit.operations.requeue import ONE_BY_ONE, REQUEUEABLE, Requeuer, whereabouts
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Row, Status
from celery_retrykit.text import count_of

_PAGE = 500


class _BulkAction:
    """One verb, applied to the rows that the command line chose."""

    def __init__(self, app: Celery, verb: str, allowed: tuple[str, ...], options: dict[str, Any]) -> None:
        self.runtime, self.verb, self.allowed = get_runtime(app), verb, allowed
        self.dry_run, self.as_json, everything = (
            options.pop(name) for name in ("dry_run", "as_json", "everything")
        )
        queue, self.any_environment = options.pop("queue", None), options.pop("any_environment")
        if not (everything or any(options.values())):
            raise click.UsageError("Name the jobs by id or with a filter, or pass --all.")
        options["ids"] = search.whole_ids(self.runtime, options["ids"])
        self.where, self.unknown = where(self.runtime, options), set(options["ids"])
        self.requeuer = Requeuer(self.runtime, by=user(), queue=queue, any_environment=self.any_environment)
        self.matched = self.done = 0
        self.facts: dict[str, Any] = {}
        self.lines: list[str] = []

    def rows(self) -> Iterator[Row]:
        found = self.runtime.need_failures().find(self.where)
        for row in tqdm(found, unit=" jobs", delay=1, leave=False, disable=None):
            self.matched += 1
            self.unknown -= {row.job_id, row.task_id}
            if self.runtime.scope.is_foreign(row.environment) and not self.any_environment:
                self.requeuer.skipped[
                    f"stored by the environment {row.environment!r} (see --any-environment)"
                ] += 1
            elif row.state in self.allowed:
                yield row
            else:
                self.requeuer.skipped[whereabouts(row)] += 1

    def unowned(self) -> Iterator[Row]:
        """A row that is named by its id is taken from a batch too."""
        rows = self.rows()
        while page := list(islice(rows, _PAGE)):
            owners = (
                {}
                if self.where.ids
                else self.runtime.batches.owners([(r.job_id, r.generation) for r in page])
            )
            self.requeuer.left_to.update(owners.values())
            yield from (row for row in page if row.job_id not in owners)

    def act(self) -> None:
        is_requeue = self.verb == "requeued"
        with self.requeuer as requeuer:
            act = requeuer.requeue if is_requeue else requeuer.discard
            for row in self.unowned() if is_requeue else self.rows():
                try:
                    self.done += self.dry_run or act(row.job_id, row.generation, allowed=self.allowed)
                except RequeueError as error:
                    requeuer.skipped[str(error).rstrip(".")] += 1
        if requeuer.under_way:
            self.lines.append(
                f"A run is under way for {count_of(requeuer.under_way)}. `show` will have the outcome."
            )

    def rehearse(self) -> None:
        store = self.runtime.need_failures()
        groups = Counter(
            (r.task_name, self.requeuer.queue or r.queue, obstacle(self.runtime, r, store.message(r.job_id)))
            for r in self.unowned()
        )
        self.done = groups.total()
        self.facts["groups"] = [
            {"task": t, "queue": q, "obstacle": o, "jobs": n} for (t, q, o), n in groups.items()
        ]
        self.lines += [f"  {n:,} of {t} to the queue {q}: {o or 'ready'}" for (t, q, o), n in groups.items()]

    def start_batch(self, rate: float) -> None:
        rows = [
            ((r.job_id, r.generation), (r.task_name, r.exception_type, r.part), r.queue)
            for r in self.unowned()
        ]
        members, title = [member for member, *_ in rows], batches.title_for(kind for _, kind, _ in rows)
        self.requeuer.queues |= {self.requeuer.queue or queue for *_, queue in rows}
        batch, self.done = batches.start(self.runtime, members, rate, user(), title, self.requeuer.queue)
        if batch:
            self.facts["batch"] = batch.id
            self.lines.append(
                f"A dispatcher sends them at {rate:g} a second. To follow it: retrykit batches {batch.id}"
            )

    def report(self) -> None:
        skipped, trouble = self.matched - self.done, self.requeuer.trouble
        unroutable = self.requeuer.unroutable
        self.done -= len(unroutable) * (self.verb == "requeued")
        is_sent = self.verb == "requeued" and self.done and not (self.dry_run or trouble)
        warnings = readiness.obstacles(self.runtime, sorted(self.requeuer.queues)) if is_sent else []
        if self.as_json:
            self.facts["warnings"] = warnings
            counts = {
                "dry_run": self.dry_run,
                "matched": self.matched,
                self.verb: self.done,
                "skipped": skipped,
            }
            say_json(counts | {"unknown_ids": sorted(self.unknown), "not_sent_because": trouble} | self.facts)
        else:
            tense = "would be " if self.dry_run else "will be " if "batch" in self.facts else ""
            say("\n".join([f"{count_of(self.done)} {tense}{self.verb}.", *self.lines]))
            for warning in warnings:
                say(warning, err=True)
        if doubt := doubt_about(self.runtime, self.requeuer.queue):
            say(doubt, err=True)
        problems = [f"No job matches the id {id_!r}." for id_ in sorted(self.unknown)]
        if not self.matched and (hint := misspelt_task(self.runtime.app, self.where.task)):
            problems.append(hint)
        if skipped:
            left = {f"the batch {id_} is to send them": count for id_, count in self.requeuer.left_to.items()}
            problems += in_sentences(self.requeuer.skipped + Counter(left)) or [
                f"{count_of(skipped)} skipped."
            ]
        if unroutable:
            problems.append(f"{count_of(len(unroutable))} could not be sent. {unroutable[0]}")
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
@environment_option
@dry_run_option
@json_option
@click.pass_obj
def requeue(app: Celery, /, rate: float | None, force: bool, **options: Any) -> None:
    """Send failed jobs again, each with a fresh set of attempts."""
    if rate and force:
        raise click.UsageError("A paced requeue takes only failed jobs, so --force cannot apply.")
    allowed = (Status.FAILED,) if rate else (*REQUEUEABLE, Status.REQUEUED) if force else REQUEUEABLE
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
@environment_option
@dry_run_option
@json_option
@click.pass_obj
def discard(app: Celery, /, **options: Any) -> None:
    """Give failed jobs up for good."""
    action = _BulkAction(app, "discarded", ONE_BY_ONE, options)
    action.act()
    action.report()


COMMANDS = (requeue, discard)
