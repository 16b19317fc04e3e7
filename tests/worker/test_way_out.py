"""The manual's steps for taking retrykit out, and a rename with jobs in every place."""

import json
import time

import pytest

from celery_retrykit import force_breaker, waiting_jobs
from celery_retrykit.capture import ErrorText
from celery_retrykit.jobs import rows
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.work import Ending
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import park
from django_retrykit.models import FailedJob
from tests.cli.test_commands import run
from tests.project import plain_tasks as plain
from tests.support import ledger
from tests.support.needs import free_port

SETTINGS = {"PROTECT": True, "PARK_AFTER": "1s", "TASKS": {"shop.late": {"breaker": {"name": "bank"}}}}


@pytest.mark.parametrize(("broker", "parking"), [("redis", "redis"), ("rabbitmq", "database")])
def test_the_way_out(make_site, redis_server, key, broker, parking):
    settings = SETTINGS | {"PARKING": parking, "REDIS_URL": redis_server.url}
    with make_site(broker, retrykit=settings, include=["tests.project.plain_tasks"]) as site:
        force_breaker("bank", "open")
        worker, due = site.worker(), time.time() + 15
        results = {
            "scheduled": plain.mail.apply_async((f"{key}scheduled", ["ok"]), countdown=15),
            "held": plain.late.delay(f"{key}held", ["ok"]),
            "failed": plain.mail.delay(f"{key}failed", ["fail", "ok"]),
        }
        retrying = plain.slowly.delay(key, ["fail"])
        site.until(lambda: len(list(waiting_jobs())) == 3 and site.rows())
        worker.stop()
        assert (run("drain", "--dry-run")[1], len(list(waiting_jobs()))) == (
            "3 jobs would be handed back to the broker.\n",
            3,
        )
        assert run("requeue", "--all")[0] == 0
        assert json.loads(run("drain", "--json")[1]) == {"dry_run": False, "sent": 3, "ended": 0, "left": 0}
        site.config |= {
            "database": None,
            "retrykit": {},
            "tasks": ["tests.project.stock_tasks"],
            "include": [],
        }
        site.worker()
        assert [site.ended(result) for result in results.values()] == ["stock"] * 3
        assert ledger.read(f"{key}scheduled")[0]["at"] >= due
        ((waiting,),) = site.app.control.inspect(limit=1).scheduled().values()
        assert (waiting["request"]["id"], list(waiting_jobs())) == (retrying.id, [])


def test_a_drain_with_the_broker_down_leaves_every_job_parked(make_site, key):
    with make_site(f"amqp://127.0.0.1:{free_port()}") as site:
        wait = Wait(time.time() + 3600)
        park(site.runtime, site.runtime.parking[0], compose(plain.mail, key, (), {}), wait)
        assert run("drain")[0] == 1
        assert [each.due_at.timestamp() for each in waiting_jobs()] == [pytest.approx(wait.due, abs=60)]


def test_a_rename_reaches_parked_jobs_and_rows(make_site, key):
    with make_site(
        retrykit={"PROTECT": True, "ALIASES": {"shop.gone": "shop.mail"}},
        include=["tests.project.plain_tasks"],
    ) as site:
        for name, ending in (
            ("parked", None),
            ("failed", Ending(status="failed", error=ErrorText("OSError", ""))),
        ):
            envelope = compose(plain.mail, key + name, (key + name, ["ok"]), {}).with_headers(
                task="shop.gone"
            )
            envelope = envelope.with_headers(envelope.header())
            rows.record(site.runtime, envelope, ending) if ending else park(
                site.runtime, site.runtime.parking[0], envelope, Wait(0)
            )
        assert "ready" in run("requeue", "--all", "--dry-run")[1]
        site.worker(queues=["other"])
        assert FailedJob.objects.all().requeue(rate=100, queue="other").batch.load().format_version == 2
        assert site.row(f"{key}failed", "resolved").queue == "other"
        assert site.until(lambda: ledger.read(f"{key}parked"))[0]["task"] == "shop.mail"
