"""A body that must not be repeated is not, and is not lost either, whatever happens to its worker."""

from unittest import mock

import celery
import pytest

from celery_retrykit import waiting_jobs
from celery_retrykit.capture import ErrorText
from celery_retrykit.jobs.sending import Outgoing, park
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.work import Ending, RowToWrite
from tests import plain_tasks as plain
from tests.support import ledger, servers

OPTIONS = {
    "retrykit": {"PROTECT": True},
    "include": ["tests.plain_tasks"],
    "conf": {"broker_transport_options": {"visibility_timeout": 2}},
}


def behind_all_else(site, key):
    """Once this has run, so has whatever was on the queue."""
    site.until(lambda: not sum(store.count() for store in site.runtime.parking))
    plain.mail.delay(f"{key}last", ["ok"])
    site.until(lambda: ledger.read(f"{key}last"))


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_killed_worker(make_site, key, broker):
    with make_site(broker, **OPTIONS) as site:
        worker = site.worker("-P", "prefork", concurrency=4)
        begun = {
            "mail": plain.mail.apply_async((f"{key}mail", [f"gate:{key}", "ok"]), countdown=0.1),
            "expiring": plain.mail.apply_async((f"{key}expiring", [f"gate:{key}", "ok"]), expires=3),
            "payment": plain.payment.delay(f"{key}payment", [f"gate:{key}", "ok"]),
            "late": plain.late.delay(f"{key}late", [f"gate:{key}", "ok"]),
        }
        site.until(lambda: all(ledger.read(key + name) for name in begun))
        waiting = plain.mail.delay(key, ["ok"])
        worker.wait_for(f"[{waiting.id}] received").kill()
        site.worker()
        assert (site.ended(waiting), site.ended(begun.pop("late"))) == ("done", "done")
        for name, result in begun.items():
            row = site.row(result.id, timeout=60)
            site.ended(result)
            assert (row.reason, row.attempts, site.state(result), ledger.count(key + name)) == (
                "crashed",
                1,
                "FAILURE",
                1,
            )
        site.job(begun["mail"].id).requeue()
        assert site.ended(begun["mail"]) == "done"


def test_a_run_that_outlives_its_connection_is_neither_repeated_nor_failed(make_site, redis_server, key):
    with servers.RabbitMQ() as broker, make_site(broker.url, backend=redis_server.url, **OPTIONS) as site:
        worker = site.worker("-P", "prefork", concurrency=3)
        results = [
            plain.mail.delay(key, ["gate"]),
            plain.retrying.delay(f"{key}2", [f"gate:{key}+fail", "ok"]),
        ]
        site.until(lambda: ledger.read(key) and ledger.read(f"{key}2"))
        broker.control("close_all_connections", "test", "--global")
        copies = (
            5 if celery.VERSION >= (5, 7) else 2
        )  # an earlier pool hands the copy to a child that is busy
        site.until(lambda: worker.log().count(f"[{results[0].id}] received") >= copies, 60)
        ledger.write(f"{key}.open")
        assert [site.ended(result) for result in results] == ["done"] * 2
        with site.app.connection_for_write() as fresh:
            site.until(
                lambda: not any(site.app.control.inspect(limit=1, connection=fresh).scheduled().values())
            )
        assert (ledger.count(key), ledger.count(f"{key}2"), site.rows()) == (1, 2, [])


@pytest.mark.parametrize("ending", ["succeeds", "is killed"])
def test_a_long_run_on_rabbitmq_is_acknowledged_before_its_end(make_site, key, ending):
    with make_site(
        "rabbitmq", **OPTIONS | {"patience": 0.5, "retrykit": {"PROTECT": True, "PARK_AFTER": 0}}
    ) as site:
        worker, result = site.worker("-P", "prefork", concurrency=2), plain.mail.delay(key, ["gate"])
        site.until(lambda: [job.why for job in waiting_jobs()] == ["running"])
        if ending == "succeeds":
            ledger.write(f"{key}.open")
            assert site.ended(result) == "done"
            behind_all_else(site, key)
        else:
            worker.kill()
            site.worker()
            site.row(result.id, timeout=60)
        assert (ledger.count(key), len(site.rows())) == (1, ending != "succeeds")


def test_with_the_store_down_jobs_still_run_and_a_kill_still_leaves_a_row(make_site, key):
    with servers.PostgreSQL() as database, make_site("rabbitmq", database.database(), **OPTIONS) as site:
        worker = site.worker("-P", "prefork", concurrency=2)
        database.kill()
        for result in [plain.mail.delay(f"{key}ok", ["ok"]) for _ in range(5)]:
            assert site.ended(result) == "done"
        site.until(lambda: not any(site.app.control.inspect(limit=1).scheduled().values()))
        cut_off = plain.mail.delay(key, ["gate", "ok"])
        site.until(lambda: ledger.read(key))
        worker.kill()
        database.start()
        site.runtime.database.closer()()
        site.worker()
        assert site.row(cut_off.id, timeout=60).reason == "crashed"
        assert (ledger.count(key), ledger.count(f"{key}ok"), len(site.rows())) == (1, 5, 1)


def test_a_parked_job_that_is_sent_twice_runs_once(make_site, key):
    with make_site(**OPTIONS) as site:
        result = plain.mail.apply_async((key, ["ok"]), countdown=3600)
        site.worker()
        store = site.runtime.parking[0]
        job = store.claim(site.until(lambda: store.keys(""))[0], 60)
        for _ in range(2):
            site.runtime.publisher.publish(site.runtime.codec.load(job.message))
        store.remove([job])
        site.ended(result)
        behind_all_else(site, key)
        assert (ledger.count(key), bool(ledger.read(key)[0]["eta"])) == (1, True)


def test_a_worker_that_does_not_protect_the_task_does_not_take_a_row_for_a_run(make_site, key):
    with make_site(include=["tests.plain_tasks"]) as site:
        envelope = compose(plain.mail, key, (key, ["ok"]), {})
        work = RowToWrite(
            ending=Ending(status="failed", reason="exhausted", error=ErrorText("OSError", "boom"))
        )
        park(
            site.runtime,
            site.runtime.parking[0],
            Outgoing(envelope.with_headers(envelope.header().but(is_plain=True, work=work)), 0),
        )
        site.worker()
        row = site.row(key)
        assert (row.task_name, row.exception_message, ledger.count(key)) == ("shop.mail", "boom", 0)


def test_a_job_that_delayed_delivery_doubles_runs_once(make_site, key):
    with make_site("delayed", **OPTIONS) as site:
        site.worker()
        with mock.patch.object(site.app, "now", return_value=site.app.now()):  # both get the same ETA
            for _ in range(2):
                plain.mail.apply_async((key, ["ok"]), task_id=key, countdown=3)
        site.ended(plain.mail.apply_async((f"{key}last", ["ok"]), countdown=5))
        assert ledger.count(key) == 1


def test_two_children_that_exit_at_once(make_site, key):
    with make_site(**OPTIONS | {"include": ["tests.plain_tasks", "tests.two_exits"]}) as site:
        worker = site.worker("-P", "prefork", concurrency=2, loglevel="DEBUG")
        site.ended(plain.mail.delay(key, ["ok"]))
        children = sorted(worker.family()[1:], key=lambda child: child.pid)
        for child in children:
            child.suspend()
        jobs = {key + name: plain.mail.delay(key + name, ["kill"]) for name in "ab"}
        site.until(lambda: worker.log().count("TaskPool: Apply") == 3)
        site.app.control.ping(limit=1, timeout=10)  # by now each child has been sent one
        children[0].kill()
        assert [(site.row(job.id).reason, ledger.count(name)) for name, job in jobs.items()] == [
            ("crashed", 1)
        ] * 2
