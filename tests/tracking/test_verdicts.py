"""What becomes of a job that is missing, by what the leader knows."""

import time

import pytest
from django.core import mail

from celery_retrykit import waiting_jobs
from celery_retrykit.alerts import conditions, delivery
from celery_retrykit.jobs import tracking
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.sequence import as_header, as_next, sequence_after
from celery_retrykit.stores.tracked import Reporter, State, record_key
from celery_retrykit.stores.waits import Wait
from celery_retrykit.tracking import lost, missing_from_queues, turning_up
from celery_retrykit.tracking.continuity import Continuity
from celery_retrykit.tracking.reports import Reports
from celery_retrykit.tracking.roster import Roster
from celery_retrykit.waiting.parking import park_anywhere
from tests.project import tasks


class Leader:
    def __init__(self, site):
        self.site, self.runtime, self.store = site, site.runtime, site.runtime.database.tracked
        self.buffer, self.reports = (
            tracking.buffer_of(self.runtime),
            Reports(self.runtime.database.reporters, "1"),
        )
        self.buffer.is_written_by_a_duty, self.reports.unbroken_since = True, time.monotonic() - 3600
        self.roster = Roster(self.runtime, self.runtime.database, self.reports)
        self.roster.other_readers = lambda queue: []

    def knows_of(self, wait=None, may_repeat=False, task=tasks.play, **options):
        """A job whose message was made a minute ago."""
        envelope = compose(task, "job", ("key", []), {}, **options)
        envelope = envelope.with_headers(**as_header(sequence_after(0) - 60 * 10**6, may_repeat))
        if wait:
            tracking.note_parked(self.runtime, envelope, wait, "gone")
        else:
            tracking.note_queued(self.runtime, envelope)
        self.buffer.write(self.store)
        return envelope

    def record(self):
        self.buffer.write(self.store)
        return self.store.look_up([record_key("job", "")])[0]

    def misses_it(self, dead=(), **continuity):
        """The text of the job's row, or else the state of its record."""
        self.store.mark_missing([self.record()])
        self.roster.refresh()
        self.roster.dead = dead
        lost.settle_missing(self.runtime, self.roster, Continuity(**continuity))
        return next((row.exception_message for row in self.site.rows()), self.record().state)


@pytest.fixture
def leader(make_site):
    with make_site("memory://", retrykit={"PROTECT": ["plain"], "MAIL_ADMINS": True}) as site:
        yield Leader(site)


def wiped():
    return {"broker_lost_at": time.time() + 1, "redis_changed_at": time.time() + 1}


@pytest.mark.parametrize(
    ("may_repeat", "is_wiped", "verdict"),
    [(True, True, "queued"), (True, False, "not run"), (False, True, "not run")],
)
def test_a_queued_job_is_sent_again_only_after_a_wipe_and_if_it_may_repeat(
    leader, may_repeat, is_wiped, verdict
):
    leader.knows_of(may_repeat=may_repeat)
    assert verdict in leader.misses_it(**wiped() if is_wiped else {})


@pytest.mark.parametrize(("down_in", "verdict"), [(-600, "queued"), (600, "not run")])
def test_a_purge_is_not_undone_because_the_broker_has_restarted_with_its_data(leader, down_in, verdict):
    leader.knows_of(may_repeat=True)
    assert verdict in leader.misses_it(broker_restarted=(time.time() + down_in, time.time() + 700))


def test_a_job_of_a_worker_that_died_may_have_run_however_late_that_is_noticed(leader):
    leader.knows_of()
    killed = Reporter("2", "host", [leader.site.queue], time.time() - 50, 0, 0, time.time())
    assert "It may have run: a worker of its queue died" in leader.misses_it([killed], **wiped())


@pytest.mark.parametrize(
    ("due_in", "is_wiped", "was_down", "verdict"),
    [
        (3600, False, True, "waiting"),
        (-5, True, False, "waiting"),
        (-5, True, True, "may have"),
        (-5, False, False, "may have"),
    ],
)
def test_a_waiting_job_that_must_not_repeat_is_put_back_only_if_it_cannot_have_run(
    leader, due_in, is_wiped, was_down, verdict
):
    leader.knows_of(Wait(time.time() + due_in))
    if was_down:
        leader.reports.unbroken_since = None
    assert verdict in leader.misses_it(**wiped() if is_wiped else {})
    assert len(list(waiting_jobs())) == (verdict == "waiting")


def test_the_alert_says_where_the_job_was_and_whether_it_has_run(leader, monkeypatch):
    monkeypatch.setattr(conditions, "QUIET_FOR", 0)
    leader.knows_of()
    leader.misses_it()
    delivery.send_alerts(leader.runtime)
    (message,) = mail.outbox
    assert message.subject.endswith("Incident opened: lost jobs")
    assert (
        f"The newest is a job of play. The job is gone from its queue '{leader.site.queue}'. "
        "It has not run since it was last sent. A restart of the broker, a purge,"
    ) in message.body


def test_a_plain_tasks_first_message_that_has_expired_gets_no_row(leader):
    leader.knows_of(task=tasks.plain, expires=-1)
    assert leader.misses_it() == "discarded"


def test_a_success_that_is_reported_late_resolves_the_row(leader):
    envelope = leader.knows_of()
    leader.misses_it()
    turning_up.resolve_those_that_succeeded(leader.runtime)
    assert leader.site.rows()[0].status == "failed"
    tracking.note_end(leader.runtime, as_next(envelope), State.SUCCEEDED)
    assert leader.record().state == "succeeded"
    turning_up.resolve_those_that_succeeded(leader.runtime)
    assert leader.site.rows()[0].status == "resolved"


def test_a_job_that_a_killed_worker_has_parked_is_not_missing(leader):
    envelope = leader.knows_of()
    park_anywhere(leader.runtime, as_next(envelope), Wait(time.time() + 3600))
    leader.buffer.take_all()
    watch = missing_from_queues.QueueWatch(leader.runtime, leader.runtime.database, leader.roster)
    watch._mark(leader.site.queue, missing_from_queues.Evidence(time.time() + 1, None))
    assert leader.record().state == "queued"


def test_a_job_that_was_postponed_proves_nothing_of_those_behind_it(leader):
    envelope = leader.knows_of()
    sent_at = leader.record().sent_at
    watch = missing_from_queues.QueueWatch(leader.runtime, leader.runtime.database, leader.roster)
    watch._postpone({"job"})
    assert watch._later_arrivals(leader.site.queue) == []
    arrival = tracking.update_for(envelope, State.RECEIVED, arrived=leader.record().sequence)
    leader.store.write([arrival.as_write(leader.runtime)])
    (evidence,) = watch._later_arrivals(leader.site.queue)
    assert evidence.moment < sent_at
