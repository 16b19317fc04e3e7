"""Serving the console on loopback, until the process is interrupted."""

import logging
from collections.abc import Callable
from contextlib import suppress

from django.core.handlers.wsgi import WSGIHandler
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.test import override_settings

from django_retrykit.console.access import Operator
from django_retrykit.console.settings import for_the_console

_LOOPBACK = "127.0.0.1"


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """An address may have the secret, or what a person has searched for."""


def serve(port: int, name: str, is_read_only: bool, say_link: Callable[[str], None]) -> None:
    """The project's settings are changed in this process alone. Raises OSError if the port is taken."""
    operator, errors = Operator(name, is_read_only), logging.StreamHandler()
    errors.setLevel(logging.ERROR)
    logging.getLogger("django.request").addHandler(errors)
    # It also has Django forget the template engines, storages and URLs that it has made from the old settings.
    with override_settings(**for_the_console(), RETRYKIT_OPERATOR=operator):
        with ThreadedWSGIServer((_LOOPBACK, port), _Quiet) as server, suppress(KeyboardInterrupt):
            server.set_app(WSGIHandler())
            say_link(f"http://{_LOOPBACK}:{server.server_address[1]}/?secret={operator.secret}")
            server.serve_forever()
