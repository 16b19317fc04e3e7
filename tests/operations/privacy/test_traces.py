"""An erasure follows the erased jobs: what was copied from them goes, and nobody else's record changes."""

import json

import pytest

from celery_retrykit import breakers, erase, force_breaker, pause, resume
from celery_retrykit.messages.compose import compose
from celery_retrykit.operations import activity
from celery_retrykit.operations.privacy import scrubbing
from celery_retrykit.operations.requeue import batches
from celery_retrykit.stores.control_cache import Pause
from celery_retrykit.stores.failures import RowFilter
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import park
from django_retrykit.models import FailedJob, Incident
from tests.cli.test_commands import run
from tests.operations.privacy.conftest import EMAIL, NEW
from tests.project.private_tasks import POLICY, bill, ship, sync
from tests.support.dumps import places
from tests.support.people import Person

TASKS = ["tests.project.tasks", "tests.project.private_tasks"]
BREAKERS = {
    "TASKS": {
        "bill": POLICY | {"breaker": {"key": "email"}},
        "sync": {"max_attempts": 1, "breaker": {"key": "partner_id"}},
    }
}
BOB = "bob@example.test"


def requeue(site, *task_ids):
    """A batch that has stopped at its last job's error."""
    rows = list(site.runtime.failures.find(RowFilter(ids=task_ids)))
    title = batches.title_for((row.task_name, row.exception_type, row.part) for row in rows)
    batch, _ = batches.start(site.runtime, [(row.job_id, 0) for row in rows], 1, "ada", title)
    site.runtime.batches.count_report(batch.id, "failed", f"OSError: {rows[0].exception_message}")
    batch.cancel()
    return batch.id


def records(site):
    runtime = site.runtime
    return {
        *((each.id, each.title, each.last_error) for each in runtime.batches.latest(100)),
        *((each.at, each.subject, each.detail) for each in activity.latest(runtime, None, 100)),
        *((each.id, each.key) for each in breakers()),
        *(Incident.objects.values_list("pk", "exception_message") if runtime.database else ()),
    }


@pytest.fixture(params=[("sqlite", []), ("sqlite", [NEW]), (None, [])], ids=["table", "encrypted", "redis"])
def site(request, make_site):
    database, keys = request.param
    with make_site("redis", database, tasks=TASKS, retrykit=BREAKERS | {"ENCRYPTION_KEYS": keys}) as site:
        yield site


@pytest.mark.slow
def test_her_label_and_her_breakers_key_go_with_her_jobs(make_site):
    with make_site(tasks=TASKS, retrykit=BREAKERS) as site:
        worker = site.worker()
        site.row((hers := bill.apply_async((12, EMAIL), task_id=f"bill-{EMAIL}")).id)
        site.until(Incident.objects.exists)
        site.row((his := bill.delay(13, BOB)).id)
        worker.stop()
        requeue(site, hers.id)
        both = requeue(site, hers.id, his.id)
        force_breaker("bill", "closed", EMAIL)
        pause("bil*", key=EMAIL, reason=f"{EMAIL.upper()} has asked")
        resume("bil*", key=EMAIL)
        site.runtime.controls.delete(*site.runtime.controls.all(Pause))
        Person("ada").ask("discard", FailedJob.objects.filter(task_id=hers.id)).send()

        dry = erase(customer_id=12, dry_run=True)
        assert {quote.partition(":")[0] for quote in dry.quotes if "planted" in quote} == {
            *("Activity", "Batches", "Breakers", "Incidents", "The admin's log")
        }
        erased = erase(customer_id=12)
        assert (erased.texts, erased.quotes, places(site, "planted")) == (len(dry.quotes), [], [])
        assert BOB in site.runtime.batches.get(both).title
        assert {status.key for status in breakers()} == {BOB, "(erased)"}


def test_partner_12_and_order_12_are_not_customer_12(site):
    sync.apply((12,), task_id="sync-12")
    ship.apply((12, 13, "globex"), task_id="order-12")
    requeue(site, "sync-12"), requeue(site, "order-12")
    force_breaker("sync", "open", 12)
    pause("sync", key=12, reason="Partner 12 is down")
    pause("ship", key="order_id=12")
    theirs = records(site)

    ship.apply((7, 12, "globex"), task_id="customer-12")
    bill.apply((12, EMAIL), task_id="bill")
    shared = requeue(site, "customer-12")
    requeue(site, "bill")
    erased = erase(customer_id=12)
    assert (erased.rows, erased.pauses, theirs - records(site)) == (2, [], set())
    assert site.runtime.batches.get(shared).title == "OSError in ship, for globex"
    assert [found for found in records(site) if "planted" in str(found)] == []
    assert {row.task_id for row in site.rows()} == {"sync-12", "order-12", "(erased)", "bill"}


def test_a_key_that_a_waiting_job_of_someone_else_has_stays(site):
    ship.apply((7, 12, "globex"), task_id="hers")
    batch = requeue(site, "hers")
    park(site.runtime, site.runtime.parking[0], compose(ship, "his", (8, 13, "globex"), {}), Wait(2**32))
    assert erase(customer_id=12).rows == 1
    assert site.runtime.batches.get(batch).title.endswith("for globex")


def test_an_erasure_that_was_interrupted_can_be_finished(local, monkeypatch):
    bill.apply((12, EMAIL), task_id="hers")
    requeue(local, "hers")
    with monkeypatch.context() as patch:
        patch.setattr(scrubbing, "_batches", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            erase(customer_id=12)
    assert (erase(customer_id=12).rows, places(local, "planted")) == (1, [])


@pytest.mark.parametrize("typed", [f"email='{EMAIL}'", f'email = "{EMAIL}"', f"email=\u2018{EMAIL}\u2019"])
def test_the_dry_run_takes_quotes_and_shows_texts_pauses_and_what_it_may_miss(local, typed):
    bill.apply((12, EMAIL), task_id="hers")
    requeue(local, "hers")
    pause("bill", key=EMAIL)
    pause("*", key="customer_id=12")
    pause("bill", key=BOB)
    for said in (Person("ada").post("erase/", argument=typed), run("erase", "--arg", typed, "--dry-run")[1]):
        expected = ["1 row", f"Batches: OSError in bill, for {EMAIL}", "waits on the broker", "may be missed"]
        expected += [f"The pause of bill[{EMAIL}] stays", "The pause of *[customer_id=12] stays"]
        assert ([words for words in expected if words not in said], BOB in said) == ([], False)
    assert len(json.loads(run("erase", "--arg", typed, "--yes", "--json")[1])["pauses"]) == 2
