"""With the `retrykit` fixture, a project's tests see the rows and the sends that production would make."""

import pytest
from django.db import transaction
from django.test import override_settings

from celery_retrykit.testing import run_task
from django_retrykit.models import FailedJob
from tests.project import plain_tasks as plain
from tests.project import sent_tasks as sent
from tests.support import ledger

PROTECT = {"PROTECT": True}


@pytest.mark.parametrize(
    "run", [lambda task, *args: task.delay(*args), lambda task, *args: task.apply(args), None]
)
def test_a_protected_task_that_fails_gets_its_row(make_site, retrykit, key, run):
    with make_site("memory://", retrykit=PROTECT, conf={"task_always_eager": True}):
        (run or retrykit.run)(plain.retrying, key, ["fail"] * 3)
        row = FailedJob.objects.get()
        assert (row.task_name, row.reason, row.attempts, ledger.count(key)) == (
            "shop.retrying",
            "exhausted",
            3,
            3,
        )


def test_without_the_fixture_eager_mode_leaves_it_to_celery(make_site, key):
    with make_site("memory://", retrykit=PROTECT, conf={"task_always_eager": True}):
        assert plain.retrying.delay(key, ["fail"] * 3).failed()
        assert run_task(plain.retrying, f"{key}2", ["fail"] * 3).outcome == "failed"
        assert (FailedJob.objects.count(), ledger.count(key)) == (0, 3)


def test_what_is_sent_through_the_outbox_can_be_asserted_and_run(make_site, retrykit, key):
    with make_site("memory://", retrykit=PROTECT | {"OUTBOX": True}), transaction.atomic():
        first, second = sent.note.delay(key, value=7), plain.retrying.delay(f"{key}2", ["fail"] * 3)
        assert [(job.task_name, job.task_id, job.args, job.kwargs) for job in retrykit.sent] == [
            ("sent.note", first.id, [key], {"value": 7}),
            ("shop.retrying", second.id, [f"{key}2", ["fail"] * 3], {}),
        ]
        assert ledger.count(key) == 0
        assert [(run.outcome, run.result) for run in retrykit.run_sent()] == [
            ("succeeded", 7),
            ("failed", None),
        ]
        assert (retrykit.sent, FailedJob.objects.get().task_id) == ([], second.id)
        with override_settings(RETRYKIT={"OUTBOX": True}):
            sent.note.delay(key, 8)
            assert [run.result for run in retrykit.run_sent()] == [8]
