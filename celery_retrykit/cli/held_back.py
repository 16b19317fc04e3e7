"""The command by which a person decides about the jobs of a database that may be a copy."""

import click
from celery import Celery

from celery_retrykit.cli.output import dry_run_option, say, user, warn_of_obstacles
from celery_retrykit.operations.doubts import decide, held_back
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.continuity import Decision

_CHOICES = """\
If this is the real deployment, and these jobs have not run since: confirm --send
If this is a copy or an old backup: confirm --keep-as-rows"""


@click.command()
@click.option("--send", is_flag=True, help="Let them go on, as after a move or a restart.")
@click.option("--keep-as-rows", is_flag=True, help="Send none. Each gets a row, to requeue or discard.")
@dry_run_option
@click.pass_obj
def confirm(app: Celery, send: bool, keep_as_rows: bool, dry_run: bool) -> None:
    """Say which jobs are held back after a move, a restore or a loss of data, or decide about them."""
    if send and keep_as_rows:
        raise click.UsageError("Give --send or --keep-as-rows, and not both.")
    runtime = get_runtime(app)
    found = held_back(runtime)
    if not (send or keep_as_rows):
        say(f"{found.doubt.explanation}\n{found.summary}\n{_CHOICES}" if found else "Nothing is held back.")
        return
    decision = Decision.SEND if send else Decision.KEEP_AS_ROWS
    if not (found and (dry_run or decide(runtime, found.doubt.at, decision, user()))):
        raise click.ClickException("Nothing is held back. A move is noticed once a worker has started.")
    say(
        f"{found.summary} {'Nothing was changed, since this is a dry run.' if dry_run else decision.consequence}"
    )
    warn_of_obstacles(runtime)


COMMANDS = (confirm,)
