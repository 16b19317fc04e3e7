"""The commands on the deployment as a whole."""

import signal
import threading
from contextlib import suppress
from dataclasses import asdict

import click
from celery import Celery

from celery_retrykit import background
from celery_retrykit.checks import problems
from celery_retrykit.cli.output import json_option, say, say_json, say_table
from celery_retrykit.coverage import Coverage, coverage
from celery_retrykit.doctor import examine
from celery_retrykit.jobs.presence import Presence
from celery_retrykit.operations import readiness
from celery_retrykit.runtime import get_runtime
from celery_retrykit.ticker import stop
from celery_retrykit.worker import patches


def _policies(tasks: list[Coverage]) -> list[dict[str, str]]:
    return [{"task": t.task, "policy": t.policy_name, "description": t.on_failure} for t in tasks if t.policy]


def _covers(tasks: list[Coverage]) -> list[dict[str, str]]:
    return [
        {name: getattr(t, name) for name in ("task", "cover", "on_failure", "on_crash", "note")}
        for t in tasks
    ]


def _patches(app: Celery) -> list[dict[str, str]]:
    runtime = get_runtime(app)
    states = dict.fromkeys(patches.relevant(runtime), "off") | dict.fromkeys(patches.active(runtime), "on")
    return [
        {"name": patch.name, "state": states.get(patch, "not needed"), "reason": patch.reason}
        for patch in patches.PATCHES
    ]


def _say_covers(tasks: list[Coverage]) -> None:
    if not tasks:
        say("No task is registered.")
    for task in tasks:
        say(f"{task.task}: {task.cover} {task.policy_name}".rstrip())
        say(
            f"  A failure: {task.on_failure}.\n  A crash: {task.on_crash}."
            + f"\n  {task.note}" * bool(task.note)
        )


@click.command()
@json_option
@click.pass_obj
def policies(app: Celery, as_json: bool) -> None:
    """Say which policy each task has."""
    tasks = _policies(coverage(app))
    if as_json:
        say_json(tasks)
    elif tasks:
        say_table(("TASK", "POLICY", "RETRIES"), (list(task.values()) for task in tasks))
    else:
        say("No task has a policy. `doctor` lists every task.")


@click.command()
@json_option
@click.pass_obj
def doctor(app: Celery, as_json: bool) -> None:
    """Say what in this deployment could lose or duplicate a job. Exits with 1 on a danger."""
    findings = examine(app)
    tasks = None if problems(app) else coverage(app)
    changes = [] if tasks is None else _patches(app)
    if as_json:
        about_tasks = {"tasks": _policies(tasks or []), "coverage": _covers(tasks or [])}
        say_json(about_tasks | {"patches": changes, "findings": [asdict(finding) for finding in findings]})
    else:
        if tasks is not None:
            _say_covers(tasks)
            say("\nWhat retrykit changes in a worker:")
            for change in changes:
                say(f"  {change['name']} ({change['state']}): {change['reason']}.")
        for finding in findings:
            say(f"\n{finding.level.upper()}: {finding.problem}\n  Fix: {finding.fix}")
        if not findings:
            bare = sum(task.cover == "not covered" for task in tasks or ())
            others = f" of a covered task. Tasks that are not covered: {bare:,}" * bool(bare)
            say(f"\nNothing was found that could lose a job{others}.")
    if any(finding.level == "danger" for finding in findings):
        raise click.ClickException("This deployment can lose jobs, or leave them stuck.")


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
    presence = Presence(runtime)
    tickers = background.tickers(runtime, presence)
    for ticker in tickers:
        ticker.start()
    say("Dispatching parked and requeued jobs.")
    interrupted.wait()
    stop(tickers)
    with suppress(Exception):
        presence.leave()


@click.command()
@json_option
@click.pass_obj
def health(app: Celery, as_json: bool) -> None:
    """A quick probe of the broker, the stores and the workers. Exits with 1 if jobs cannot run, or are late."""
    found = readiness.health(get_runtime(app))
    if as_json:
        say_json({"healthy": not any(found.values()), "problems": found})
    else:
        say("\n".join(f"{name}: {problem or 'ok'}" for name, problem in found.items()))
    if any(found.values()):
        raise click.ClickException("Not healthy.")


COMMANDS = (policies, doctor, health, dispatch)
