"""On a real worker: a backlog follows its limit. Each limit here is so slow that no test could wait it out."""

import pytest

from celery_retrykit import clear_override, override_policy, pause, resume
from celery_retrykit.operations.backlog import measure_backlog
from tests.project import tasks
from tests.support import ledger

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(make_site):
    policies = {"by.settings": {"label": "partner", "concurrency": {"limit": 1}}, "play": {"rate": "1/h"}}
    with make_site(retrykit={"TASKS": policies}) as site:
        site.worker(concurrency=3)
        yield site


def held(site, count):
    site.until(lambda: measure_backlog(site.runtime).held == count)


def test_raising_a_rate(site, key):
    results = [tasks.play.delay(f"{key}{number}", ["ok"]) for number in range(30)]
    held(site, 29)
    override_policy("play", {"rate": "200/s"})
    assert {site.ended(result) for result in results} == {"done"}


def test_clearing_an_override(site, key):
    override_policy("patient", {"rate": "1/h"})
    site.until(lambda: tasks.patient.delay(key, ["ok"]) and measure_backlog(site.runtime).held)
    results = [tasks.patient.delay(f"{key}{number}", ["ok"]) for number in range(40)]
    site.until(lambda: measure_backlog(site.runtime).held > 40)
    clear_override("patient")
    assert {site.ended(result) for result in results} == {"done"}
    held(site, 0)


def test_jobs_that_are_paused_or_revoked_pass_their_permits_on(site, key):
    """A reservation that nobody gave back would last 30 s, and there are ten in a row."""
    tasks.by_settings.delay(key, ["gate"], partner="acme")
    site.until(lambda: ledger.count(key))
    theirs = [tasks.by_settings.delay(f"{key}{number}", ["ok"], partner="globex") for number in range(10)]
    held(site, 10)
    last = tasks.by_settings.delay(f"{key}last", ["ok"], partner="acme")
    held(site, 11)
    theirs.pop(0).revoke()
    pause("by.settings", "globex")
    site.until(
        lambda: tasks.by_settings.delay(f"{key}probe", ["ok"], partner="globex") and is_pause_known(site)
    )
    ledger.write(f"{key}.open")
    assert site.ended(last) == "done"
    assert not any(ledger.count(f"{key}{number}") for number in range(10))
    resume("by.settings", "globex", rate=100)
    assert {site.ended(result) for result in theirs} == {"done"}


def is_pause_known(site):
    return site.runtime.redis_parking.holders("pause")
