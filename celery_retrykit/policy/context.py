"""The context of the job that is running."""

from contextvars import ContextVar

from celery_retrykit.policy.retry_policy import RetryContext

active_context: ContextVar[RetryContext | None] = ContextVar("retrykit_context", default=None)


def current_context() -> RetryContext:
    """The context of the innermost RetryTask, Retrier or durable call that is running."""
    if (context := active_context.get()) is None:
        raise RuntimeError("current_context() works only inside a RetryTask, a Retrier or a durable call.")
    return context
