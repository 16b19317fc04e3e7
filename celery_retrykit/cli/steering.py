"""The commands that steer a running system: pauses, overrides and auto-requeue."""

from datetime import UTC, datetime
from typing import Any

import click
from celery import Celery

from celery_retrykit.cli.output import (
    dry_run_option,
    json_option,
    say,
    say_json,
    say_table,
    user,
    warn_of_obstacles,
)
from celery_retrykit.operations.controls import overrides, pause_preview, pauses
from celery_retrykit.operations.controls.fields import (
    in_words_replaced,
    in_words_until,
    typed_until,
    warnings_about,
)
from celery_retrykit.operations.rates import check_rate
from celery_retrykit.operations.requeue import auto_requeue
from celery_retrykit.operations.search.query import only_one, split_argument
from celery_retrykit.policy.changes import from_text
from celery_retrykit.policy.describe import describe
from celery_retrykit.policy.errors import brief, suggest
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.control_cache import Control

_key_option = click.option("--key", help="Only the jobs with this label or guard's key, or with NAME=VALUE.")
_until_option = click.option(
    "--until", type=typed_until, metavar="WHEN", help="A duration such as 6h, or a time."
)
_reason_option = click.option("--reason", default="", help="For whoever looks next.")


def _facts(control: Control) -> dict[str, Any]:
    return {
        "by": control.by,
        "reason": control.reason,
        "since": datetime.fromtimestamp(control.since, UTC),
        "until": control.ends_at,
    }


def _list(found: list[dict[str, Any]], as_json: bool, if_none: str) -> None:
    if as_json:
        say_json(found)
    elif found:
        cells = ([_cell(value) for value in each.values()] for each in found)
        say_table([name.upper() for name in found[0]], cells)
    else:
        say(if_none)


def _cell(value: object) -> object:
    if isinstance(value, list):
        return "; ".join(value)
    return f"{value:%Y-%m-%d %H:%M} UTC" if isinstance(value, datetime) else "" if value is None else value


@click.command()
@click.argument("pattern", metavar="[TASK]", required=False)
@_key_option
@_until_option
@_reason_option
@dry_run_option
@json_option
@click.pass_obj
def pause(
    app: Celery,
    /,
    pattern: str | None,
    key: str | None,
    until: str | None,
    reason: str,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Hold the jobs of a task, or of a glob, until they are resumed. With none, list the pauses."""
    runtime = get_runtime(app)
    if pattern is None:
        if key or until or reason:
            raise click.UsageError("Name the task to pause, or give a glob.")
        mask = runtime.settings.redactor().text
        found = [
            {
                "task": p.pattern,
                "key": p.key and mask(p.key),
                "held": pauses.count_held(runtime, p),
                **_facts(p),
            }
            for p in pauses.pauses(runtime)
            if p.is_on
        ]
        return _list(found, as_json, "Nothing is paused.")
    new = pauses.planned(runtime, pattern, key, until, reason, user())
    preview = pause_preview.of(runtime, new)
    if not dry_run:
        pauses.pause(pattern, key, until, reason, user(), app=app)
    warning = " ".join(preview.warnings + warnings_about(until)) or None
    if as_json:
        return say_json(
            {"dry_run": dry_run, "task": new.pattern, "key": new.key, **_facts(new), "warning": warning}
        )
    say(f"{new.title} {'would be' if dry_run else 'is'} paused {in_words_until(new)}.")
    for line in preview.facts:
        say(line)
    return say(warning, err=True) if warning else None


@click.command()
@click.argument("pattern", metavar="TASK")
@_key_option
@click.option(
    "--rate", type=check_rate, metavar="N", help="Jobs a second. By default the pace rises from 10."
)
@dry_run_option
@click.pass_obj
def resume(app: Celery, /, pattern: str, key: str | None, rate: float | None, dry_run: bool) -> None:
    """End a pause, named as it was made, and release its jobs in order."""
    runtime = get_runtime(app)
    found = pauses.find(runtime, pattern, key)
    if not (found and (dry_run or pauses.resume(pattern, key, user(), rate=rate, app=app))):
        others = [each.title for each in pauses.pauses(runtime) if each.is_on]
        advice = suggest(pattern, others) if others else "Nothing is paused."
        raise click.ClickException(f"There is no such pause of {brief(pattern)}. {advice}")
    held = pauses.count_held(runtime, found)
    say(f"{found.title} {'would be' if dry_run else 'is'} resumed. Held jobs to be released: {held:,}.")
    if rest := [
        p.title for p in pauses.pauses(runtime) if p.is_on and p.id != found.id and p.names(found.pattern)
    ]:
        say(f"Still paused: {', '.join(rest)}.", err=True)
    warn_of_obstacles(runtime)


@click.command()
@click.argument("name", required=False)
@click.argument("changes", metavar="[FIELD=VALUE]...", nargs=-1, type=split_argument)
@_until_option
@_reason_option
@click.option("--clear", is_flag=True, help="Go back to the settings.")
@dry_run_option
@json_option
@click.pass_obj
def override(
    app: Celery,
    /,
    name: str | None,
    changes: tuple[tuple[str, str], ...],
    until: str | None,
    reason: str,
    clear: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Change numbers of a policy, as in `max_attempts=40 breaker.open_for=2m`. With no name, list the overrides."""
    runtime = get_runtime(app)
    if (name is None or clear) and (changes or until or reason or (clear and name is None)):
        raise click.UsageError("Give a name, and either fields to change or --clear.")
    if name is None:
        found = [
            {"name": e.override.name, "differences": e.differences, **_facts(e.override)}
            for e in overrides.effects(runtime)
        ]
        return _list(found, as_json, "No policy is overridden.")
    if clear:
        if not (
            name.strip() in overrides.in_force(runtime)
            if dry_run
            else overrides.clear_override(name, user(), app=app)
        ):
            raise click.ClickException(f"{brief(name)} is not overridden.")
        return (
            say_json({"dry_run": dry_run, "cleared": name})
            if as_json
            else say(f"The override {'would be' if dry_run else 'is'} cleared.")
        )
    effect = overrides.planned(runtime, name, from_text(dict(changes)), until, reason, user())
    replaced = [in_words_replaced(old) for old in [overrides.stored(runtime, name)] if old and old.is_on]
    if not (dry_run or overrides.put(runtime, effect)):
        raise click.ClickException("Someone else has just changed this override. Look at it, and try again.")
    assert effect.policy
    for warning in warnings_about(until):
        say(warning, err=True)
    if as_json:
        return say_json(
            {
                "dry_run": dry_run,
                "name": effect.override.name,
                "differences": effect.differences,
                **_facts(effect.override),
            }
        )
    lead = f"{effect.override.name} {'would be' if dry_run else 'is'} overridden {in_words_until(effect.override)}:"
    return say("\n  ".join([lead, *effect.differences, describe(effect.policy), *replaced]))


@click.command("auto-requeue")
@click.argument("id_", metavar="[ID]", required=False, type=str.strip)
@click.argument("action", required=False, type=click.Choice(["stop", "restart"], case_sensitive=False))
@dry_run_option
@json_option
@click.pass_obj
def auto(app: Celery, /, id_: str | None, action: str | None, dry_run: bool, as_json: bool) -> None:
    """List the incidents that are to clear themselves, and what each waits for; stop one, or restart it."""
    runtime = get_runtime(app)
    watches = [watch for watch in auto_requeue.watches(runtime) if watch.id.startswith(id_ or "")]
    if not (id_ and action):
        found = [{"id": watch.id[:12], "task": watch.title, "state": watch.words} for watch in watches]
        return _list(found, as_json, "No incident waits to be requeued by itself.")
    whole = only_one(id_, {watch.id for watch in watches})
    is_done = watches and (dry_run or auto_requeue.steer(runtime, whole, action == "stop", user()))
    if not is_done:
        raise click.ClickException(
            f"Nothing changed: {watches[0].words}." if watches else f"None has the id {brief(id_)}."
        )
    done = "stopped" if action == "stop" else "restarted"
    return (
        say_json({"dry_run": dry_run, done: whole})
        if as_json
        else say(f"It {'would be' if dry_run else 'is'} {done}.")
    )


COMMANDS = (pause, resume, override, auto)
