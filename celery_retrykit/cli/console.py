"""The command that serves the console without the project's admin."""

from importlib import import_module

import click
from celery import Celery

from celery_retrykit.cli.output import say, user
from celery_retrykit.runtime import Runtime, get_runtime

_PORT = 8765


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=_PORT, show_default=True, help="0 takes a free one."
)
@click.option("--read-only", is_flag=True, help="Allow no action, and reveal no secret.")
@click.pass_obj
def console(app: Celery, port: int, read_only: bool) -> None:
    """Serve the console on this machine's loopback, until it is interrupted. It needs no admin."""
    if get_runtime(app).database is None:
        raise click.ClickException("The console needs Django, with django_retrykit in INSTALLED_APPS.")
    app.set_default()  # each request has a thread of its own

    def say_link(link: str) -> None:
        say(
            f"{link}\nWhoever has this link can {'look' if read_only else 'act'} as {user()}. Ctrl-C ends it."
        )

    try:
        import_module("django_retrykit.console.server").serve(port, user(), read_only, say_link)
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on port {port} ({error.strerror}). Choose another with --port."
        ) from error


def how_to_reach(runtime: Runtime) -> str:
    if runtime.database is None:
        return "There is no console, since that needs the Django app. The commands do the same."
    if link := runtime.database.alerts.link("held_back", ""):
        return f"The console is in the admin, at {link}. `retrykit console` serves it too."
    return "This project's URLs have no admin with the console. Run `retrykit console` to open it."


COMMANDS = (console,)
