"""Pauses, overrides and the rate guard, on real workers."""

import time

import pytest

from celery_retrykit import clear_override, override_policy, pause, resume, waiting_jobs
from celery_retrykit.operations.backlog import measure_backlog
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support import ledger

pytestmark = pytest.mark.slow
#: The promise is that a worker knows within this many seconds, so there is no condition to wait for.
PROMISED = 1.0
TASKS = {
    "by.settings": {
        "max_attempts": 2,
        "backoff": "50ms",
        "max_hold": "300ms",
        "max_elapsed": "6s",
        "label": "partner",
    }
}


@pytest.fixture(scope="module", params=[("redis", None), ("rabbitmq", "mariadb")], ids=["redis", "rabbitmq"])
def site(request, make_site):
    with make_site(*request.param, retrykit={"TASKS": TASKS, "PROTECT": ["plain"]}) as site:
        site.first = site.worker("--max-tasks-per-child", "7")
        yield site


def held(site, count):
    site.until(lambda: measure_backlog(site.runtime).held == count)


def test_a_pause_holds_its_key_through_a_restart_and_releases_it_in_order(site, key):
    assert run("pause", "by.*", "--key", " globex", "--reason", "maintenance")[0] == 0
    time.sleep(PROMISED)
    results = [tasks.by_settings.delay(f"{key}{n}", ["ok"], partner="globex") for n in range(12)]
    assert site.ended(tasks.by_settings.delay(key, ["ok"], partner="acme")) == "done"
    site.first.stop()
    results.append(tasks.by_settings.delay(f"{key}12", ["ok"], partner="globex"))
    site.first = site.worker()
    held(site, 13)
    assert all(job.is_held for job in waiting_jobs())
    assert ("maintenance" in run("pause")[1], run("resume", "by.*")[0]) == (True, 1)
    resumed_at = time.time()
    assert resume("by.*", "globex", rate=8)
    assert [site.ended(result) for result in results] == ["done"] * 13
    runs = [ledger.read(f"{key}{n}") for n in range(13)]
    times = [each[0]["at"] for each in runs]
    assert (times == sorted(times), {len(each) for each in runs}) == (True, {1})
    # Measured from the resume, since a busy machine can start the first job late.
    assert times[-1] - resumed_at >= PROMISED + 12 / 8


def test_no_clock_runs_during_a_pause_and_it_covers_protected_tasks(site, key):
    retrying = tasks.by_settings.delay(key, ["later:3500ms", "ok"])
    site.until(lambda: ledger.count(key))
    pause("*")
    time.sleep(PROMISED)
    plain = tasks.plain.apply_async((7,), expires=4)
    held(site, 2)
    pause("*", until="4s")  # so it outlasts both `max_elapsed` and `expires`
    assert (site.ended(retrying), site.ended(plain), site.rows()) == ("done", 7, [])


def test_a_waiting_job_uses_an_override_at_its_next_decision(site, key):
    result = tasks.play.delay(key, ["later:1h", "fail"])
    job = site.until(lambda: next(waiting_jobs(), None))
    override_policy("play", {"max_attempts": 5})
    time.sleep(PROMISED)
    job.run_now()
    assert site.row(result.id).attempts == 5
    clear_override("play")
    time.sleep(PROMISED)
    assert site.row(tasks.play.delay(f"{key}2", ["fail"]).id).attempts == 3


def test_the_rate_is_shared_and_one_key_does_not_delay_another(make_site, key):
    policy = {"max_attempts": 2, "backoff": 0, "rate": {"limit": "10/s", "key": "partner"}}
    with make_site(retrykit={"TASKS": {"by.settings": policy}}) as site:
        workers, began = [site.worker(concurrency=2) for _ in range(2)], time.time()
        results = [
            tasks.by_settings.delay(f"{key}{n}", ["fail", "ok"] if n < 3 else ["ok"], partner="busy")
            for n in range(40)
        ]
        assert site.ended(tasks.by_settings.delay(key, ["ok"], partner="quiet")) == "done"
        assert [site.ended(result) for result in results] == ["done"] * 40
        times = sorted(each["at"] for n in range(40) for each in ledger.read(f"{key}{n}"))
        # Measured from the first send, since a busy machine can delay any one body. The guard allows 15 ms.
        assert min(at - began - turn / 10 for turn, at in enumerate(times)) >= -0.015
        assert (len(times), ledger.read(key)[0]["at"] < times[-10]) == (43, True)
        assert sum(worker.log().count("] received") for worker in workers) <= 2 * 44
