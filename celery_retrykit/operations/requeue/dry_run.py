"""What would stand in the way of requeueing a job, as far as can be told without running it."""

from celery_retrykit.jobs import progress
from celery_retrykit.messages.envelope import UnopenedMessage, UnreadableMessage
from celery_retrykit.operations.arguments import Arguments, redactor_for
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.progress import UnreadableProgress

NO_SUCH_TASK = "the task no longer exists"
INTERRUPTED = "the step {!r} was interrupted, and nobody has said whether to run it again or to skip it"


def obstacle(runtime: Runtime, row: Row, message: bytes, is_decided: bool = False) -> str | None:
    """Why a requeue of this job would fail, if it would. The caller must have imported the project's tasks.

    `is_decided` says that the person says what becomes of an interrupted step.
    """
    try:
        envelope = runtime.codec.load(message)
        if runtime.task_named(envelope.task_name) is None:
            return NO_SUCH_TASK
        if not is_decided and (
            step := progress.interrupted_step(progress.entries_of(runtime, envelope.header()))
        ):
            return INTERRUPTED.format(redactor_for(runtime, row).text(step.name))
        arguments = Arguments(runtime, row, envelope)
    except UnopenedMessage:
        return None
    except UnreadableProgress:
        return "its progress cannot be opened"
    except UnreadableMessage:
        return "the message cannot be decoded"
    misfit = arguments.misfit()
    return misfit and f"the arguments no longer fit ({misfit})"
