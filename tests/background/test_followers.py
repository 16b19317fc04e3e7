"""A process that hears the leader's notices asks its servers for little, and misses nothing by that."""

import re
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from celery_retrykit import find_jobs, pause, resume, waiting_jobs
from celery_retrykit.background import leader
from celery_retrykit.background.leader import Election
from celery_retrykit.background.notices import NoticeDuties
from celery_retrykit.messages.compose import compose
from celery_retrykit.stores import notices
from celery_retrykit.stores.waits import Wait
from celery_retrykit.tracking import heartbeat
from celery_retrykit.tracking.heartbeat import Heartbeat
from celery_retrykit.tracking.reports import Reports
from celery_retrykit.waiting.dispatcher import dispatch_due
from celery_retrykit.waiting.parking import to_parked
from tests.project import tasks
from tests.support import idle_cost, servers
from tests.support.needs import until


@pytest.mark.slow
def test_an_idle_follower_costs_little_and_learns_of_pauses_and_cancels(make_site, key):
    def is_cheap():
        costs.extend(idle_cost.measure([follower], redis, database, 6))
        return all(have <= most for have, most in zip(costs[-1], (6, 1, 14, 2, 8), strict=True))

    def is_held_by_the_follower():
        sent.append(tasks.play.apply_async((key, ["ok"]), queue="own"))
        return until(lambda: list(waiting_jobs()) or site.state(sent[-1]) == "SUCCESS") is not True

    options = {"retrykit": {"PROTECT": True}, "include": ["tests.tweaks.patient_follower"]}
    with servers.Redis() as redis, servers.PostgreSQL() as database:
        with make_site(redis.url, database.database(), backend=redis.url, **options) as site:
            site.worker().wait_for("is now the leader")
            follower, costs, sent = site.worker(queues=["own"]), [], []
            idle_cost.log_statements(database)
            until(is_cheap, 60, lambda: costs)

            pause("play")
            site.until(is_held_by_the_follower)
            resume("play")
            assert site.ended(sent[-1]) == "done"

            queued, log = tasks.play.apply_async((key, ["ok"]), queue="unread"), database.folder / "log"
            (port,), before = idle_cost.ports(follower.pid, database), log.stat().st_size
            site.until(lambda: [job for job in find_jobs(task_id=queued.id) if job.cancel()])
            reads = re.compile(rf'\({port}\).*SELECT.*cancellation"."sequence"'.encode())
            site.until(lambda: reads.search(log.read_bytes(), before))


@pytest.fixture
def pair(make_site, monkeypatch):
    """A leader and a process that has heard it."""
    monkeypatch.setattr(leader, "EXPIRES_AFTER", 600)
    monkeypatch.setattr(notices, "SILENT_AFTER", 600)
    monkeypatch.setattr("celery_retrykit.background.notices.longest_outage", float)
    with make_site() as site:
        first, second = (NoticeDuties(site.runtime, Election(site.runtime, list), None) for _ in range(2))
        for each in (first, second, first):
            each.election.renew()
        until(lambda: first.publish() and second.listen() and second.notices.is_following())
        yield SimpleNamespace(site=site, first=first, second=second)
        second.notices.close()


def test_a_follower_does_not_read_the_list_until_the_leader_is_silent(pair, monkeypatch):
    pair.first.election.leave()
    pair.second.election.renew()
    assert not pair.second.election.is_leader()
    monkeypatch.setattr(notices, "SILENT_AFTER", 0)
    pair.second.election.renew()
    assert pair.second.election.is_leader()


def test_the_leader_of_a_copy_of_the_database_is_not_followed(pair):
    own = pair.second.notices.latest()
    pair.first.notices.publish(own._replace(controls="changed"))
    pair.first.notices.publish(own._replace(sender="another", controls="a copy's"))
    pair.first.notices.client.ping()
    until(lambda: pair.second.listen() and pair.second.notices.latest() != own)
    assert pair.second.notices.latest().controls == "changed"


def test_a_leader_in_an_outage_says_nothing(pair, monkeypatch):
    monkeypatch.setattr("celery_retrykit.background.notices.longest_outage", lambda: 1.0)
    monkeypatch.setattr(pair.first.notices, "publish", publish := Mock())
    pair.first.publish()
    assert not publish.called


def test_a_leader_that_cannot_open_a_due_job_says_nothing(pair, monkeypatch):
    runtime = pair.site.runtime
    job = to_parked(runtime, compose(tasks.play, "job", (), {}), Wait(0))
    runtime.redis_parking.park(replace(job, message=b'{"v": 2, "key": "another"}\n'), 0)
    dispatch_due(runtime, runtime.redis_parking)
    monkeypatch.setattr(pair.first.notices, "publish", publish := Mock())
    pair.first.publish()
    assert (publish.called, runtime.redis_parking.count()) == (False, 1)


def test_a_follower_reads_what_to_check_on_a_notice_and_after_a_freeze(pair):
    store, heard = pair.site.runtime.database.reporters, [pair.second.notices.latest()]
    reports = Reports(store, "1", notice=lambda: heard[-1])

    def read_after_a_report(silent_for=0):
        reports._sent_at = time.monotonic() - silent_for
        reports.start([])
        return reports.last_read

    store.ask_to_check(7)
    assert [read_after_a_report(), read_after_a_report(silent_for=60)] == [0, 7]
    store.ask_to_check(8)
    heard.append(heard[0]._replace(check_before=8))
    assert read_after_a_report() == 8


def test_in_a_large_fleet_a_follower_watches_for_deaths_only_while_the_leader_is_silent(pair, monkeypatch):
    monkeypatch.setattr(heartbeat, "DEAD_AFTER", 0)
    runtime, dead, is_following = pair.site.runtime, [], Mock(return_value=True)
    for number in range(12):
        runtime.workers.beat(str(number))
    beat = Heartbeat(runtime.workers, "own", runtime.scope, dead.append, is_following)
    for _ in range(4):
        beat()
    assert (dead, runtime.workers.beat("0")["own"]) == ([], 4)
    is_following.return_value = False
    beat()
    assert sorted(map(int, dead)) == list(range(1, 12))


def test_where_redis_refuses_the_notices_that_is_said_once(make_site, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr("celery_retrykit.background.notices.longest_outage", float)
    with servers.Redis("--rename-command", "PUBLISH", "") as redis, make_site(redis.url) as site:
        first, second = (NoticeDuties(site.runtime, Election(site.runtime, list), None) for _ in range(2))
        for each in (first, second, first):
            each.election.renew()
        assert [first.publish(), first.publish()] == pytest.approx([600, 600], abs=60)
        assert caplog.text.count("Cannot pass on the leader's notices") == 1
