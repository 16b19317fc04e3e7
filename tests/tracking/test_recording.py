"""A job's record follows it from its send to its end, on real workers."""

import pytest

from celery_retrykit import pause, resume, waiting_jobs
from celery_retrykit.jobs.updates import story_from
from django_retrykit.models import TrackedJob
from tests.project import plain_tasks as plain
from tests.project import tasks
from tests.support import ledger

pytestmark = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[("redis", "postgresql"), ("rabbitmq", "mariadb"), ("redis", "sqlite")],
    ids="-".join,
)
def site(request, make_site):
    settings = {"PROTECT": True, "TRACK_EXCEPT": ["patient"]}
    with make_site(*request.param, retrykit=settings, include=["tests.project.plain_tasks"]) as site:
        site.worker(concurrency=2)
        yield site


def story(result):
    return [event.what for event in story_from(TrackedJob.objects.get(task_id=result.id).story)]


def test_a_job_through_each_state(site, key, reaches):
    pause("play")
    site.until(lambda: tasks.play.delay(f"{key}probe", ["ok"]) and list(waiting_jobs()))
    result = tasks.play.delay(key, ["later:1h", "gate"], order_id=4711, token="s3cret")
    reaches(site, result, "held")
    resume("play", rate=100)
    assert site.runtime.codec.load(reaches(site, result, "waiting").message).attempt == 2
    next(job for job in waiting_jobs() if job.task_id == result.id).run_now()
    reaches(site, result, "running")
    ledger.write(f"{key}.open")
    assert reaches(site, result, "succeeded").message == b""
    site.until(
        lambda: story(result) == ["sent", "pause", "started", "retry", "scheduled", "started", "succeeded"]
    )
    about = TrackedJob.objects.get(task_id=result.id).about
    assert ("4711" in about, "s3cret" in about) == (True, False)


def test_a_job_that_gives_up_and_is_requeued(site, key, reaches):
    result = tasks.play.delay(key, ["giveup", "ok"])
    reaches(site, result, "failed")
    site.job(result.id).requeue()
    reaches(site, result, "succeeded")


def test_jobs_that_are_discarded_cancelled_or_revoked(site, key, reaches):
    reaches(site, tasks.play.delay(key, ["discard"]), "discarded")
    later = tasks.play.apply_async((f"{key}later", ["ok"]), countdown=3600)
    reaches(site, later, "waiting")
    later.revoke()
    reaches(site, later, "discarded")


def test_a_plain_task_a_chain_and_a_sender_without_retrykit(site, key, reaches):
    last = (plain.mail.si(f"{key}a", ["ok"]) | tasks.play.si(f"{key}b", ["ok"])).delay()
    reaches(site, last.parent, "succeeded")
    reaches(site, last, "succeeded")
    site.until(lambda: TrackedJob.objects.get(task_id=last.id).parent_id == last.parent.id)
    with site.app.producer_or_acquire() as producer:
        message = site.app.amqp.create_task_message(key, "play", (key, ["ok"]), {"order_id": 7})
        site.app.amqp.send_task_message(producer, "play", message)
    reaches(site, site.app.AsyncResult(key), "succeeded")
    assert "order_id" in TrackedJob.objects.get(task_id=key).about
    assert "retrykit_sequence" not in str(ledger.read(f"{key}b")[0]["headers"])


def test_a_task_can_be_left_out(site, key, reaches):
    left_out = tasks.patient.delay(key, ["ok"])
    site.ended(left_out)
    reaches(site, tasks.play.delay(f"{key}2", ["ok"]), "succeeded")
    assert not TrackedJob.objects.filter(task_id=left_out.id).exists()


def test_a_message_that_is_rejected_and_requeued_is_still_tracked(site, key, reaches):
    result = plain.late.delay(key, ["reject", "gate"])
    site.until(lambda: ledger.count(key) == 2)
    assert reaches(site, result, "running").message
    ledger.write(f"{key}.open")
    reaches(site, result, "succeeded")
