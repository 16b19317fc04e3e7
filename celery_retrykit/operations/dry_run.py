"""What would stand in the way of requeueing a job, as far as can be told without running it."""

from celery_retrykit.messages.envelope import UnopenedMessage, UnreadableMessage
from celery_retrykit.operations.arguments import Arguments
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row

NO_SUCH_TASK = "the task no longer exists"


def obstacle(runtime: Runtime, row: Row, message: bytes) -> str | None:
    """The caller has imported the tasks that a worker would."""
    try:
        envelope = runtime.codec.load(message)
        if runtime.task_named(envelope.task_name) is None:
            return NO_SUCH_TASK
        arguments = Arguments(runtime, row, envelope)
    except UnopenedMessage:
        return None
    except UnreadableMessage:
        return "the message cannot be decoded"
    misfit = arguments.misfit()
    return misfit and f"the arguments no longer fit ({misfit})"
