"""The patch "dead-connections": a worker gives up a connection to the broker that has stopped answering.

A firewall, a proxy or a failover can leave a connection open with nobody at the other end. Celery reconnects after any
error, but kombu waits for an answer for ever. So each connection of the main loop gets a timeout. An idle worker waits
for no answer on RabbitMQ, where AMQP's heartbeats notice the silence. On Redis a thread watches its fetch.
"""

import math
import selectors
import socket
import time
from contextlib import suppress
from typing import Any

from celery.app.control import Control
from celery.worker.consumer import Consumer
from kombu.pidbox import Mailbox
from kombu.pools import ProducerPool

from celery_retrykit.log import logger
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses
from celery_retrykit.worker.redis.fetch import fetcher_of

#: The seconds for which the broker may leave a question unanswered.
PATIENCE = 20.0
#: Redis reads the first two, and RabbitMQ the others.
_TIMEOUTS = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")


def probe() -> None:
    uses(Consumer, "connection_for_read", "ensure_connected")
    uses(Consumer, "connection_for_write", "ensure_connected")
    uses(Mailbox, "producer_or_acquire", "producer_pool")
    uses(Control, "_after_fork", "producer_pool")


def install(worker: Worker) -> None:
    consumer, ensure_connected = worker.consumer, worker.consumer.ensure_connected

    def connect(connection: Any) -> Any:
        connection = ensure_connected(_with_timeouts(connection))
        if sock := getattr(connection.connection, "sock", None):  # RabbitMQ's options do nothing under gevent
            sock.settimeout(connection.transport_options["read_timeout"])
        return connection

    consumer.ensure_connected = connect
    # The main loop also answers remote control, for which it would use the pool that the tasks send with.
    replies = _with_timeouts(consumer.app.connection_for_write()).Pool(consumer.app.conf.broker_pool_limit)
    consumer.app.control.mailbox.producer_pool = ProducerPool(replies, limit=replies.limit)
    if worker.runtime.broker.is_redis:
        worker.watch_fetch = lambda: _end_unanswered_fetch(getattr(consumer.task_consumer, "channel", None))


def _with_timeouts(connection: Any) -> Any:
    """A timeout that the project has set stays."""
    connection.transport_options = dict.fromkeys(_TIMEOUTS, PATIENCE) | connection.transport_options
    return connection


def _end_unanswered_fetch(channel: Any) -> None:
    """From another thread. The main loop then reads the end of the connection, and Celery reconnects."""
    sock = getattr(getattr(channel, "_in_poll", None), "_sock", None)
    sent_at = getattr(channel, "_brpop_sent_at", None)
    # kombu's own fetch waits on the server for `polling_interval`, and for ever if that is zero.
    waits_for = 0 if fetcher_of(channel) else getattr(channel, "brpop_timeout", None) or math.inf
    if not (sock and sent_at) or time.monotonic() - sent_at < waits_for + PATIENCE:
        return
    with suppress(OSError, ValueError):  # it may just have been closed
        # A busy worker may have left an answer unread, or may have read it just now.
        if not _is_readable(sock) and channel._in_poll and channel._brpop_sent_at == sent_at:
            logger.warning("Redis has not answered for %g s, so this worker connects again", PATIENCE)
            socket.socket.shutdown(sock, socket.SHUT_RDWR)  # beneath TLS, if there is any


def _is_readable(sock: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(sock, selectors.EVENT_READ)
        return bool(selector.select(0.1))
