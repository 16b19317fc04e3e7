"""Stopping a worker counts no crash, and leaves each job with one chain of retries."""

import psutil
import pytest

from tests.project import tasks
from tests.support import ledger


@pytest.fixture(params=["redis", "rabbitmq"])
def site(request, make_site):
    with make_site(request.param, retrykit={"TASKS": {"play": tasks.QUICK | {"max_crashes": 1}}}) as site:
        yield site


def attempts(key):
    return [run["attempt"] for run in ledger.read(key)]


def test_a_job_that_a_child_has_been_sent_but_has_not_begun(site, key):
    worker = site.worker("-P", "prefork")
    _, child = worker.family()
    child.suspend()
    result = tasks.play.delay(key, ["fail"])
    worker.wait_for(f"[{result.id}] received")
    site.until(lambda: site.app.control.ping(limit=1))  # the loop has gone round since
    worker.process.terminate()
    worker.wait_for("Warm shutdown")
    site.until(lambda: not site.app.control.ping(timeout=0.3))
    child.resume()
    assert worker.process.wait(60) == 0
    site.worker()
    site.row(result.id)
    site.ended(tasks.plain.delay(0))
    assert attempts(key) == [1, 2, 3]


@pytest.mark.parametrize("children_first", [False, True])
def test_sigterm_to_the_worker_and_its_children(site, key, children_first):
    worker = site.worker("-P", "prefork", concurrency=3)
    results = [tasks.play.delay(f"{key}{n}", [f"gate:{key}+fail", "ok"]) for n in range(2)]
    site.until(lambda: ledger.read(f"{key}0") and ledger.read(f"{key}1"))
    for process in worker.family()[:: -1 if children_first else 1]:
        process.terminate()
    worker.wait_for("Warm shutdown")
    ledger.write(f"{key}.open")
    assert worker.process.wait(60) == 0
    site.worker()
    assert [site.ended(result) for result in results] == ["done"] * 2
    assert (attempts(f"{key}0"), attempts(f"{key}1"), site.rows()) == ([1, 2], [1, 2], [])


def test_a_child_that_is_killed_during_a_shutdown_has_not_crashed(site, key):
    worker, result = site.worker("-P", "prefork"), tasks.play.delay(key, ["gate", "ok"])
    (run,) = site.until(lambda: ledger.read(key))
    worker.process.terminate()
    worker.wait_for("Warm shutdown")
    psutil.Process(run["pid"]).kill()
    worker.process.wait(60)
    site.worker()
    assert (site.ended(result), attempts(key), site.rows()) == ("done", [1, 1], [])


def test_sigterm_to_a_child_alone_still_ends_it(make_site, key):
    with make_site() as site:
        site.worker("-P", "prefork")
        result = tasks.play.delay(key, ["gate", "ok"])
        psutil.Process(site.until(lambda: ledger.read(key))[0]["pid"]).terminate()
        assert (site.ended(result), attempts(key)) == ("done", [1, 2])


def test_the_recipe_a_job_that_outlasts_the_grace_period(make_site, key):
    """The manual's signals in its order."""
    with make_site(dead_after=2) as site:
        old, result = site.worker(), tasks.play.delay(key, ["gate", "ok"])
        site.until(lambda: ledger.read(key))
        old.process.terminate()
        site.worker()
        old.kill()
        assert (site.ended(result), attempts(key), site.rows()) == ("done", [1, 1], [])
