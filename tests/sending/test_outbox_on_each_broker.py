"""The outbox's promise on the brokers that test_from_the_caller.py leaves out."""

import time

import pytest
from django.db import transaction

from celery_retrykit import waiting_jobs
from tests.project import sent_tasks as sent
from tests.sending.test_from_the_caller import DIES, TASKS, values
from tests.support import ledger

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["sqs", "sentinel", "cluster", "delayed"])
def site(make_site, request):
    with make_site(request.param, retrykit={"OUTBOX": True}, **TASKS) as site:
        site.is_delayed = request.param == "delayed"
        site.worker("-P", "prefork")
        yield site


def test_a_commit_sends_and_a_rollback_does_not(site, key):
    for value in ("rolled back", "committed"):
        with transaction.atomic():
            result = sent.note.delay(key, value)
            transaction.set_rollback(value == "rolled back")
    assert (site.ended(result), values(key)) == ("committed", ["committed"])


def test_a_sender_that_dies_after_its_commit(site, key):
    assert site.spawn("-c", DIES, "sent.note", key).process.wait(60) == -9, site.logs()
    site.until(lambda: ledger.read(key))


def test_a_countdown_holds_up_no_other_job(site, key):
    with transaction.atomic():
        due, later = time.time() + 4, sent.note.apply_async((key, "later"), countdown=4)
    if site.is_delayed:  # it waits in RabbitMQ
        assert later.id not in [job.task_id for job in waiting_jobs()]
    site.ended(sent.note.delay(key, "now"))
    site.ended(later)
    assert values(key) == ["now", "later"]
    assert ledger.read(key)[1]["at"] > due - 1  # Celery's delayed delivery drops the fraction of a second


def test_a_unique_job_frees_its_key(site, key):
    """On "delayed" it comes through a topic exchange, and so has another id on arrival."""
    first = sent.single.delay(key)
    site.ended(first)
    assert site.until(lambda: sent.single.delay(key).id != first.id)
