"""The commands that requeue and discard."""

import sys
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
from celery_retrykit.operations import readiness
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.rates import check_rate
from celery_retrykit.operations.requeue import batches, cautions
from celery_retrykit.operations.requeue.actions import ONE_BY_ONE, REQUEUEABLE, Requeuer, whereabouts
from celery_retrykit.operations.requeue.dry_run import obstacle
from celery_retrykit.operations.requeue.queues import warning_about
from celery_retrykit.operations.requeue.resuming import PACED_ONLY_RESUMES, RUN, SKIP, Resuming, typed_result
from celery_retrykit.operations.search import query as search
from celery_retrykit.operations.workflows.consequences import MOST_ROWS, of_rows
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.batches import SENDABLE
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
        resuming = options.pop("resuming", Resuming())
        if not (everything or any(options.values())):
            raise click.UsageError("Name the jobs by id or with a filter, or pass --all.")
        options["ids"] = search.whole_ids(self.runtime, options["ids"])
        self.where, self.unknown = where(self.runtime, options), set(options["ids"])
        self.requeuer = Requeuer(
            self.runtime, by=user(), queue=queue, any_environment=self.any_environment, resuming=resuming
        )
        self.matched = self.done = 0
        self.facts: dict[str, Any] = {}
        self.lines: list[str] = []
        found = filter(self._is_eligible, self.runtime.need_failures().find(self.where))
        newest = list(islice(found, MOST_ROWS + 1))
        self.consequences = of_rows(self.runtime, "requeue" if verb == "requeued" else "discard", newest)
        self.cautions = cautions.of_rows(self.runtime, newest) if verb == "requeued" else []

    def check_the_queue(self) -> None:
        """Warn before anything is sent. A person at a terminal is asked, too."""
        if warning := warning_about(self.runtime, self.requeuer.queue):
            say(warning, err=True)
            if sys.stdin.isatty() and not self.dry_run:
                click.confirm("Send them there all the same?", abort=True, err=True)

    def _is_eligible(self, row: Row) -> bool:
        is_own = self.any_environment or not self.runtime.scope.is_foreign(row.environment)
        return is_own and row.state in self.allowed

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
        """Leave out the rows that a batch is going to send, unless they are named by their ids."""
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
        store, is_decided = self.runtime.need_failures(), self.requeuer.resuming.changes_the_message
        groups = Counter(
            (
                r.task_name,
                self.requeuer.queue or r.queue,
                obstacle(self.runtime, r, store.message(r.job_id), is_decided),
            )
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
        self.done -= len(unroutable) if self.verb == "requeued" else 0
        is_sent = self.verb == "requeued" and self.done and not (self.dry_run or trouble)
        warnings = readiness.obstacles(self.runtime, sorted(self.requeuer.queues)) if is_sent else []
        warnings += self.cautions
        if self.as_json:
            self.facts["warnings"] = warnings
            self.facts |= {"workflows": self.consequences} if self.consequences else {}
            counts = {
                "dry_run": self.dry_run,
                "matched": self.matched,
                self.verb: self.done,
                "skipped": skipped,
            }
            say_json(counts | {"unknown_ids": sorted(self.unknown), "not_sent_because": trouble} | self.facts)
        else:
            tense = "would be " if self.dry_run else "will be " if "batch" in self.facts else ""
            say("\n".join([f"{count_of(self.done)} {tense}{self.verb}.", *self.lines, *self.consequences]))
            for warning in warnings:
                say(warning, err=True)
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
@click.option("--rate", type=check_rate, metavar="N", help="Jobs a second, as a batch that brakes itself.")
@click.option("--queue", metavar="NAME", help="Send the jobs to this queue, in place of their own.")
@click.option("--force", is_flag=True, help="Also send a requeued job again, if the broker lost its message.")
@click.option("--afresh", is_flag=True, help="Forget the jobs' steps, loops and state, in place of resuming.")
@click.option(
    "--step",
    type=click.Choice([RUN, SKIP], case_sensitive=False),
    help="For a step that was interrupted: run it again, or skip it because it has happened.",
)
@click.option("--result", metavar="JSON", default="", help="What the skipped step is to return.")
@environment_option
@dry_run_option
@json_option
@click.pass_obj
def requeue(
    app: Celery,
    /,
    rate: float | None,
    force: bool,
    afresh: bool,
    step: str | None,
    result: str,
    **options: Any,
) -> None:
    """Send failed jobs again, each with a fresh set of attempts. A job resumes where it stopped."""
    if rate and force:
        raise click.UsageError(
            "A paced requeue takes only failed and cancelled jobs, so --force cannot apply."
        )
    options["resuming"] = resuming = Resuming(afresh, step, typed_result(result))
    if rate and resuming.changes_the_message:
        raise click.UsageError(PACED_ONLY_RESUMES)
    if result.strip() and len(options["ids"]) != 1:
        raise click.UsageError("--result is for one job. Name it by its id.")
    allowed = SENDABLE if rate else (*REQUEUEABLE, Status.REQUEUED) if force else REQUEUEABLE
    action = _BulkAction(app, "requeued", allowed, options)
    action.check_the_queue()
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
