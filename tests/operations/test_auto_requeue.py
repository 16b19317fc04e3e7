import time

import pytest

from celery_retrykit import force_breaker, pause
from celery_retrykit.jobs import successes
from celery_retrykit.operations.requeue import auto_requeue, batches
from celery_retrykit.operations.requeue.actions import Requeuer
from example_project.partners import Partners
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support import incident, outage
from tests.support.people import Person

POLICY = {"max_attempts": 1, "auto_requeue": {"times": 2}, "breaker": {"key": "partner"}}


@pytest.mark.slow
def test_an_outage_that_needs_no_click(make_site):
    options = {"retrykit": {"TASKS": {"webhook": outage.POLICY}}, "include": incident.INCLUDE}
    with Partners() as partners, make_site("redis", "postgresql", **options) as site:
        for _ in range(2):
            site.worker(concurrency=2)
        outage.play(site, partners, 60)
        assert [status for *_, status in partners.log] == [200] * 60
        assert incident.alerts(site) == [("503", "cleared"), ("503", "opened")]
        site.until(lambda: not auto_requeue.watches(site.runtime))


@pytest.fixture(params=["sqlite", None], ids=["tables", "redis"])
def site(request, make_site):
    with make_site("redis", request.param, retrykit={"TASKS": {"by.settings": POLICY}}) as site:
        yield site


def give_up(site, key, step="fail", partner="globex"):
    return site.row(tasks.by_settings.apply((key, [step]), {"partner": partner}).id)


def look(site):
    """What it has requeued by now."""
    auto_requeue.watch_incidents(site.runtime)
    batches.run_batches(site.runtime)
    return {row.job_id for row in site.rows() if row.status == "requeued"}


def succeed(site, partner):
    successes._noted.clear()
    time.sleep(0.002)  # the mark counts milliseconds
    successes.note_success(site.runtime, "by.settings", partner)


def test_it_takes_only_its_own_on_evidence_of_the_same_key(site, key):
    own, other, discarded = give_up(site, key), give_up(site, key, partner="acme"), give_up(site, key)
    give_up(site, key, "giveup")
    Requeuer(site.runtime, "ada").discard(discarded.job_id, 0)
    assert look(site) == set()
    assert (
        "Waiting for a job of by.settings[globex] to succeed, or its breaker to close"
        in run("auto-requeue")[1]
    )
    succeed(site, "globex")
    assert look(site) == {own.job_id}
    force_breaker("by.settings", "open", "acme")
    succeed(site, "acme")
    assert (look(site), "someone to close its breaker" in run("auto-requeue")[1]) == ({own.job_id}, True)
    force_breaker("by.settings", "closed", "acme")
    assert look(site) == {own.job_id, other.job_id}


def test_probes_come_at_growing_intervals_and_stop_at_times(site, key, monkeypatch):
    monkeypatch.setattr(auto_requeue, "_FIRST_PROBE", 0.05)
    site.app.conf.task_always_eager = True  # so that a probe fails again at once
    row = give_up(site, key)
    site.until(lambda: look(site) or "have had all their tries" in run("auto-requeue")[1])
    succeed(site, "globex")
    assert (look(site), site.row(row.task_id).generation, auto_requeue.watches(site.runtime)[0].misses) == (
        set(),
        2,
        2,
    )


@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
def test_a_person_stops_it_and_a_pause_does_too(site, key):
    row = give_up(site, key)
    look(site)
    own, stale = (Person(name).open("overview/") for name in ("ada", "bob"))
    assert "one job is tried in" in own
    assert "is stopped" in own.send("auto-requeue")
    assert "Nothing changed. Stopped by ada" in stale.send("auto-requeue")
    succeed(site, "globex")
    assert look(site) == set()
    assert run("auto-requeue", auto_requeue.watches(site.runtime)[0].id[:6], "restart")[0] == 0
    pause("by.*", "globex")
    assert (look(site), "Waiting for the pause of" in run("auto-requeue")[1]) == (set(), True)
    run("resume", "by.*", "--key", "globex")
    assert look(site) == {row.job_id}
