"""Retry policies, a failure store and requeueing for Celery."""

from celery_retrykit.guards.breaker_status import BreakerStatus
from celery_retrykit.inline.retrier import Retrier, retry
from celery_retrykit.operations.controls.breakers import breakers, force_breaker
from celery_retrykit.operations.controls.overrides import clear_override, override_policy
from celery_retrykit.operations.controls.pauses import pause, resume
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.privacy.erased import Erased
from celery_retrykit.operations.privacy.erasing import erase
from celery_retrykit.operations.search.found_jobs import FoundJob
from celery_retrykit.operations.search.jobs import find_jobs
from celery_retrykit.operations.waiting import WaitingJob, waiting_jobs
from celery_retrykit.policy.backoff import Exponential, Fixed, Linear, Random, Steps
from celery_retrykit.policy.context import current_context
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.http import register_http_error
from celery_retrykit.policy.listeners import BreakerChange, RetryListener
from celery_retrykit.policy.outcomes import (
    BreakerOpen,
    Discard,
    GiveUp,
    HeldTooLong,
    JobExpired,
    RetriesExhausted,
    RetryLater,
    Snooze,
    StateError,
)
from celery_retrykit.policy.progress import Attempt
from celery_retrykit.policy.resuming import StepError, StepInterrupted
from celery_retrykit.policy.retry_policy import RetryContext, RetryPolicy
from celery_retrykit.policy.rules import Rule
from celery_retrykit.settings import get_policy
from celery_retrykit.stores.alerts import Alert
from celery_retrykit.task import plain as _plain
from celery_retrykit.task.base import RetryTask
from celery_retrykit.task.durable import durable
from celery_retrykit.task.durable_types import DurableFunction

__all__ = [
    "Alert",
    "Attempt",
    "BreakerChange",
    "BreakerOpen",
    "BreakerStatus",
    "Discard",
    "DurableFunction",
    "Erased",
    "Exponential",
    "Fixed",
    "FoundJob",
    "GiveUp",
    "HeldTooLong",
    "JobExpired",
    "Linear",
    "PolicyError",
    "Random",
    "RequeueError",
    "Retrier",
    "RetriesExhausted",
    "RetryContext",
    "RetryLater",
    "RetryListener",
    "RetryPolicy",
    "RetryTask",
    "Rule",
    "Snooze",
    "StateError",
    "StepError",
    "StepInterrupted",
    "Steps",
    "WaitingJob",
    "breakers",
    "clear_override",
    "current_context",
    "durable",
    "erase",
    "find_jobs",
    "force_breaker",
    "get_policy",
    "override_policy",
    "pause",
    "register_http_error",
    "resume",
    "retry",
    "waiting_jobs",
]

_plain.listen()
