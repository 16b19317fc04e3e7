"""Two people, stale pages and outages, with two real workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from celery_retrykit import waiting_jobs
from celery_retrykit.operations import trends
from celery_retrykit.operations.requeue.batches import RequeueBatch
from django_retrykit.models import FailedJob
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.people import Person

pytestmark = pytest.mark.slow


def options_for(broker):
    return {"retrykit": {"PARKING": "database"} if broker == "rabbitmq" else {}}


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def site(request, make_site):
    with make_site(request.param, "postgresql", **options_for(request.param)) as site:
        for worker in [site.worker(wait=False) for _ in range(2)]:
            worker.wait_for("ready")
        yield site


@pytest.fixture
def people(site):
    return Person("ada"), Person("bob")


def failed(site, key, *then, count=1, **options):
    """Rows with a cause of their own, whose jobs follow this script once they are requeued."""
    cause = "".join(chr(ord("g") + int(digit, 16)) for digit in key)
    results = [
        tasks.by_settings.apply_async((f"{key}{n}", [f"fail:{cause}", *then]), retries=15, **options)
        for n in range(count)
    ]
    return [site.job(result.id) for result in results]


def batch_of(site, page):
    return RequeueBatch(site.runtime, page.address.split("/")[-2])


def parked(site, result):
    return site.until(lambda: next((job for job in waiting_jobs() if job.task_id == result.id), None))


@pytest.mark.parametrize("query", ["", "?status__exact=failed"])
def test_a_discard_that_was_open_before_a_requeue(site, people, key, query):
    (ada, bob), (job,) = people, failed(site, key, "gate")
    stale = bob.ask("discard", [job], query)
    assert "1 job requeued." in ada.ask("requeue", [job]).send()
    answer = stale.send()
    assert ("1 job skipped: requeued by ada." in answer, answer.address.endswith(f"/{query}")) == (True, True)
    ledger.write(f"{key}0.open")
    site.row(job.task_id, "resolved")


@pytest.mark.parametrize(("then", "outcome"), [("gate", "succeeded"), ("gate+fail", "failed")])
def test_a_discard_during_a_run(site, people, key, then, outcome):
    (ada, _), (job,) = people, failed(site, key, then)
    job.requeue()
    site.until(lambda: ledger.count(f"{key}0") == 2)
    assert "A run is under way for 1 job" in ada.ask("discard", [job]).send()
    ledger.write(f"{key}0.open")
    site.until(lambda: f"The run that was under way {outcome}" in ada.open(f"{job.pk}/change/"))
    site.ended(site.app.AsyncResult(job.task_id))
    assert (site.row(job.task_id, "discarded").running_since, ledger.count(f"{key}0")) == (None, 2)


def test_a_discard_stops_a_job_on_the_broker_and_one_that_is_parked(site, people, key):
    ada, _ = people
    (waits,), (queued,) = failed(site, f"a{key}", "later:1h"), failed(site, f"b{key}", "ok")
    waits.requeue()
    parked(site, site.app.AsyncResult(waits.task_id))
    blockers = [tasks.play.delay(f"{key}-{n}", [f"gate:{key}"]) for n in range(40)]
    site.until(lambda: sum(ledger.count(f"{key}-{n}") for n in range(40)) == 2)
    queued.requeue()
    answer = ada.ask("discard", [waits, queued]).send()
    assert ("2 jobs discarded." in answer, "under way" in answer) == (True, False)
    assert waits.task_id not in [job.task_id for job in waiting_jobs()]
    ledger.write(f"{key}.open")
    for job in (waits, queued):
        site.until(lambda job=job: site.state(site.app.AsyncResult(job.task_id)) == "REVOKED")
    assert (ledger.count(f"b{key}0"), site.ended(blockers[-1])) == (1, "done")
    assert "Stopped before it could run" in ada.open(f"{queued.pk}/change/")


def test_a_double_click_and_a_second_person_make_one_batch(site, people, key):
    (ada, bob), jobs = people, failed(site, key, f"gate:{key}", count=8)
    own, stale = (person.ask_for_incident("requeue", jobs[0]) for person in people)

    def click(page):
        try:
            return page.send()
        finally:
            connection.close()

    twin = ada.open(own.response.context["own_address"])
    twin.response = own.response
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(click, [own, twin])
    late = stale.send()
    assert first.address == second.address == late.address
    assert ("skipped" in first, "skipped" in second, "skipped" in late) == (False, False, True)
    batch = batch_of(site, first)
    site.until(lambda: batch.receipt().waiting == 5)
    assert "3 jobs are in a requeue that ada started" in bob.ask_for_incident("requeue", jobs[0])
    assert bob.open(fingerprint=jobs[0].fingerprint).text.count("In a requeue") == 3
    ledger.write(f"{key}.open")
    site.until(lambda: batch.receipt().succeeded == 8)
    assert {ledger.count(f"{key}{n}") for n in range(8)} == {2}


def test_a_receipt_has_only_its_own_sends_and_stays(site, people, key):
    (ada, bob), jobs = people, failed(site, key, "giveup", "ok", count=8)
    page = ada.ask_for_incident("requeue", jobs[0]).send()
    batch = batch_of(site, page)
    site.until(lambda: batch.load().status == "paused" and batch.receipt().waiting == 0)
    stale = bob.open(page.address)
    ada.open(page.address).send("rk-steer", action="cancel")
    assert "Nothing changed: the requeue is cancelled; it was last cancelled by ada" in stale.send(
        "rk-steer", action="resume"
    )
    before = batch.receipt()
    assert (sum(before.failed_again.values()), before.not_sent) == (5, 3)
    assert FailedJob.objects.filter(pk__in=[job.pk for job in jobs]).requeue() == 8
    site.until(
        lambda: FailedJob.objects.filter(pk__in=[job.pk for job in jobs], status="resolved").count() == 5
    )
    assert (batch.receipt(), "5 of 8 sent" in ada.open(page.address)) == (before, True)
    again = ada.open(page.address).follow("outcomes.GiveUp").listed
    assert sorted(again) == sorted(job.task_id for job in sorted(jobs, key=lambda job: job.pk)[:5])


def test_an_incident_is_discarded_as_a_batch_sends_it(site, people, key):
    (ada, bob), jobs = people, failed(site, key, f"gate:{key}", count=8)
    batch = batch_of(site, ada.ask_for_incident("requeue", jobs[0]).send())
    site.until(lambda: batch.receipt().waiting == 5)
    question = bob.ask_for_incident("discard", jobs[0])
    answer = question.send()
    assert ("Discard 3 jobs?" in question, "5 jobs like these are out" in question) == (True, True)
    assert ("3 jobs discarded." in answer, "5 jobs like these are out" in answer) == (True, True)
    assert batch.load().status == "done"
    ledger.write(f"{key}.open")
    site.until(lambda: batch.receipt().succeeded == 5)


def test_two_people_press_run_now(site, people, key):
    (ada, bob), result = people, tasks.play.delay(key, ["later:1h", "later:1h", "giveup"])
    address = f"waiting/job/{parked(site, result).key}/"
    own, stale = ada.open(address), bob.open(address)
    assert "1 job due now" in own.send(action="run")
    site.until(lambda: ledger.count(key) == 2 and "Attempt 2 failed" in ada.open(address))
    assert "1 job skipped: already made due by ada." in stale.send(action="run")
    assert ("1 job due now" in own.send(action="run"), ledger.count(key)) == (True, 2)  # her double click
    bob.open(address).send(action="run")
    timeline = ada.open(f"{site.job(result.id).pk}/change/")
    for words in ("Made due by ada", "Made due by bob", "(1 h was planned)"):
        assert words in timeline
    assert "Waited 1 h" not in timeline


def test_a_cancelled_job_leaves_a_row_and_comes_back(site, people, key):
    (ada, bob), result = people, tasks.play.apply_async((key, ["later:1h", "ok"]), {"order_id": key[:9]})
    job = parked(site, result)
    stale = bob.open(f"waiting/job/{job.key}/")
    assert "1 job cancelled" in ada.open("waiting/", q=f"order_id={key[:9]}").follow("cancel").send(
        action="cancel"
    )
    assert "1 job skipped: already cancelled by ada." in stale.send(action="cancel")
    row = FailedJob.objects.with_argument(order_id=key[:9]).get()
    assert (row.status, row.reason, "Cancelled by ada" in bob.open(f"{row.pk}/change/")) == (
        "discarded",
        "cancelled",
        True,
    )
    assert f"ada cancelled play[{result.id}]" in bob.open("activity/")
    site.until(lambda: site.state(result) == "REVOKED")
    assert "1 job requeued." in bob.ask("requeue", [row]).send()
    site.row(result.id, "resolved")


def test_trends(site, people, key):
    def counts():
        return trends.by_task(site.runtime, trends.first_hour(7200)).get("dropping")

    for number, script in enumerate(
        [["ok"], ["fail", "ok"], ["fail", "snooze:10ms", "fail", "ok"], ["fail"]]
    ):
        tasks.dropping.delay(f"{key}{number}", script)
    site.until(lambda: counts() == trends.Counts(retries=5, give_ups=1, by_attempt={2: 1, 3: 1}))
    assert "dropping 5 1 2 1 at 2, 1 at 3" in people[0].open("trends/", task="dropping", span="month")
    assert "1 at 2, 1 at 3" in run("report", "--since", "7d", "--task", "drop*")[1]
    assert run("report", "--since", "31d") == (1, "Trends are kept for 30 days.")


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_batch_waits_out_the_broker(make_site, key, broker):
    with {"redis": servers.Redis, "rabbitmq": servers.RabbitMQ}[broker]() as server:
        with make_site(server.url, "postgresql", **options_for(broker)) as site:
            for worker in [site.worker(wait=False) for _ in range(2)]:
                worker.wait_for("ready")
            ada, jobs = Person("ada"), failed(site, key, "ok", count=12)
            server.stop()
            question = ada.ask_for_incident("requeue", jobs[0])
            page = question.send()
            batch = batch_of(site, page)
            site.until(lambda: f":{server.port}" in batch.load().note)
            page = ada.open(page.address)
            for words in ("0 of 12 sent", "Waiting", "goes on by itself"):
                assert words in page
            assert ("takes no message" in question, "worker" in page, batch.load().stalled_since) == (
                True,
                False,
                None,
            )
            server.start()
            site.until(lambda: batch.receipt().succeeded == 12, 90)
