"""The real packages that teams run beside Celery."""

import json
import urllib.request
from contextlib import suppress

import pytest

from celery_retrykit.task.protection import protected_tasks
from tests.project import tasks
from tests.support import ledger
from tests.support.needs import free_port


@pytest.mark.parametrize("settings", [{}, {"PARK_AFTER": 0}], ids=["eta", "parked"])
def test_sentry_and_opentelemetry(make_site, key, settings):
    with make_site(include=["tests.tweaks.neighbours"], retrykit=settings) as site:
        site.worker("-P", "prefork")
        parent = {"traceparent": f"00-{key}-{key[:16]}-01"}
        result = tasks.play.apply_async((key, ["fail"] * 4 + ["ok"]), headers=parent)
        site.ended(result)
        site.job(result.id).requeue()
        site.row(result.id, "resolved")

        def runs():
            return [span["trace"] for span in ledger.read(f"{result.id}.spans") if span["name"] == "run/play"]

        site.until(lambda: runs() == [int(key, 16)] * 5)
        (event,) = [event for event in ledger.read("sentry") if result.id in event["task_id"]]
        assert (event["errors"], event["frames"][-1]) == (["OSError"], "perform")


def test_flower(make_site, key):
    with make_site(conf={"task_send_sent_event": True}) as site:
        port = free_port()
        site.worker("-E")
        site.celery("flower", "--address=127.0.0.1", f"--port={port}", "--basic-auth=a:b").wait_for(
            "Connected to"
        )

        def seen(task_id):
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/api/task/info/{task_id}", headers={"Authorization": "Basic YTpi"}
            )
            with suppress(OSError):
                return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
            return {}

        site.until(lambda: site.ended(probe := tasks.plain.delay(1)) and seen(probe.id))
        waiting, failed = tasks.play.delay(key, ["fail", "later:1h"]), tasks.play.delay(f"{key}2", ["fail"])
        site.until(lambda: (seen(waiting.id).get("state"), seen(waiting.id).get("retries")) == ("RETRY", 1))
        site.until(lambda: seen(failed.id).get("state") == "FAILURE")
        assert "in perform" in seen(waiting.id)["traceback"]
        assert (seen(failed.id)["retries"], seen(failed.id)["exception"]) == (2, "OSError('boom')")


SCHEDULE = """
import django, json, sys
django.setup()
import tests.project.app
from django_celery_beat.models import ClockedSchedule, PeriodicTask
from django.utils import timezone
clocked = ClockedSchedule.objects.create(clocked_time=timezone.now())
PeriodicTask.objects.create(name="once", task="play", args=sys.argv[1], clocked=clocked, one_off=True)
"""

REQUEUE = """
import django
django.setup()
import tests.project.app
from django_celery_results.models import TaskResult
from django_retrykit.models import FailedJob
job = FailedJob.objects.get()
assert TaskResult.objects.get(task_id=job.task_id).status == "FAILURE"
job.requeue()
assert tests.project.app.app.AsyncResult(job.task_id).get(timeout=60) == "done"
"""


def test_django_celery_beat_and_results(make_site, key):
    with make_site(apps=["django_celery_beat", "django_celery_results"]) as site:
        site.config["backend"] = "django-db"
        for words in (
            ("-m", "django", "migrate"),
            ("-c", SCHEDULE, json.dumps([key, ["fail"] * 3 + ["ok"]])),
        ):
            step = site.spawn(*words)
            assert step.process.wait(120) == 0, step.log()
        worker = site.worker()
        site.celery("beat", "-S", "django")
        worker.wait_for("raised unexpected")
        step = site.spawn("-c", REQUEUE)
        assert step.process.wait(120) == 0, step.log()
        site.until(lambda: [row.status for row in site.rows()] == ["resolved"])


def test_plain_tasks_behave_as_before(make_site, key):
    with make_site(include=["tests.project.late_tasks"]) as site:
        site.worker()
        result = site.app.send_task("late.autoretry", (key,))
        assert isinstance(site.ended(result), OSError)
        assert [entry["headers"] for entry in ledger.read(key)] == [None] * 3
        assert site.rows() == []


def test_as_the_apps_task_class_it_leaves_celerys_own_tasks_alone(make_site, key):
    with make_site(
        task_cls="celery_retrykit:RetryTask", retrykit={"POLICIES": {"default": tasks.QUICK}}
    ) as site:
        site.worker()
        assert site.ended(tasks.plain.map([1, 2]).delay()) == [1, 2]
        assert site.row(site.app.send_task("plain", ()).id).attempts == 3
        assert "celery." not in "".join(task.name for task in protected_tasks(site.app))


@pytest.mark.parametrize("wait", ["1s", "1h"], ids=["eta", "parked"])
def test_after_task_publish_comes_after_the_publish(make_site, key, wait):
    with make_site(
        include=["tests.tweaks.publish_signals"], retrykit={"TASKS": {"play": {"retry_queue": key}}}
    ) as site:
        site.worker()
        result = tasks.play.delay(key, [f"later:{wait}"])
        site.until(lambda: len(ledger.read(f"{result.id}.published")) == 2)
        assert [(entry["signal"], entry["kept"]) for entry in ledger.read(f"{result.id}.published")] == [
            ("before_task_publish", 0),
            ("after_task_publish", 1),
        ]
