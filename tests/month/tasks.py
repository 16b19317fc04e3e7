"""A task for each feature that stores something. They are not shared with the other tests' apps."""

from types import SimpleNamespace

from celery_retrykit import GiveUp, RetryTask, current_context

BY_CUSTOMER = {"key": "customer"}
GUARDS = {
    "breaker": BY_CUSTOMER,
    "budget": BY_CUSTOMER,
    "rate": BY_CUSTOMER | {"limit": "100/s"},
    "concurrency": BY_CUSTOMER | {"limit": 1},
    "idempotency": BY_CUSTOMER,
}


def fail(times):
    if current_context().attempt <= times:
        raise OSError("not yet")


def plain(customer):
    return customer


def outboxed(customer):
    return customer


def retries(customer, times):
    fail(times)


def gives_up(customer, cause):
    """A requeue keeps the state, and so succeeds."""
    context = current_context()
    context.step("first", lambda: customer)
    if not context.state:
        context.state["has_run"] = True
        raise GiveUp(cause)


def guarded(customer):
    fail(1)


def unique(customer):
    return customer


def ordered(customer):
    context = current_context()
    context.step("charge", lambda: customer, once=True)
    return sum(context.each("rows", range(3)))


OPTIONS = {
    plain: {},
    outboxed: {"outbox": True},
    retries: {"base": RetryTask, "policy": {"backoff": ["10ms", "1h"]}},
    gives_up: {"base": RetryTask},
    guarded: {"base": RetryTask, "policy": GUARDS | {"backoff": "10ms", "auto_requeue": True}},
    unique: {"base": RetryTask, "policy": {"unique": BY_CUSTOMER}},
    ordered: {"base": RetryTask, "policy": {"ordered": "customer"}},
}


def register(app):
    tasks = {
        body.__name__: app.task(name=f"month.{body.__name__}", shared=False, **options)(body)
        for body, options in OPTIONS.items()
    }
    return SimpleNamespace(**tasks)
