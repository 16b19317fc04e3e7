"""Finding, cancelling and erasing tracked jobs while no worker is running."""

import json
import time
from dataclasses import replace

import pytest
from django.db import connection, transaction
from django.db.models import F

from celery_retrykit import RequeueError, erase, find_jobs
from celery_retrykit.jobs import tracking
from celery_retrykit.jobs.updates import story_from
from celery_retrykit.messages.recorder import Recorder
from celery_retrykit.operations import activity
from celery_retrykit.operations.privacy import rotation
from celery_retrykit.stores.tracked import State, record_key
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.waiting.parking import to_parked
from django_retrykit.models import Cancellation, TrackedJob, TrackedTerm
from django_retrykit.stores import tracked_search, tracked_terms
from tests.operations.privacy.conftest import EMAIL, NEW, OLD, beside
from tests.project import tasks


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "mariadb"])
def shared_site(request, make_site):
    with make_site("memory://", request.param) as site:
        yield site


@pytest.fixture
def site(shared_site, monkeypatch):
    monkeypatch.setattr("celery_retrykit.operations.privacy.tracked.WRITES_ARRIVE_IN", 0)
    write(shared_site)
    TrackedJob.objects.all().delete()
    return shared_site


def write(site):
    buffer = tracking.buffer_of(site.runtime)
    buffer.write(buffer.store)


def envelope_of(site, result):
    write(site)
    key = record_key(result.id, site.runtime.scope.environment)
    return site.runtime.codec.load(site.runtime.database.tracked_search.message(key))


def succeed(site, result):
    tracking.note_end(site.runtime, envelope_of(site, result), State.SUCCEEDED)
    write(site)


def park(site, key, kind, **kwargs):
    """A job in the outbox has no terms yet."""
    recorder = Recorder(site.app, site.app.connection_for_write())
    result = tasks.play.apply_async((key, ["ok"]), kwargs, producer=recorder)
    job = to_parked(site.runtime, recorder.envelope, Wait(time.time() + 3600, kind), kind != WaitKind.UNSENT)
    site.runtime.parking[0].park(job, 3600)
    return result


def ids(*given, **named):
    return [job.task_id for job in find_jobs(*given, **named)]


def stored():
    return str(
        [(*row[:-1], bytes(row[-1])) for row in TrackedJob.objects.values_list("about", "wait", "message")]
    )


def test_each_job_is_found_once_and_the_newest_first(site, key):
    done = tasks.play.delay(key, ["ok"], order_id=4711)
    succeed(site, done)
    cancelled = tasks.play.delay(key, ["ok"], order_id=4711)
    assert next(find_jobs(task_id=cancelled.id)).cancel("ada")
    later = park(site, key, WaitKind.RETRY, order_id=4711)
    queued = tasks.play.delay(key, ["ok"], order={"order_id": 4711}, token="s3cret")
    tasks.play.delay(key, ["ok"], order_id=47, quantity=4711)
    wanted = {"order_id": 4711, "key": key}
    states = {job.task_id: job.state for job in find_jobs(arguments=wanted)}
    assert states.pop(later.id) == "waiting"
    assert states == {queued.id: "queued", cancelled.id: "discarded", done.id: "succeeded"}
    times = [job.since for job in find_jobs(arguments=wanted)]
    assert (len(times), times) == (4, sorted(times, reverse=True))
    assert ids("pl*", "succeeded", wanted) == ids(state="succeeded") == ids(task_id=done.id) == [done.id]
    assert ids("other", arguments=wanted) == ids(arguments={"token": "s3cret"}) == []
    (job,) = find_jobs(task_id=queued.id)
    assert ("4711" in job.preview, "s3cret" in job.preview, job.queue) == (True, False, site.queue)
    with pytest.raises(RequeueError, match="not a state"):
        find_jobs(state="received")


def test_a_search_in_a_transaction_that_is_rolled_back_loses_no_record(site, key):
    result = tasks.play.delay(key, ["ok"])
    with transaction.atomic():
        list(find_jobs())
        transaction.set_rollback(True)
    assert ids(arguments={"key": key}) == [result.id]


def test_pages_leave_no_job_out(site, key, monkeypatch):
    monkeypatch.setattr(tracked_terms, "PAGE", 7)
    monkeypatch.setattr(tracked_search, "PAGE", 7)
    sent = {tasks.play.delay(key, ["ok"]).id for _ in range(70)}
    assert set(ids(arguments={"key": key})) == set(ids(state="queued")) == sent
    TrackedJob.objects.update(since=1e9)
    TrackedTerm.objects.update(sequence=1)
    assert set(ids(arguments={"key": key})) == set(ids(state="queued")) == sent


def test_a_send_and_its_terms_are_one_statement(site, key):
    update = tracking.update_for(envelope := envelope_of(site, tasks.play.delay(key, ["ok"])), State.QUEUED)
    write_, statements = replace(update, to_describe=envelope).as_write(site.runtime), []
    TrackedJob.objects.all().delete()
    assert not TrackedTerm.objects.exists()
    with connection.execute_wrapper(lambda run, sql, *rest: statements.append(sql) or run(sql, *rest)):
        site.runtime.database.tracked.write([write_._replace(age=0)])
    assert len(ids(arguments={"key": key})) == 1
    assert len(statements) == 1 or connection.vendor == "sqlite"


def test_a_success_is_forgotten_after_the_history(site, key):
    succeed(site, done := tasks.play.delay(key, ["ok"]))
    TrackedJob.objects.update(since=F("since") - 86401)
    assert ids(task_id=done.id) == ids(arguments={"key": key}) == ids(state="succeeded") == []
    site.runtime.database.duties()["expired tracked jobs"]()
    assert (TrackedJob.objects.count(), TrackedTerm.objects.count()) == (0, 0)


def test_with_no_history_no_summary_is_kept_even_if_the_sender_writes_late(make_site, key):
    with make_site("memory://", retrykit={"HISTORY": 0}) as site:
        envelope = envelope_of(site, done := tasks.play.delay(key, ["ok"], email=EMAIL))
        succeed(site, done)
        assert not TrackedTerm.objects.exists()
        tracking.note_queued(site.runtime, envelope, None, is_first=True)
        assert (ids(task_id=done.id), EMAIL in stored()) == ([], False)


def test_a_cancel_is_logged_and_done_once(site, key):
    (job,) = find_jobs(task_id=tasks.play.delay(key, ["ok"]).id)
    assert (job.stop(), job.cancel("ada"), job.cancel("bob")) == (False, True, False)
    (row,) = site.rows(job.task_id)
    last = activity.latest(site.runtime, None, 1)[0]
    assert (row.state, last.by, last.verb) == ("cancelled", "ada", "cancelled")


def test_an_erasure_takes_queued_jobs_and_the_history_and_no_write_undoes_it(site, key):
    succeed(site, tasks.play.delay(key, ["ok"], email=EMAIL))
    envelope = envelope_of(
        site, tasks.play.apply_async((key, ["ok"]), {"email": EMAIL}, task_id=f"to-{EMAIL}")
    )
    other = tasks.play.delay(key, ["ok"], email="bob@example.test")
    assert (erase(email=EMAIL, dry_run=True).tracked, EMAIL in stored()) == (2, True)
    assert erase(email=EMAIL).tracked == 2
    assert set(TrackedTerm.objects.values_list("job", flat=True)) == {record_key(other.id, "")}
    tracking.note_queued(site.runtime, envelope, None, is_first=True)
    assert (ids(arguments={"key": key}), EMAIL in stored()) == ([other.id], False)
    assert not TrackedJob.objects.filter(task_id__contains=EMAIL).exists()


def test_an_erasure_by_a_secret_opens_the_queued_jobs(site, key):
    tasks.play.delay(key, ["ok"], token="s3cret")
    assert (erase(token="s3cret").tracked, "s3cret" in stored()) == (1, False)


def test_a_job_that_was_in_a_buffer_during_the_erasure_is_erased_as_it_is_written(site, key):
    envelope = envelope_of(site, result := tasks.play.delay(key, ["ok"], email=f"{key}@example.test"))
    TrackedJob.objects.all().delete()
    late = tracking.update_for(envelope, State.QUEUED, to_describe=envelope, at=time.monotonic() - 5)
    assert erase(email=f"{key}@example.test").tracked == 0
    since = tasks.play.delay(key, ["ok"], email=f"{key}@example.test")
    tracking.buffer_of(site.runtime).add([late])
    assert ids(arguments={"key": key}) == [since.id]
    assert Cancellation.objects.filter(job=record_key(result.id, "")).exists()


def test_records_are_encrypted_and_follow_a_new_key(make_site, key):
    with make_site("memory://", retrykit={"ENCRYPTION_KEYS": [OLD]}) as site:
        succeed(site, done := tasks.play.delay(key, ["ok"], email=EMAIL))
        queued = tasks.play.delay(key, ["ok"], email=EMAIL)
        assert (ids(arguments={"email": EMAIL}), EMAIL in stored()) == ([queued.id, done.id], False)
        with beside(site, ENCRYPTION_KEYS=[NEW]) as lacking:
            assert erase(email=EMAIL, dry_run=True).unchecked == 1
            assert len(list(rotation.rotate(lacking.runtime, dry_run=True))) == 2
        with beside(site, ENCRYPTION_KEYS=[NEW, OLD]) as both:
            assert list(rotation.rotate(both.runtime)) == []
        with beside(site, ENCRYPTION_KEYS=[NEW]) as new:
            assert [EMAIL in job.preview for job in find_jobs(arguments={"email": EMAIL})] == [True, True]
            assert envelope_of(new, queued).task_id == queued.id
            assert erase(email=EMAIL).tracked == 2


def test_another_environments_jobs_are_left_alone(make_site, key):
    with make_site("memory://", retrykit={"ENVIRONMENT": "production"}) as site:
        tasks.play.delay(key, ["ok"], email=EMAIL)
        write(site)
        with beside(site, ENVIRONMENT="staging"):
            assert (ids(), erase(email=EMAIL).foreign, EMAIL in stored()) == ([], 1, True)
            assert (erase(email=EMAIL, any_environment=True).tracked, EMAIL in stored()) == (1, False)


@pytest.mark.parametrize(("database", "settings"), [(None, {}), ("sqlite", {"TRACK": False})])
def test_without_tracking_the_rows_and_the_parked_jobs_are_found(make_site, key, database, settings):
    with make_site("redis", database, retrykit=settings) as site:
        sent = [park(site, key, kind, n=n) for n, kind in enumerate([WaitKind.RETRY, WaitKind.UNSENT])]
        assert ids(arguments={"key": key}) == [sent[1].id, sent[0].id]
        assert next(find_jobs(arguments={"n": 0})).cancel()
        found = [(job.task_id, job.state, job.queue) for job in find_jobs("play")]
        assert found == [(sent[0].id, "discarded", site.queue), (sent[1].id, "unsent", site.queue)]


def test_a_story_begins_with_the_send_and_has_no_start_of_a_run_that_was_held():
    lines = [[2, "started"], [3, "pause"], [2, "not_started"], [4, "sent"], [5, "started"]]
    story = story_from("\n".join(map(json.dumps, lines)))
    assert [(each.at, each.what) for each in story] == [(3, "sent"), (3, "pause"), (5, "started")]
