import pytest
from django.db import connections

from tests.support.site import sqlite


@pytest.fixture
def queued():
    """queued(site) takes the messages off the site's queue."""

    def take(site, queue=None):
        with site.app.connection_for_write() as connection:
            channel = connection.default_channel
            return list(iter(lambda: channel.basic_get(queue or site.queue, no_ack=True), None))

    return take


@pytest.fixture
def orders(tmp_path):
    """A second database, which has none of retrykit's tables."""
    connections.settings["orders"] = connections.configure_settings({"default": sqlite(tmp_path)})["default"]
    yield "orders"
    connections["orders"].close()
    del connections["orders"], connections.settings["orders"]
