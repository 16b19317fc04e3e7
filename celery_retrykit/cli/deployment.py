"""The commands on the running deployment: its health, and a dispatcher with no worker."""

import signal
import threading

import click
from celery import Celery

from celery_retrykit.alerts.silence import standing_alerts
from celery_retrykit.background.duties import Background
from celery_retrykit.cli.output import json_option, say, say_json
from celery_retrykit.operations import liveness, readiness
from celery_retrykit.runtime import get_runtime
from celery_retrykit.worker import patches


@click.command()
@click.pass_obj
def dispatch(app: Celery) -> None:
    """Run a dispatcher with no worker, until it is interrupted."""
    runtime = get_runtime(app).detached
    runtime.need_failures()
    patches.speed_up_publishing(runtime)
    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())
    background = Background(runtime)
    background.start()
    say("Dispatching parked and requeued jobs.")
    interrupted.wait()
    background.stop()
    background.sign_off()


@click.command()
@click.option("--worker", metavar="NAME", help="Probe only this worker, as a liveness probe does.")
@json_option
@click.pass_obj
def health(app: Celery, worker: str | None, as_json: bool) -> None:
    """A quick probe of the broker, the stores and the workers. Exits with 1 if jobs cannot run, or are late."""
    if worker is not None:
        _probe_worker(app, worker, as_json)
        return
    found = readiness.health(get_runtime(app), standing_alerts)
    if as_json:
        say_json({"healthy": not any(found.values()), "problems": found})
    else:
        say("\n".join(f"{name}: {problem or 'ok'}" for name, problem in found.items()))
    if any(found.values()):
        raise click.ClickException("Not healthy.")


def _probe_worker(app: Celery, name: str, as_json: bool) -> None:
    passes, why = liveness.probe(get_runtime(app), name)
    if as_json:
        say_json({"healthy": passes, "detail": why})
    else:
        say(why)
    if not passes:
        raise click.ClickException("Not healthy.")


COMMANDS = (health, dispatch)
