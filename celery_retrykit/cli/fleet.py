"""The commands on queues and workers."""

from dataclasses import asdict
from typing import Any

import click
from celery import Celery

from celery_retrykit.cli.output import json_option, say, say_json, say_table
from celery_retrykit.operations.fleet import Fleet, Queue, in_a_phrase, readers_in_words, state_of
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import get_runtime


def _as_data(fleet: Fleet, queue: Queue) -> dict[str, Any]:
    flow = fleet.flow(queue)
    return {
        "name": queue.name,
        "length": queue.length,
        "oldest_seconds": queue.oldest,
        "in_per_minute": flow and flow.jobs_in,
        "out_per_minute": flow and flow.jobs_out,
        "readers": [worker.name for worker in queue.readers],
        "other_readers": fleet.other_readers(queue),
    }


def _as_row(fleet: Fleet, queue: Queue) -> list[str]:
    length, *flow = (
        "?" if n is None else f"{n:,}" for n in (queue.length, *(fleet.flow(queue) or (None, None)))
    )
    oldest = in_words(queue.oldest) if queue.oldest is not None else "?" if queue.has_jobs else "-"
    return [queue.name, length, oldest, *flow, readers_in_words(queue, fleet.other_readers(queue))]


@click.command()
@json_option
@click.pass_obj
def queues(app: Celery, as_json: bool) -> None:
    """List the queues: their length, their oldest job, jobs in and out a minute, and who reads them."""
    fleet = Fleet(get_runtime(app), may_ask_workers=True)
    if as_json:
        say_json([_as_data(fleet, queue) for queue in fleet.queues])
    else:
        titles = ("QUEUE", "LENGTH", "OLDEST", "IN/MIN", "OUT/MIN", "READERS")
        say_table(titles, (_as_row(fleet, queue) for queue in fleet.queues))
        say("\n".join(["", *fleet.unknowns()]))
    if fleet.broker_trouble:
        raise click.ClickException(fleet.broker_trouble)


@click.command()
@json_option
@click.pass_obj
def workers(app: Celery, as_json: bool) -> None:
    """List the live workers that have retrykit, and what each is running."""
    runtime = get_runtime(app)
    runtime.need_failures()
    found = Fleet(runtime).workers
    if as_json:
        say_json([asdict(worker) | {"state": state_of(worker)} for worker in found])
        return
    if not found:
        say("No worker with retrykit is alive.")
    for worker in found:
        say(
            f"{worker.name}: {state_of(worker)}, alive for {in_words(worker.alive_for)}, "
            f"retrykit {worker.version}, Celery {worker.celery_version}\n"
            f"  Reads {', '.join(worker.queues) or 'no queue'}. "
            f"Slots in use: {worker.slots_in_use} of {worker.slots} ({worker.pool})."
        )
        for job in worker.running:
            say(f"  Running {in_a_phrase(job)}")


COMMANDS = (queues, workers)
