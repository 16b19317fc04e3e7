"""Tracked jobs in the console and at the terminal."""

import json
import time

import pytest
from click.testing import CliRunner
from django.db import OperationalError

from celery_retrykit import find_jobs
from celery_retrykit.cli import retrykit
from celery_retrykit.jobs import rows, tracking, untracked
from celery_retrykit.operations import readiness
from celery_retrykit.stores.tracked import State, record_key
from celery_retrykit.tracking import lost
from django_retrykit.models import FailedJob
from tests.project import tasks
from tests.support.people import JOBS, Person
from tests.tracking.test_finding import envelope_of, succeed


def test_a_search_leads_to_a_story_and_a_cancel(local, key):
    succeed(local, done := tasks.play.delay(key, ["ok"], order_id=4711))
    queued = tasks.play.delay(key, ["ok"], order_id=4711, token="s3cret")
    ada = Person("ada")
    for query in ("4711", "order_id=4711"):
        assert ada.open("jobs/", q=query).found == [queued.id, done.id]
    page = ada.open(q=queued.id).follow("play")
    assert ("Queued since" in page, "Sent" in page, "4711" in page, "s3cret" in page) == (
        True,
        True,
        True,
        False,
    )
    confirmation = page.follow("Cancel")
    assert local.rows() == []
    page = confirmation.send('name="action"')
    assert "Cancelled by ada" in page
    assert "Nothing changed" in confirmation.send('name="action"')
    by_its_row = ada.open(f"{FailedJob.objects.get().pk}/change/")
    for words in ("Discarded", "Edit and requeue", "Where it has been", "Timeline"):
        assert (words, words in page, words in by_its_row) == (words, True, True)
    page = ada.open(q="4711")
    assert (page.listed, len(page.response.context["others"])) == ([queued.id], 1)
    assert "no record here" in ada.open("job/unknown/")


def test_a_cancel_needs_the_permission_to_discard(local, key, staff):
    (job,) = find_jobs(task_id=tasks.play.delay(key, ["ok"]).id)
    address, viewer = f"{JOBS}job/{record_key(job.task_id, '')}/", staff("view")
    assert "confirm=cancel" not in viewer.get(address).text
    assert (viewer.post(address).status_code, staff().get(address).status_code) == (403, 403)
    assert [each.state for each in find_jobs()] == ["queued"]


def test_lost_jobs_of_two_tasks_are_one_incident(local, key):
    sent = [task.delay(key, ["ok"]) for task in (tasks.play, tasks.patient, tasks.play)]
    for result in sent:
        envelope = envelope_of(local, result)
        (record,) = local.runtime.database.tracked.look_up([record_key(result.id, "")])
        lost._give_row(local.runtime, record, envelope, "The job is gone.", None)
    ada, row = Person("ada"), FailedJob.objects.get(task_id=sent[2].id)
    assert "found to be lost" in ada.open(f"{row.pk}/change/")
    assert rows.withdraw_crash(local.runtime, envelope.header().but(job=row.job_id))
    page = ada.open(f"{row.pk}/change/")
    assert ("It turned up" in page, "crashed" in page) == (True, False)
    page = ada.open("overview/")
    assert ([cause.count for cause in page.response.context["causes"]], "Lost jobs" in page) == ([2], True)
    assert "2 jobs" in ada.ask_for_incident("requeue", row)


def test_the_overview_and_health_say_since_when_jobs_go_untracked(local, key, monkeypatch):
    envelope, buffer = envelope_of(local, tasks.play.delay(key, ["ok"])), tracking.buffer_of(local.runtime)
    buffer.close()  # or the thread that the send has started could write in the test's place
    buffer.is_written_by_a_duty = True
    tracking.note_end(local.runtime, envelope, State.SUCCEEDED)

    class Down:
        def write(self, writes):
            raise OperationalError("database is locked")

    buffer.failing_since = time.time() - 2 * untracked.NOTE_EVERY
    with pytest.raises(OperationalError):
        buffer.write(Down())
    with monkeypatch.context() as another_process:
        another_process.setattr(buffer, "failing_since", None)
        assert "untracked since" in readiness.health(local.runtime, lambda _: [])["tracking"]
        assert "untracked since" in Person("ada").open("overview/")
    buffer.write(buffer.store)
    assert "tracking" not in readiness.health(local.runtime, lambda _: [])
    assert "Jobs went untracked from" in Person("ada").open("overview/")


def test_the_first_process_to_fail_gives_the_time(local):
    for note, tell in [
        (untracked.note_failing, untracked.trouble),
        (untracked.note_over, untracked.past_trouble),
    ]:
        for since in (120, 60, 180):
            note(local.runtime, since)
        assert "1970-01-01 00:01:00" in tell(local.runtime)


def test_the_command(local, key):
    def run(*words, answer=None):
        return CliRunner().invoke(retrykit, ["jobs", *words], input=answer)

    result = tasks.play.delay(key, ["ok"], order_id=4711, token="s3cret")
    (listed,) = json.loads(run("--arg", "order_id=4711", "--state", "queued", "--json").stdout)
    assert (listed["task_id"], listed["queue"], "s3cret" in listed["preview"]) == (
        result.id,
        local.queue,
        False,
    )
    assert "Sent" in run(result.id).stdout
    assert [
        run("unknown").exit_code,
        run("--cancel").exit_code,
        run(result.id, "--stop", "--yes").exit_code,
    ] == [1, 2, 1]
    run(result.id, "--cancel", answer="n\n")
    run(result.id, "--cancel", "--yes", "--dry-run")
    assert local.rows() == []
    assert run(result.id, "--cancel", answer="y\n").exit_code == 0
    assert json.loads(run(result.id, "--json").stdout)[0]["state"] == "discarded"
