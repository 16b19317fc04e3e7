"""moto's server, with a lock. Without it, a delete loses a message that is sent at the same moment.

A queue whose name ends in "denied" refuses every message, as under an access policy.
"""

from moto.core.exceptions import JsonRESTError
from moto.server import main
from moto.sqs.models import SQSBackend


def locked(method):
    def call(backend, queue_name, *args, **kwargs):
        with backend.get_queue(queue_name)._messages_lock:
            return method(backend, queue_name, *args, **kwargs)

    return call


def with_a_policy(send):
    def call(backend, queue_name, *args, **kwargs):
        if queue_name.endswith("denied"):
            raise JsonRESTError("AccessDenied", "User is not authorized to perform: sqs:sendmessage")
        return send(backend, queue_name, *args, **kwargs)

    return call


if __name__ == "__main__":
    SQSBackend.send_message = with_a_policy(SQSBackend.send_message)
    for name in ("receive_message", "delete_message", "change_message_visibility"):
        setattr(SQSBackend, name, locked(getattr(SQSBackend, name)))
    main()
