import pytest


@pytest.fixture
def queued():
    """queued(site) takes the messages off the site's queue."""

    def take(site, queue=None):
        with site.app.connection_for_write() as connection:
            channel = connection.default_channel
            return list(iter(lambda: channel.basic_get(queue or site.queue, no_ack=True), None))

    return take
