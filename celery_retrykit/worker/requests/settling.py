"""Acknowledging or rejecting a message at once, from any thread.

Celery leaves that to the next turn of its event loop. In a warm shutdown there is none, and under the solo pool it
comes only after the body. A worker that is killed meanwhile has finished jobs that the broker delivers again.
"""

import socket
import threading
from collections.abc import Callable
from typing import Any

from celery_retrykit.log import warn_rarely

#: The state of a TCP connection that neither side has closed, as Linux numbers it.
_ESTABLISHED = 1


def at_once(message: Any, method: str, celerys_own: Callable[..., object]) -> Callable[..., None]:
    """In place of the function that Celery gives a Request for "ack" or for "reject"."""

    def settle(logger: Any, errors: Any, *requeue: bool) -> None:
        try:
            if not message.acknowledged:
                getattr(message, method)(*requeue)
        except Exception as error:
            warn_rarely("Cannot acknowledge a message, so the broker will deliver it again", error)
        # Celery's own also wakes its loop, and restores the prefetch count after a lost connection.
        message.ack = message.reject = _nothing
        celerys_own(logger, errors, *requeue)

    return settle


def _nothing(**options: Any) -> None:
    pass


def share_between_threads(channel: Any, has_event_loop: bool) -> None:
    """py-amqp builds each frame in one buffer, and a TLS connection cannot be read and written at once."""
    connection, lock = channel.connection, threading.RLock()
    if not hasattr(connection, "frame_writer"):
        return

    def locked(use: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with lock:
                return use(*args)

        return call

    connection.frame_writer = locked(connection.frame_writer)
    if has_event_loop:  # otherwise a read waits for seconds
        connection.transport.read_frame = locked(connection.transport.read_frame)


def is_open(channel: Any) -> bool:
    """False once the broker takes back what the channel has delivered, even if Celery has not noticed yet."""
    if not getattr(channel, "is_open", True) or getattr(channel, "closed", False):
        return False
    if not (hasattr(channel, "is_open") and hasattr(socket, "TCP_INFO")):
        return True
    try:
        return bool(
            channel.connection.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _ESTABLISHED
        )
    except (OSError, AttributeError):  # it is being closed
        return False
