"""The figures, the alerts and the probe, on statuses that the tests write."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from celery_retrykit.alerts import silence
from celery_retrykit.alerts.delivery import watch_for_silence
from celery_retrykit.background import metrics
from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.jobs import successes
from celery_retrykit.operations import fleet, liveness
from celery_retrykit.operations.fleet import Fleet
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.settings import Settings
from celery_retrykit.stores.dispatchers import Dispatcher
from celery_retrykit.stores.tracked import State, Write, version_of
from celery_retrykit.stores.worker_status import load_statuses
from django_retrykit.stores import queue_figures
from tests.fleet.conftest import run
from tests.project import tasks
from tests.support.people import Person
from tests.support.servers import free_port

SAMPLE = json.loads((Path(__file__).parents[1] / "formats/3/worker_status.json").read_text())
TASK = "play"


def list_worker(site, **changes):
    status = replace(load_statuses([SAMPLE])[0], **{"queues": [site.queue], "prefetched": {}} | changes)
    site.runtime.dispatchers.renew(Dispatcher(status.name, "", True), status.queues, 600, status)


def alerts(site):
    watch_for_silence(site.runtime)
    return silence.standing_alerts(site.runtime)


def track(site, count, state, age, sent_ago):
    version = version_of(int((time.time() - sent_ago) * 1e6), state)
    keys = [f"{state}-{age}-{number}" for number in range(count)]
    rest = (site.queue, 0, None, "", b"", "", "", None, None, None)
    site.runtime.database.tracked.write([Write(key, key, TASK, version, state, age, *rest) for key in keys])


@pytest.fixture
def later(monkeypatch):
    """later(seconds) moves this process's clock on."""

    def move(seconds):
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + seconds)

    return move


@pytest.fixture(params=[None, "sqlite"])
def site(request, make_site, monkeypatch):
    monkeypatch.setattr(fleet, "queues_by_worker", lambda runtime: {})
    monkeypatch.setattr(liveness, "LISTED_WITHIN", 0)
    with make_site("redis", request.param, retrykit={"EXPECT": {"shop.*": {"longest": "2h"}}}) as site:
        yield site


def test_a_status_of_a_later_format_is_left_out():
    (status,) = load_statuses([SAMPLE, None, {"v": 2}])
    assert (status.name, status.running[0].task_name) == ("celery@web1", "shop.charge")


def test_a_queue_with_no_reader_for_a_minute(site, key, later, caplog):
    tasks.play.delay(key, ["ok"])
    assert alerts(site) == []
    later(61)
    (alert,) = alerts(site)
    assert f"No worker reads the queue {site.queue!r}, which has 1 job" in alert
    list_worker(site, is_stopping=True)
    assert alerts(site) == [alert]
    list_worker(site)
    assert (alerts(site), "Queue no longer waits for a reader" in caplog.text) == ([], True)


def test_a_broker_that_is_down_is_no_all_clear(site, key, later, monkeypatch, caplog):
    tasks.play.delay(key, ["ok"])
    alerts(site)
    later(61)
    (alert,) = alerts(site)
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(fleet, "broker_trouble", lambda runtime: "It is down.")
        watch_for_silence(site.runtime)
    assert (silence.standing_alerts(site.runtime), "no longer" in caplog.text) == ([alert], False)


def test_a_worker_without_retrykit_is_a_reader(site, key, later, monkeypatch, caplog):
    monkeypatch.setattr(fleet, "queues_by_worker", lambda runtime: {"stock@host": [site.queue]})
    tasks.play.delay(key, ["ok"])
    alerts(site)
    later(61)
    assert (alerts(site), "no reader" in caplog.text) == ([], False)
    assert "1 without retrykit" in run("queues")[1]


def test_jobs_that_a_worker_has_fetched_can_stall_too(site, later):
    list_worker(site, began_nothing_for=9000)
    alerts(site)
    later(9000)
    list_worker(site, began_nothing_for=9000, prefetched={site.queue: 3})
    assert alerts(site) == []  # they have only just come
    later(301)
    (alert,) = alerts(site)
    assert ("has 3 jobs" in alert, "shop.charge[4711] for 12.5 s on celery@web1" in alert) == (True, True)
    list_worker(site, began_nothing_for=1, prefetched={site.queue: 3})
    assert alerts(site) == []


def test_a_stuck_worker_raises_an_alert_and_fails_its_probe(site):
    list_worker(site, silent_for=59)
    assert (alerts(site), run("health", "--worker", "web1")[0]) == ([], 0)
    list_worker(site, silent_for=61)
    assert "The main loop of celery@web1" in alerts(site)[0]
    assert [run("health", *words)[0] for words in ([], ["--worker", "celery@web1"])] == [1, 1]
    assert "celery@web1: stuck" in run("workers")[1]
    code, output = run("health", "--worker", "web2")
    assert (code, "No worker named celery@web2" in output) == (1, True)


def test_the_probe_passes_while_a_server_is_down(make_site, monkeypatch):
    monkeypatch.setattr(liveness, "LISTED_WITHIN", 0)
    for database in (None, "sqlite"):
        with make_site(f"redis://127.0.0.1:{free_port()}", database):
            code, output = run("health", "--worker", "web1")
            assert (code, output.startswith("Cannot tell")) == (0, True)


def test_with_the_broker_down_the_pages_say_what_they_know(make_site):
    with make_site(f"redis://127.0.0.1:{free_port()}") as site:
        list_worker(site)
        assert "celery@web1" in Person("ann").open("queues/")
        assert "shop.charge" in Person("ann").open("workers/")
        assert run("queues")[0] == 1


@pytest.mark.parametrize(
    "database",
    ["sqlite", *(pytest.param(name, marks=pytest.mark.slow) for name in ("postgresql", "mariadb"))],
)
def test_the_figures_of_a_queue(make_site, database, monkeypatch):
    with make_site("redis", database) as site:
        list_worker(site)
        track(site, 3, State.QUEUED, 500, 500)
        track(site, 5, State.QUEUED, 10, 10)
        track(site, 7, State.SUCCEEDED, 10, 500)
        track(site, 11, State.SUCCEEDED, 100, 500)
        look = Fleet(site.runtime)
        (queue,) = [each for each in look.queues if each.name == site.queue]
        assert (queue.oldest >= 500, look.flow(queue), len(queue.readers)) == (True, (5, 7), 1)
        samples = {
            (sample.name, *sample.labels.values()): sample.value
            for family in metrics._of_the_fleet(look)
            for sample in family.samples
        }
        assert samples["retrykit_queue_out_per_minute", site.queue] == 7
        assert samples["retrykit_worker_slots", "celery@web1"] == 4

        monkeypatch.setattr(queue_figures, "MOST_COUNTED", 5)
        track(site, 4, State.FAILED, 3, 500)
        failed_at = site.runtime.database.tracked.look_up(["failed-3-0"])[0].since
        track_flow = site.runtime.database.tracked.flow(site.queue, failed_at + 3)
        assert track_flow.jobs_out == 40  # estimated from six seconds


def test_without_tracking_it_says_what_it_cannot_know(make_site, key, monkeypatch):
    monkeypatch.setattr(fleet, "queues_by_worker", lambda runtime: {})
    with make_site("redis", retrykit={"TRACK": False}) as site:
        tasks.play.delay(key, ["ok"])
        (queue,) = [each for each in json.loads(run("queues", "--json")[1]) if each["name"] == site.queue]
        assert (queue["length"], queue["oldest_seconds"], queue["in_per_minute"]) == (1, None, None)
        assert "No job is tracked" in Person("ann").open("queues/")


@pytest.mark.parametrize("pattern", [TASK, TASK[:-1] + "?"])
@pytest.mark.parametrize("database", [None, "sqlite"])
def test_every(make_site, later, monkeypatch, database, pattern):
    monkeypatch.setattr(successes, "_noted", {})
    with make_site("redis", database, retrykit={"HISTORY": 0, "EXPECT": {pattern: {"every": "25h"}}}) as site:
        assert alerts(site) == []
        later(24 * 3600)
        assert alerts(site) == []
        later(2 * 3600)
        assert alerts(site) == [f"{TASK} should succeed every 25 h. No success of it is known."]
        successes.note_expected_success(site.runtime, TASK)
        assert alerts(site) == []
        if database:  # which remembers what Redis has lost
            site.runtime.facts.forget(successes._expected(site.runtime, TASK))
        later(26 * 3600)
        assert alerts(site) == [f"{TASK} should succeed every 25 h. It last did 26 h ago."]


def test_each_field_comes_from_the_name_or_else_from_the_first_glob():
    settings = Settings(EXPECT={"a.*": {"every": 1, "longest": 2}, "*": {"every": 3}, "a.b": {"longest": 4}})
    found = [settings.expectation_of(name) for name in ("a.b", "a.c", "z")]
    assert [(each.every, each.longest) for each in found] == [(1, 4), (1, 2), (3, None)]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({}, "needs 'every', 'longest' or both"),
        ({"every": 0}, "longer than zero"),
        ({"longest": "soon"}, "soon"),
        ({"evry": "1h"}, "evry"),
        ("25h", "shop.report"),
    ],
)
def test_a_bad_expectation_is_refused(value, cause):
    with pytest.raises(PolicyError, match=cause):
        Settings(EXPECT={"shop.report": value})


def test_every_is_refused_for_a_task_whose_successes_are_not_seen(make_site):
    with make_site("memory://", retrykit={"EXPECT": {"plain": {"every": "1h"}}}) as site:
        assert any("Add it to PROTECT" in str(problem) for problem in problems(site.app))
