"""A deploy: SIGTERM, and SIGKILL while a long job still runs. What has ended meanwhile is not run again."""

import signal

import pytest

from tests.project import plain_tasks as plain
from tests.project import tasks
from tests.support import ledger

OPTIONS = {"retrykit": {"PROTECT": True}, "include": ["tests.project.plain_tasks"], "dead_after": 2}


def stop_warmly(site, worker):
    worker.process.terminate()
    site.until(lambda: not site.app.control.ping(timeout=0.3))


@pytest.mark.parametrize(
    ("broker", "pool"),
    [("redis", "prefork"), ("rabbitmq", "prefork"), ("redis", "threads"), ("rabbitmq", "threads")],
)
def test_jobs_that_end_in_a_warm_shutdown_are_settled_before_the_kill(make_site, key, broker, pool):
    with make_site(
        broker, **OPTIONS | {"include": ["tests.project.plain_tasks", "tests.tweaks.notes_acks"]}
    ) as site:
        worker = site.worker("-P", pool, concurrency=8)
        long = plain.mail.delay(f"{key}long", ["gate"])
        short = {
            "early": plain.mail.delay(f"{key}early", [f"gate:{key}"]),
            "late": plain.late.delay(f"{key}late", [f"gate:{key}"]),
            "retry": tasks.play.delay(f"{key}retry", [f"gate:{key}+fail", "ok"]),
            "snooze": tasks.play.delay(f"{key}snooze", [f"gate:{key}+snooze:0.1", "ok"]),
        }
        site.until(lambda: all(ledger.read(key + name) for name in [*short, "long"]))
        stop_warmly(site, worker)
        ledger.write(f"{key}.open")
        site.until(lambda: all(ledger.read(f"{result.id}.settled") for result in short.values()))
        assert worker.alive()
        worker.kill()
        site.worker()
        assert site.row(long.id).reason == "crashed"
        assert {site.ended(result) for result in short.values()} == {"done"}
        site.until(lambda: not site.runtime.redis or not _unacked_of(site))
        site.ended(tasks.plain.delay(0))
        runs = {name: ledger.count(key + name) for name in [*short, "long"]}
        assert (runs, len(site.rows())) == ({"early": 1, "late": 1, "retry": 2, "snooze": 2, "long": 1}, 1)


def _unacked_of(site):
    return [entry for entry in site.runtime.redis.hvals("unacked") if site.queue.encode() in entry]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_shutdown_under_load_runs_each_job_once(make_site, key, broker):
    with make_site(broker, **OPTIONS) as site:
        results = [plain.mail.delay(f"{key}{number}", ["sleep:0.02"]) for number in range(150)]
        for reached in (10, 50):
            worker = site.worker("-P", "prefork", concurrency=3)
            site.until(lambda reached=reached: ledger.read(f"{key}{reached}"))
            worker.stop()
        site.worker(concurrency=3)
        assert {site.ended(result) for result in results} == {"done"}
        assert ({ledger.count(f"{key}{number}") for number in range(150)}, site.rows()) == ({1}, [])


def test_a_job_that_waits_for_a_new_child_has_not_begun(make_site, key):
    with make_site(**OPTIONS) as site:
        with site.configured(include=["tests.project.plain_tasks", "tests.tweaks.slow_children"]):
            worker = site.worker("-P", "prefork", "--max-tasks-per-child", "1")
        first, second = plain.mail.delay(key, ["gate"]), plain.mail.delay(f"{key}2", ["ok"])
        worker.wait_for(f"[{second.id}] received")
        ledger.write(f"{key}.open")
        site.ended(first)
        worker.wait_for("A child is leaving").stop()
        site.worker()
        assert (site.ended(second), ledger.count(f"{key}2"), site.rows()) == ("done", 1, [])


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_cold_shutdown_gives_a_running_job_a_row(make_site, key, pool):
    with make_site(**OPTIONS) as site:
        worker, result = site.worker("-P", pool), plain.mail.delay(key, ["gate", "ok"])
        site.until(lambda: result.id in str(site.app.control.inspect(timeout=0.5).active()))
        site.until(lambda: ledger.read(key))
        worker.process.send_signal(signal.SIGQUIT)
        worker.process.wait(60)
        site.worker()
        assert site.row(result.id).reason == "crashed"
        site.ended(tasks.plain.delay(0))
        assert ledger.count(key) == 1
