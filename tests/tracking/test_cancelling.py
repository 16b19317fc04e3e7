"""Cancelling, stopping and erasing tracked jobs, on real workers."""

import pytest
from celery import chord

from celery_retrykit import erase, find_jobs, waiting_jobs
from celery_retrykit.stores.facts import Revoked
from django_retrykit.models import TrackedJob
from tests.project import tasks
from tests.support import ledger

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[("redis", "postgresql"), ("rabbitmq", "mariadb")], ids="-".join)
def site(request, make_site):
    with make_site(*request.param) as site:
        # These are cancelled before any worker runs, so no worker hears Celery's revoke.
        site.early = tasks.play.delay(f"early{site.queue}", ["ok"])
        site.body = chord([tasks.play.si(f"member{site.queue}", ["ok"])])(tasks.play.si("body", ["ok"]))
        site.scheduled = tasks.play.apply_async(("scheduled", ["ok"]), countdown=3600)
        assert [job.cancel() for job in find_jobs(state="queued")] == [True, True, True]
        site.runtime.facts.forget(Revoked(site.scheduled.id))  # as after three hours
        site.worker()
        yield site


def job_in(site, result, state):
    return site.until(lambda: next(find_jobs(state=state, task_id=result.id), None))


def test_a_worker_that_starts_later_does_not_run_a_cancelled_job(site, key):
    site.ended(tasks.play.delay(key, ["ok"]))
    site.until(lambda: site.state(site.body) == "FAILURE")
    assert ledger.count(f"early{site.queue}") == ledger.count(f"member{site.queue}") == 0
    assert site.state(site.early) == "REVOKED"
    site.until(lambda: f"{site.scheduled.id}]: dropped" in site.processes[0].log())
    assert list(waiting_jobs()) == []
    site.job(site.early.id, "discarded").requeue()
    site.until(lambda: list(find_jobs(state="succeeded", arguments={"key": f"early{site.queue}"})))
    assert (
        ledger.count(f"early{site.queue}"),
        len(list(find_jobs(arguments={"key": f"early{site.queue}"}))),
    ) == (1, 1)


def test_a_job_that_a_worker_has_fetched_is_cancelled_and_the_running_one_is_stopped(site, key):
    running = job_in(site, tasks.play.delay(key, ["gate", "ok"]), "running")
    behind = job_in(site, tasks.play.delay(f"{key}behind", ["ok"]), "queued")
    assert (running.cancel(), behind.cancel(), running.stop("ada")) == (False, True, True)
    site.ended(tasks.play.delay(f"{key}last", ["ok"]))
    site.until(lambda: list(find_jobs(state="discarded", task_id=running.task_id)))
    assert (ledger.count(key), ledger.count(f"{key}behind")) == (1, 0)


def test_a_job_that_retries_with_new_arguments_is_found_by_them(site, key):
    options = {"args": [key, {}, f"new{key}"]}
    result = tasks.retries_with.apply_async((key, options), {"foo": "old"}, countdown=3600)
    site.until(lambda: TrackedJob.objects.filter(task_id=result.id, story__contains="sent").exists())
    site.until(lambda: [job.run_now() for job in waiting_jobs() if job.task_id == result.id])
    site.until(lambda: list(find_jobs(task_id=result.id, state="succeeded")))
    assert [job.task_id for job in find_jobs(arguments={"foo": f"new{key}"})] == [result.id]


def test_an_erasure_stops_a_job_that_waits_on_the_broker(site, key):
    email = f"{key}@example.test"
    hers = tasks.play.delay(key, ["later:2s", "giveup"], email=email)
    site.until(lambda: "retry" in [event.what for job in find_jobs(task_id=hers.id) for event in job.story])
    erased = erase(email=email)
    runs = ledger.count(key)  # on a very slow machine, the wait has ended first
    site.ended(tasks.play.apply_async((f"{key}last", ["ok"]), countdown=2))
    # On RabbitMQ 4, even a short wait is parked.
    assert (erased.tracked + erased.parked + erased.rows, ledger.count(key)) == (1, runs)
    assert list(find_jobs(arguments={"email": email})) == []
    assert email not in str([(job.about, bytes(job.message)) for job in TrackedJob.objects.all()])
