"""Paced requeues on real workers, against a partner that takes 20 requests a second."""

import json
from datetime import datetime

import pytest

from celery_retrykit.operations.requeue.batches import RequeueBatch
from django_retrykit.models import FailedJob
from example_project.partners import Partners
from tests.cli.test_commands import run
from tests.support import incident

pytestmark = pytest.mark.slow


@pytest.fixture
def partners():
    with Partners() as server:
        yield server


def test_from_the_overview_to_all_delivered(make_site, partners, tmp_path):
    options = {"retrykit": {"MAIL_ADMINS": True}, "mail_folder": str(tmp_path), "include": incident.INCLUDE}
    with make_site("redis", "postgresql", **options) as site:
        incident.handle_in_the_browser(site, partners, 70)

        def mail():
            return "".join(path.read_text() for path in tmp_path.iterdir())

        # It waits behind its incident's first alert, which may itself wait for a minute.
        site.until(lambda: "Incident cleared: webhook" in mail(), 90)
        assert "Incident opened: webhook" in mail()
        assert incident.TOKEN not in mail()


@pytest.mark.parametrize("database", ["mariadb", None], ids=["table", "redis"])
def test_a_requeue_pauses_while_the_cause_is_there_and_keeps_its_rate_once_it_is_gone(
    make_site, partners, database
):
    with make_site("redis", database, include=["tests.project.webhook_task"]) as site:
        workers = [site.worker(concurrency=2) for _ in range(2)]
        incident.stage(site, partners, 80, bad=0)
        batch = RequeueBatch(
            site.runtime, json.loads(run("requeue", "--all", "--rate", "16", "--json")[1])["batch"]
        )
        site.until(lambda: batch.load().status == "paused" and batch.receipt().waiting == 0)
        assert (
            "5 of the first 5 jobs keep failing: urllib.error.HTTPError: HTTP Error 503" in batch.load().note
        )
        assert (batch.receipt().failed_again, batch.receipt().not_sent) == ({"urllib.error.HTTPError": 5}, 75)

        partners.down.clear()
        assert run("batches", batch.id, "resume")[0] == 0
        site.until(lambda: batch.load().sent > 50)
        workers[0].stop()  # the batch outlives a restart
        site.until(lambda: batch.load().status == "done" and batch.receipt().succeeded == 75)
        sent = [event["at"] for row in site.rows() for event in row.history if event["event"] == "requeued"]
        assert incident.busiest_second(datetime.fromisoformat(at).timestamp() for at in sent) <= 20
        assert run("batches", batch.id, "pause")[0] == 1
        assert batch.id in run("batches")[1]


def test_flood(make_site, partners, monkeypatch):
    monkeypatch.setattr("example_project.partners.REQUESTS_A_SECOND", 3)  # which even a busy machine exceeds
    with make_site("redis", "postgresql", include=incident.INCLUDE) as site:
        site.worker(concurrency=4)
        incident.stage(site, partners, 80, bad=0)
        partners.down.clear()
        requeued = FailedJob.objects.all().requeue(rate=40)
        site.until(lambda: requeued.batch.load().pace < 40)
        monkeypatch.undo()
        site.until(lambda: requeued.batch.receipt().succeeded == requeued == 80, 90)
