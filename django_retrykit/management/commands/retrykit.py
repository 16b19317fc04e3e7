import argparse
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError, CommandParser

from celery_retrykit.cli import retrykit


class Command(BaseCommand):
    help = "Look at failed and waiting jobs, and act on them. The same as `celery retrykit`."
    requires_system_checks: list[str] = []  # the doctor has to run on bad settings

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("words", nargs=argparse.REMAINDER, help=", ".join(sorted(retrykit.commands)))

    def run_from_argv(self, argv: list[str]) -> None:
        """Django has applied --settings and --pythonpath by now. Every other word is the command's, --help too."""
        theirs = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        theirs.add_argument("--settings")
        theirs.add_argument("--pythonpath")
        retrykit.main(theirs.parse_known_args(argv[2:])[1] or ["--help"], "manage.py retrykit")

    def handle(self, *args: Any, words: list[str], **options: Any) -> None:
        with redirect_stdout(self.stdout._out), redirect_stderr(self.stderr._out):
            try:
                retrykit.main(words or ["--help"], "manage.py retrykit", standalone_mode=False)
            except click.ClickException as error:
                raise CommandError(error.format_message(), returncode=error.exit_code) from error
            except click.Abort:
                raise CommandError("Interrupted.") from None
