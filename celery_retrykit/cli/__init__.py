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
    console,
    data,
    deployment,
    doctor,
    failed,
    fleet,
    held_back,
    history,
    jobs,
    steering,
    waiting,
)
from celery_retrykit.diagnosis import project_app
from celery_retrykit.log import error_line
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.policy.errors import PolicyError

#: The headings of --help.
_SECTIONS = {
    "Is anything wrong?": ("doctor", "health", "console", "queues", "workers", "breakers"),
    "Find a job": ("jobs", "list", "show", "waiting"),
    "Deal with failed jobs": ("requeue", "discard", "batches", "auto-requeue", "export", "replay"),
    "Steer the workers": ("pause", "resume", "override", "policies"),
    "Look back": ("report", "activity"),
    "Look after the deployment": ("confirm", "dispatch", "drain", "erase", "rotate-keys"),
}


class _Group(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            formatter.write(f"\n{title}\n")
            with formatter.indentation():
                formatter.write_dl(
                    [(name.ljust(12), self.commands[name].get_short_help_str(200)) for name in names]
                )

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
    if not project_app.is_loaded(app):
        raise click.ClickException(f"{project_app.NOT_LOADED} {project_app.HOW_TO_LOAD}")
    app.loader.import_default_modules()


for _command in (
    *jobs.COMMANDS,
    *failed.COMMANDS,
    *acting.COMMANDS,
    *waiting.COMMANDS,
    *batches.COMMANDS,
    *breakers.COMMANDS,
    *steering.COMMANDS,
    *data.COMMANDS,
    *held_back.COMMANDS,
    *history.COMMANDS,
    *fleet.COMMANDS,
    *deployment.COMMANDS,
    *doctor.COMMANDS,
    *console.COMMANDS,
):
    retrykit.add_command(_command)
