"""`async def` tasks in eager mode and in `run_task`."""

import asyncio

import pytest
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.contrib.auth.models import User
from django.db import connections, transaction

from celery_retrykit import RetryTask, current_context
from celery_retrykit.diagnosis.checks import warnings_for
from celery_retrykit.diagnosis.coverage import coverage
from celery_retrykit.execution import coroutines
from celery_retrykit.testing import run_task


async def in_a_loop(call):
    return call()


async def as_a_sync_view(call):
    async with ThreadSensitiveContext():
        try:
            return await sync_to_async(call)()
        finally:
            await sync_to_async(connections.close_all)()


CALLERS = {
    "plain code": lambda call: call(),
    "a running loop": lambda call: asyncio.run(in_a_loop(call)),
    "sync_to_async": lambda call: asyncio.run(as_a_sync_view(call)),
}


@pytest.fixture
def site(make_site):
    with make_site("memory://", retrykit={"PROTECT": ["own.*"]}, conf={"task_always_eager": True}) as site:
        site.task = lambda **options: site.app.task(shared=False, lazy=False, **options)
        yield site


@pytest.mark.parametrize("has_django", [True, False])
@pytest.mark.parametrize("caller", CALLERS)
def test_it_runs(site, monkeypatch, caller, has_django):
    monkeypatch.setattr(coroutines, "_has_django", lambda: has_django)

    @site.task(name="own.flaky", base=RetryTask, bind=True, policy={"max_attempts": 3})
    async def flaky(self, failures):
        await asyncio.sleep(0)
        if current_context().attempt <= failures:
            raise OSError("not yet")
        return self.request.retries

    call = CALLERS[caller]
    assert call(lambda: run_task(flaky, 2)).result == 2
    assert call(lambda: flaky.delay(1)).result == 1
    assert site.row(call(lambda: flaky.delay(3)).id).reason == "exhausted"


def test_a_direct_call_is_awaited_by_its_caller(site):
    @site.task(name="own.direct", base=RetryTask)
    async def direct():
        return current_context().attempt

    assert asyncio.run(direct()) == 1


def test_its_queries_are_in_the_callers_transaction(site):
    @site.task(name="own.counts", base=RetryTask, policy={"max_attempts": 1})
    async def counts():
        return await User.objects.acount()

    with transaction.atomic():
        User.objects.create(username="ada")
        assert run_task(counts).result == 1


def test_one_that_nothing_awaits_is_named(site):
    @site.task(name="own.plain")
    async def plain():
        pytest.fail("Celery would not have run it.")

    run = run_task(plain)
    assert (run.outcome, "base=RetryTask" in str(run.error)) == ("failed", True)
    assert [fix for problem, fix in warnings_for(site.app) if "own.plain" in problem] == [
        coroutines.HOW_TO_RUN
    ]
    assert "never runs" in next(each.on_failure for each in coverage(site.app) if each.task == "own.plain")


def test_a_base_class_that_awaits_it_is_left_alone(site):
    class Awaiting(site.app.Task):
        def __call__(self, *args):
            return asyncio.run(self.run(*args))

    @site.task(name="own.awaited", base=Awaiting)
    async def awaited():
        return 7

    assert run_task(awaited).result == 7
    assert warnings_for(site.app) == []
