import json

import pytest

from celery_retrykit import PolicyError, breakers, pause, waiting_jobs
from celery_retrykit.diagnosis.doctor import examine
from celery_retrykit.operations.privacy import rotation
from celery_retrykit.operations.requeue.actions import Requeuer
from celery_retrykit.settings import get_settings
from celery_retrykit.waiting.cancelling import revoke
from celery_retrykit.waiting.dispatcher import dispatch_due
from django_retrykit.models import FailedJob
from tests.admin.test_search import wait
from tests.cli.test_commands import ids, run
from tests.operations.privacy.conftest import EMAIL, NEW, OLD, beside
from tests.project.private_tasks import guarded_mail, mail
from tests.support import ledger
from tests.support.dumps import places
from tests.support.people import Person


@pytest.mark.slow
def test_no_dump_has_the_value_and_all_works_as_before(private, key):
    with private(ENCRYPTION_KEYS=[NEW]) as site:
        site.worker()
        task = guarded_mail
        ledger.write(f"{key}0.open")
        assert site.ended(task.delay(f"{key}0", EMAIL)) == EMAIL
        later = mail.delay(f"{key}1", EMAIL, "1h")
        failed = mail.apply_async((key, EMAIL), headers={"to": EMAIL})
        task.delay(f"{key}2", EMAIL)
        row = site.row(failed.id)
        site.until(lambda: len(site.rows()) + len(list(waiting_jobs())) == 3)
        pause("nothing", key=EMAIL, reason=f"{EMAIL} asked")
        assert (row.exception_message, row.part) == (f"No mailbox for {EMAIL}", EMAIL)
        assert failed.id in ids("--arg", f"email={EMAIL.upper()}")
        assert later.id in run("waiting", "--arg", f"email={EMAIL}")[1]
        if site.runtime.redis:
            assert [status.key for status in breakers()] == [EMAIL]
        if site.config["database"]:
            ada = Person("ada")
            assert (failed.id in ada.open(q=EMAIL).listed, failed.id in ada.open(q="mailbox").listed) == (
                True,
                True,
            )
            assert EMAIL in ada.open("incidents/")
        assert places(site, "planted") == []

        ledger.write(f"{key}.open")
        assert run("requeue", failed.id, "--rate", "5")[0] == 0
        site.row(failed.id, "resolved")
        assert (ledger.read(key)[-1]["state"], places(site, "planted")) == ({"seen": EMAIL}, [])


@pytest.fixture(params=["sqlite", None], ids=["tables", "redis"])
def site(request, make_site, key):
    """With a row and a parked job, in clear."""
    with make_site(
        "redis", request.param, retrykit={"PARKING": "database" if request.param else "redis"}
    ) as site:
        mail.apply((key, EMAIL), task_id="failed")
        wait(site, "parked", email=EMAIL)
        yield site


def test_rotation_takes_plain_jobs_too_and_can_be_interrupted(site):
    assert places(site, "planted")
    assert "ENCRYPTION_KEYS" in run("rotate-keys")[1]
    with beside(site, ENCRYPTION_KEYS=[OLD]) as first:
        assert ids("--arg", f"email={EMAIL}") == ["failed"]
        assert "2 jobs would be encrypted" in run("rotate-keys", "--dry-run")[1]
        assert next(rotation.rotate(first.runtime)) == rotation.DONE
        assert run("rotate-keys") == (0, "1 job encrypted anew, and 1 needed nothing.\n")
        assert places(site, "planted") == []
    with beside(site, ENCRYPTION_KEYS=[NEW, OLD]):
        assert ids("--arg", f"email={EMAIL}") == ["failed"]
        assert json.loads(run("rotate-keys", "--json")[1])["encrypted"] == 2
    with beside(site, ENCRYPTION_KEYS=[NEW]):
        assert (ids("--arg", f"email={EMAIL}"), "sealed:" in run("show", "failed")[1]) == (["failed"], False)
        assert f"No mailbox for {EMAIL}" in run("show", "failed")[1]
        assert "parked" in run("waiting", "--arg", f"email={EMAIL}")[1]


@pytest.mark.parametrize("keys", [[], [NEW]], ids=["missing", "wrong"])
@pytest.mark.long
def test_a_process_without_the_key_says_so_and_loses_nothing(site, keys):
    with beside(site, ENCRYPTION_KEYS=[OLD]):
        run("rotate-keys")
    with beside(site, ENCRYPTION_KEYS=keys) as lacking:
        assert any("not in ENCRYPTION_KEYS" in finding.problem for finding in examine(lacking.app))
        assert "ENCRYPTION_KEYS" in run("show", "failed")[1]
        assert "ENCRYPTION_KEYS" in run("requeue", "failed")[1]
        assert run("rotate-keys")[0] == 1
        assert "2 jobs could not be checked" in run("erase", "--arg", f"email={EMAIL}", "--yes")[1]
        assert next(waiting_jobs()).run_now()
        dispatch_due(lacking.runtime, lacking.runtime.parking[0])
        if site.config["database"]:
            assert "ENCRYPTION_KEYS" in Person("ada").open(f"{FailedJob.objects.get().pk}/change/")
    with beside(site, ENCRYPTION_KEYS=[OLD]) as having:
        (row,) = having.rows()
        assert (row.exception_message, [job.task_id for job in waiting_jobs()]) == (
            f"No mailbox for {EMAIL}",
            ["parked"],
        )
        assert row.status == "requeued" or Requeuer(having.runtime).requeue(row.job_id, row.generation)


@pytest.mark.parametrize("keys", [["short"], [7], [NEW, None]])
def test_a_bad_key_is_named_but_not_shown(local, keys):
    with pytest.raises(PolicyError, match="ENCRYPTION_KEYS") as raised, beside(local, ENCRYPTION_KEYS=keys):
        get_settings()
    assert (NEW in str(raised.value), "short" in str(raised.value)) == (False, False)


def test_a_revoke_that_is_heard_without_the_key_is_left_to_a_process_that_has_it(site):
    with beside(site, ENCRYPTION_KEYS=[OLD]):
        run("rotate-keys")
    revoke(site.runtime, ["parked"])
    assert [job.task_id for job in site.runtime.parking[0].lease(1, 10)] == ["parked"]
