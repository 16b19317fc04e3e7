"""What would stand in the way of requeueing a job, as far as can be told without running it."""

from celery_retrykit.jobs.arguments import Arguments
from celery_retrykit.jobs.envelope import Envelope, UnopenedMessage, UnreadableMessage
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.stores.failures import Row

NO_SUCH_TASK = "the task no longer exists"


def obstacle(kit: Kit, row: Row, message: bytes) -> str | None:
    """The caller has imported the tasks that a worker would."""
    try:
        envelope = Envelope.from_bytes(message)
        if envelope.task_name not in kit.app.tasks:
            return NO_SUCH_TASK
        arguments = Arguments(kit, row, envelope)
    except UnopenedMessage:
        return None
    except UnreadableMessage:
        return "the message cannot be decoded"
    misfit = arguments.misfit()
    return misfit and f"the arguments no longer fit ({misfit})"
