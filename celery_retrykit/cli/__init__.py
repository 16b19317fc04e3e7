"""`celery -A proj retrykit` and `manage.py retrykit`.

Exit codes: 0, all was done; 1, something was not, or the doctor found a danger; 2, the command was wrong.
"""

from typing import Any

import click
from celery import current_app

from celery_retrykit.cli import (
    acting,
    batches,
    breakers,
    data,
    deployment,
    failed,
    history,
    steering,
    waiting,
)
from celery_retrykit.log import error_line
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.policy.errors import PolicyError


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            raise click.ClickException(
                str(error)
                if isinstance(error, PolicyError | RequeueError)
                else f"{error_line(error)}\nThe `doctor` command may say why."
            ) from error


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.pass_context
def retrykit(ctx: click.Context) -> None:
    """Look at failed and waiting jobs, and act on them."""
    app = ctx.obj = getattr(ctx.obj, "app", None) or current_app
    app.loader.import_default_modules()


for _command in (
    *failed.COMMANDS,
    *acting.COMMANDS,
    *waiting.COMMANDS,
    *batches.COMMANDS,
    *breakers.COMMANDS,
    *steering.COMMANDS,
    *data.COMMANDS,
    *history.COMMANDS,
    *deployment.COMMANDS,
):
    retrykit.add_command(_command)
