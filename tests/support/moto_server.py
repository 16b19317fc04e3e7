"""moto's server, with a lock. Without it, a delete loses a message that is sent at the same moment."""

from moto.server import main
from moto.sqs.models import SQSBackend


def locked(method):
    def call(backend, queue_name, *args, **kwargs):
        with backend.get_queue(queue_name)._messages_lock:
            return method(backend, queue_name, *args, **kwargs)

    return call


if __name__ == "__main__":
    for name in ("receive_message", "delete_message", "change_message_visibility"):
        setattr(SQSBackend, name, locked(getattr(SQSBackend, name)))
    main()
