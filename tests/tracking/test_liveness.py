"""Only a worker whose process is gone is called dead."""

import signal

import pytest

from celery_retrykit.tracking import heartbeat
from celery_retrykit.tracking.crashes import clear_up_after
from tests.project import plain_tasks as plain
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.people import Person

pytestmark = pytest.mark.slow

OPTIONS = {"retrykit": {"PROTECT": True}, "include": ["tests.project.plain_tasks"], "dead_after": 1}


def let_the_others_look(site, times=15):
    """Wait until some worker has looked for the dead so often. Five looks are enough for a verdict."""
    before = site.runtime.workers.beat("the test")
    site.until(
        lambda: any(
            count - before.get(name, 0) >= times
            for name, count in site.runtime.workers.beat("the test").items()
            if name != "the test"
        ),
        60,
    )


@pytest.mark.parametrize(
    ("broker", "database"),
    [
        ("redis", None),
        ("rabbitmq", "postgresql"),
        ("rabbitmq", "mariadb"),
        ("rabbitmq", "sqlite"),
        ("cluster", None),
    ],
)
def test_a_frozen_worker_is_not_dead_until_it_is_killed(make_site, key, broker, database):
    with make_site(broker, database, **OPTIONS) as site:
        frozen = site.worker(concurrency=2)
        once, late = plain.mail.delay(key, ["gate"]), plain.late.delay(f"{key}late", ["gate", "ok"])
        site.until(lambda: ledger.read(key) and ledger.read(f"{key}late"))
        site.worker()
        for process in frozen.family():
            process.send_signal(signal.SIGSTOP)
        let_the_others_look(site)
        assert (site.rows(), ledger.count(f"{key}late")) == ([], 1)
        frozen.kill()
        assert (site.row(once.id).reason, site.ended(late), ledger.count(key)) == ("crashed", "done", 1)


def test_a_body_that_is_busy_in_c_code_beside_a_worker_whose_clock_is_ahead(make_site, key):
    with make_site("rabbitmq", **OPTIONS) as site:
        site.worker("-P", "gevent")
        result = plain.mail.apply_async(
            (key, [f"gate:{key}+busy:6"]), expires=600, link_error=tasks.errback.s(key)
        )
        site.until(lambda: ledger.read(key))
        with site.configured(clock=3600):
            site.worker()
        ledger.write(f"{key}.open")
        assert (site.ended(result), site.rows(), ledger.read(f"{key}.errback")) == ("done", [], [])


def test_a_clock_that_is_ahead_takes_no_message_from_a_live_worker(make_site, key):
    conf = {"broker_transport_options": {"visibility_timeout": 3}}
    with servers.Redis() as redis, make_site(redis.url, backend=redis.url, conf=conf, **OPTIONS) as site:
        site.worker(concurrency=2)
        plain.late.delay(key, ["gate", "ok"])
        site.until(lambda: ledger.read(key))
        with site.configured(clock=60):
            site.worker()
        let_the_others_look(site, 30)
        assert ledger.count(key) == 1


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_the_real_outcome_replaces_a_wrong_verdict(make_site, key, broker):
    with make_site(broker, **OPTIONS) as site:
        site.worker(concurrency=3)
        results = [
            plain.mail.apply_async((f"{key}0", [f"gate:{key}"])),
            plain.mail.delay(f"{key}1", [f"gate:{key}+fail"]),
            plain.retrying.delay(f"{key}2", [f"gate:{key}+fail", f"gate:{key}again+giveup"]),
        ]
        succeeds, fails, fails_later = (result.id for result in results)
        site.until(lambda: all(ledger.read(f"{key}{number}") for number in range(3)))
        for name in site.runtime.workers.beat("the test"):
            clear_up_after(site.runtime, name)
        assert [row.reason for row in site.rows()] == ["crashed"] * 3
        ledger.write(f"{key}.open")
        assert site.row(succeeds, "resolved").history[-1]["event"] == "not_crashed"
        assert "It had not crashed" in Person("ada").open(f"{site.job(succeeds, 'resolved').pk}/change/")
        site.until(lambda: site.row(fails).reason == "not_retryable")
        site.row(fails_later, "resolved")
        ledger.write(f"{key}again.open")
        assert site.row(fails_later).exception_message == "enough"


def test_a_server_that_restarts_kills_nobody(make_site, key):
    with servers.PostgreSQL() as database:
        with make_site(
            "rabbitmq", database.database(), **OPTIONS | {"dead_after": heartbeat.DEAD_AFTER}
        ) as site:
            site.worker()
            result = plain.mail.delay(key, ["gate"])
            site.until(lambda: ledger.read(key))
            site.worker()
            database.kill()
            database.start()
            site.runtime.database.closer()()
            let_the_others_look(site, 8)
            ledger.write(f"{key}.open")
            assert (site.ended(result), site.rows()) == ("done", [])
