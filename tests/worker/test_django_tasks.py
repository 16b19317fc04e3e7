"""Django's tasks API, on a real worker."""

from contextlib import suppress
from datetime import timedelta
from importlib import import_module

import pytest
from asgiref.sync import async_to_sync
from celery import _state
from django.db import connection, transaction
from django.test import override_settings
from django.utils import timezone

from celery_retrykit import waiting_jobs
from django_retrykit.models import TaskRecord
from tests.support import ledger, servers
from tests.support.site import ROOT

exceptions = pytest.importorskip("django.tasks.exceptions", reason="it came with Django 6.0")

POLICIES = {
    "tests.project.django_tasks.flaky": {"max_attempts": 3, "backoff": 0},
    "tests.project.django_tasks.gated": {"unique": True},
}
BACKENDS = {
    "default": {"BACKEND": "django_retrykit.tasks.CeleryBackend", "QUEUES": []},
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}
OPTIONS = {"tasks": ["tests.project.django_tasks"], "retrykit": {"TASKS": POLICIES}, "backend": None}
OPTIONS["django_tasks"] = BACKENDS


@pytest.fixture(scope="module", autouse=True)
def tasks():
    """The apps of other tests are not to have these."""
    before = set(_state._on_app_finalizers)
    with override_settings(TASKS=BACKENDS):
        yield import_module("tests.project.django_tasks")
    _state._on_app_finalizers &= before


@pytest.fixture(scope="module", params=[("redis", "postgresql"), ("rabbitmq", "mariadb")], ids=lambda p: p[0])
def site(make_site, request):
    with make_site(*request.param, **OPTIONS) as site:
        site.worker("-P", "prefork", concurrency=2, queues=[f"{site.queue}-mail"])
        yield site


def finished(site, result):
    site.until(lambda: result.refresh() or result.is_finished)
    return result


def heard(site, result, count):
    site.until(lambda: ledger.count(result.id) >= count)
    assert {each["sender"] for each in ledger.read(result.id)} == {"CeleryBackend"}
    return sorted((each["signal"].removeprefix("task_"), each["status"]) for each in ledger.read(result.id))


def test_a_success(tasks, site):
    result = tasks.add.using(queue_name=f"{site.queue}-mail", priority=10).enqueue(1, b=2)
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    found = tasks.add.get_result(finished(site, result).id)
    assert (found.return_value, found.args, found.kwargs, found.attempts) == ({"sum": [3]}, [1], {"b": 2}, 1)
    assert found.enqueued_at <= found.started_at == found.last_attempted_at <= found.finished_at
    assert (found.task.priority, found.task.queue_name, found.backend) == (
        10,
        f"{site.queue}-mail",
        "default",
    )
    assert heard(site, result, 3) == [
        ("enqueued", "READY"),
        ("finished", "SUCCESSFUL"),
        ("started", "RUNNING"),
    ]
    with pytest.raises(exceptions.TaskResultMismatch):
        tasks.fails.get_result(result.id)
    for unknown in ("nothing", "\x00", "x" * 500):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            tasks.add.get_result(unknown)


def test_async(tasks, site):
    async def view():
        result = await tasks.wait_and_add.aenqueue(1, 2)
        return await tasks.wait_and_add.aget_result(result.id)

    # asyncio.run would use a thread that is still connected to the last site's database.
    assert finished(site, async_to_sync(view)()).return_value == 3


def test_a_policy_and_the_context(tasks, site, key):
    result = finished(site, tasks.flaky.enqueue(key, 2, password="hunter2-hunter2"))
    assert [(run["attempt"], run["id"], run["status"]) for run in ledger.read(key)] == [
        (attempt, result.id, "RUNNING") for attempt in (1, 2, 3)
    ]
    assert (result.return_value, [error.exception_class for error in result.errors]) == (3, [OSError] * 2)
    assert "hunter2" not in result.errors[0].traceback


def test_with_no_policy_a_failure_is_final_until_it_is_requeued(tasks, site, key):
    result = finished(site, tasks.fails.enqueue(key))
    assert (result.status, [error.exception_class for error in result.errors]) == ("FAILED", [KeyError])
    assert ("finished", "FAILED") in heard(site, result, 3)
    job = site.job(result.id)
    assert (job.task_name, job.attempts) == ("tests.project.django_tasks.fails", 1)
    job.requeue()
    assert finished(site, result).status == "SUCCESSFUL"


def test_a_crash(tasks, site):
    result = finished(site, tasks.crashes.enqueue())
    assert (result.status, site.row(result.id).reason) == ("FAILED", "crashed")
    assert result.errors[0].exception_class_path.endswith("WorkerLostError")


def test_run_after_and_a_cancel(tasks, site, key):
    soon = timezone.now() + timedelta(seconds=1)
    assert finished(site, tasks.add.using(run_after=soon).enqueue(1, 2)).started_at >= soon
    result = tasks.add.using(run_after=soon + timedelta(days=1)).enqueue(1, 2)
    site.until(lambda: any(job.cancel() for job in waiting_jobs() if job.why == "scheduled"))
    assert finished(site, result).status == "FAILED"


def test_a_unique_function(tasks, site, key):
    first = tasks.gated.enqueue(key)
    site.until(lambda: first.refresh() or first.status == "RUNNING")
    assert tasks.gated.enqueue(key).id == first.id
    ledger.write(f"{key}.open")
    assert finished(site, first).return_value == "done"


def test_a_unique_function_that_is_merged_at_the_commit(tasks, site, key):
    with transaction.atomic():
        first, second = tasks.gated.enqueue(key), tasks.gated.enqueue(key)
    ledger.write(f"{key}.open")
    assert [finished(site, each).return_value for each in (first, second)] == ["done", "done"]
    assert ledger.count(key) == 1


def test_a_rollback(tasks, site, key):
    with suppress(KeyError), transaction.atomic():
        result = tasks.note.enqueue(key, 1)
        raise KeyError
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        result.refresh()
    finished(site, tasks.note.enqueue(key, 2))
    assert [run["value"] for run in ledger.read(key)] == [2]


def test_a_message_names_only_what_was_declared(tasks, site, key):
    assert finished(site, tasks.of_another_backend.using(backend="default").enqueue()).return_value == "ran"
    result = site.app.send_task("tests.project.django_tasks.undeclared", (key,))
    assert (site.row(result.id).reason, ledger.read(key)) == ("unknown_task", [])


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_priorities(tasks, make_site, key, broker):
    with make_site(broker, **OPTIONS, conf={"task_queue_max_priority": 9}) as site:
        for priority in (-1, 0, 1, 100):
            tasks.note.using(priority=priority).enqueue(key, priority)
        site.worker("--prefetch-multiplier", "1")
        site.until(lambda: ledger.count(key) == 4)
        assert [run["value"] for run in ledger.read(key)] == [100, 1, 0, -1]


def test_the_end_is_stored_after_an_outage_of_the_database(tasks, make_site, key):
    with servers.PostgreSQL() as database:
        with make_site("redis", database.database(), **OPTIONS | {"retrykit": {}}) as site:
            worker, result = site.worker(), tasks.gated.enqueue(key)
            site.until(lambda: ledger.read(key))
            database.kill()
            ledger.write(f"{key}.open")
            worker.wait_for("retrykit.store_result[")
            database.start()
            connection.close()
            assert (finished(site, result).return_value, ledger.count(key)) == ("done", 1)


def test_eager_mode_and_retention(tasks, make_site, key):
    settings = {"TASKS": POLICIES, "RETENTION": 0}
    with make_site("memory://", retrykit=settings, conf={"task_always_eager": True}) as site:
        result, failed = tasks.flaky.enqueue(key, 1), tasks.fails.enqueue(f"{key}2")
        assert (result.return_value, len(result.errors), failed.status) == (2, 1, "FAILED")
        site.runtime.database.duties()["expired task results"]()
        failed.refresh()
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            result.refresh()


def test_the_sample_of_a_stored_result(tasks, local):
    sample = (ROOT / "tests/formats/1/task_result.json").read_text()
    TaskRecord.objects.create(id="old", changed=0, data=sample.replace("tests.django_tasks", tasks.__name__))
    result = tasks.add.get_result("old")
    assert (result.return_value, result.attempts, result.errors[0].exception_class) == (
        {"sum": [3]},
        2,
        OSError,
    )
    assert (result.task.queue_name, (result.finished_at - result.enqueued_at).seconds) == ("mail", 6)
