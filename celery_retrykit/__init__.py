"""Retry policies, a failure store and requeueing for Celery."""

from celery_retrykit.inline.retrier import Retrier, retry
from celery_retrykit.jobs.breakers import breakers, force_breaker
from celery_retrykit.jobs.requeue import RequeueError
from celery_retrykit.jobs.waiting import waiting_jobs
from celery_retrykit.policy.backoff import Exponential, Fixed, Linear, Random, Steps
from celery_retrykit.policy.context import RetryContext, current_context
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.http import register_http_error
from celery_retrykit.policy.listeners import BreakerChange, RetryListener
from celery_retrykit.policy.outcomes import BreakerOpen, Discard, GiveUp, RetriesExhausted, RetryLater, Snooze
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.policy.rules import Rule
from celery_retrykit.settings import get_policy
from celery_retrykit.task.base import RetryTask
from celery_retrykit.task.durable import durable

__all__ = [
    "BreakerChange",
    "BreakerOpen",
    "Discard",
    "Exponential",
    "Fixed",
    "GiveUp",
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
    "Steps",
    "breakers",
    "current_context",
    "durable",
    "force_breaker",
    "get_policy",
    "register_http_error",
    "retry",
    "waiting_jobs",
]
