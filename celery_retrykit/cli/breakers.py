"""The commands on breakers."""

from dataclasses import asdict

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
from celery_retrykit.operations.controls import breakers as operations
from celery_retrykit.runtime import get_runtime


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def breakers(ctx: click.Context, as_json: bool) -> None:
    """List the breakers that have seen failures, or force one open or closed."""
    if ctx.invoked_subcommand:
        return
    found = operations.breakers(ctx.obj)
    if as_json:
        say_json([asdict(status) for status in found])
    elif found:
        rows = (
            (
                b.name,
                b.key or "",
                b.state + (" (forced)" if b.forced else ""),
                b.progress,
                b.held,
            )
            for b in found
        )
        say_table(("NAME", "KEY", "STATE", "FAILURES", "HELD"), rows)
    else:
        say("No breaker has seen a failure lately.")


def _forcing(verb: str, state: str, help_text: str) -> None:
    @breakers.command(verb, help=help_text)
    @click.argument("name", type=str.strip)
    @click.option("--key", type=str.strip, help="For a breaker that has one for each key.")
    @dry_run_option
    @click.pass_obj
    def command(app: Celery, /, name: str, key: str | None, dry_run: bool) -> None:
        runtime = get_runtime(app)
        if runtime.redis is None:
            raise click.ClickException(
                "With no Redis, each process has its own breakers, which no command can reach. Set REDIS_URL."
            )
        operations.check_breaker_name(runtime, name)
        warning = operations.warning_about_key(runtime, name, key)
        if not dry_run:
            operations.force_breaker(name, state, key, by=user(), app=app)
        say(f"The breaker {'would be' if dry_run else 'is'} {state}.")
        if state == "closed":
            warn_of_obstacles(runtime)
        elif warning:
            say(warning, err=True)


_forcing("open", "open", "Hold the breaker's jobs until it is closed by hand.")
_forcing("close", "closed", "Close the breaker, release its jobs, and let it work as usual.")

COMMANDS = (breakers,)
