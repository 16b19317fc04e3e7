import pytest
from celery import chord

from celery_retrykit import RequeueError, erase, force_breaker, pause, waiting_jobs
from celery_retrykit.messages.compose import compose
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import park
from django_retrykit.models import FailedJob
from tests.admin.conftest import staff  # noqa: F401
from tests.admin.test_search import wait
from tests.cli.test_commands import ids, run
from tests.operations.privacy.conftest import EMAIL, NEW, beside
from tests.project import tasks
from tests.project.private_tasks import mail
from tests.support import ledger
from tests.support.dumps import places
from tests.support.people import JOBS, Person


@pytest.mark.slow
def test_nothing_is_left_and_a_duplicate_brings_nothing_back(private, key):
    with private() as site:
        worker = site.worker()
        theirs, other = mail.delay(key, EMAIL), mail.delay(f"{key}2", "bob@example.test")
        later = mail.delay(f"{key}1", EMAIL, "1h")
        copy = site.runtime.codec.load(site.runtime.failures.message(site.row(theirs.id).job_id))
        site.row(other.id)
        assert run("requeue", "--arg", f"email={EMAIL}", "--rate", "5")[0] == 0
        site.row(theirs.id, generation=1)
        site.until(lambda: [job.task_id for job in waiting_jobs()] == [later.id])
        if site.runtime.redis:
            force_breaker("guarded_mail", "open", EMAIL)
        code, said = run("erase", "--arg", f"email={EMAIL}", "--dry-run")
        assert (code, said.startswith("1 row, 1 parked job and"), bool(places(site, "planted"))) == (
            0,
            True,
            True,
        )

        assert run("erase", "--arg", f" Email = {EMAIL}", "--yes")[0] == 0
        assert (places(site, "planted"), list(waiting_jobs())) == ([], [])
        assert site.row(other.id).exception_message == "No mailbox for bob@example.test"
        site.until(lambda: site.state(later) == "REVOKED")
        assert ("erased" in run("activity")[1], run("requeue", theirs.id)[0]) == (True, 1)

        worker.stop()
        site.runtime.publisher.publish(copy)
        mail.apply_async((f"{key}1", EMAIL, "1h"), task_id=later.id)
        site.worker()
        site.row(mail.delay(f"{key}3", "eve@example.test").id)
        site.until(lambda: not list(waiting_jobs()))
        assert places(site, "planted") == []


@pytest.mark.slow
def test_a_job_that_runs_meanwhile_leaves_no_row(make_site, key):
    with make_site() as site:
        site.worker()
        result = tasks.play.delay(key, ["giveup", "gate+giveup"], email=EMAIL)
        site.job(result.id).requeue()
        site.until(lambda: ledger.count(key) == 2)
        assert erase(email=EMAIL).rows == 1
        ledger.write(f"{key}.open")
        assert site.ended(tasks.plain.delay(1)) == 1
        assert (places(site, "planted"), site.row(result.id, "discarded").reason) == ([], "erased")


@pytest.mark.parametrize("keys", [[], [NEW]], ids=["plain", "encrypted"])
def test_what_the_index_lacks_is_found_too(local, key, keys):
    """A secret, a value past the index's limits, and a parked job that no worker has indexed."""
    with beside(local, ENCRYPTION_KEYS=keys) as site:
        tasks.play.apply((key, ["giveup"]), {"api_token": "t0ken"})
        tasks.play.apply((key, ["giveup"]), {"rows": [{"id": n} for n in range(3000)]})
        tasks.play.apply((key, ["giveup"]), {"customer_id": 70})
        envelope = compose(tasks.play, "parked", (key, ["ok"]), {"customer_id": 7})
        park(site.runtime, site.runtime.parking[0], envelope, Wait(2**32))
        assert [erase(api_token="t0ken").rows, erase(id=2999).rows] == [1, 1]
        erased = erase(customer_id=7)
        assert (erased.rows, erased.parked, len(ids())) == (0, 1, 1)


@pytest.mark.parametrize("arguments", [{}, {"id": None}, {"id": " "}, {"id": [1, 2]}])
def test_bad_input_changes_nothing(local, key, arguments):
    mail.apply((key, EMAIL))
    with pytest.raises(RequeueError):
        erase(arguments)
    assert (run("erase", "--arg", "email", "--yes")[0], run("erase", "--yes")[0], len(ids())) == (2, 2, 1)


def test_the_page_needs_its_permission_and_a_dry_run(local, key, staff):  # noqa: F811
    mail.apply((key, EMAIL))
    pause("step", reason=f"{EMAIL} asked")
    typed = f"email={EMAIL}"
    assert staff("view", "requeue", "discard").post(f"{JOBS}erase/", {"argument": typed}).status_code == 403
    ada = Person("ada")
    ada.ask("discard", FailedJob.objects.all()).send()
    assert "NAME=VALUE" in ada.post("erase/", argument="nonsense")
    dry = ada.post("erase/", argument=typed, erase="")
    assert ("1 row, 0 parked jobs and" in dry, FailedJob.objects.get().reason) == (True, "exhausted")
    assert "would be erased" in dry.send("rk-erase", argument="email=other", erase="")
    assert "erased." in dry.send("rk-erase", erase="")
    assert "Nothing of that is left" in dry.send("rk-erase", erase="")
    assert (places(local, "planted"), "ada" in ada.open(f"{FailedJob.objects.get().pk}/change/")) == (
        [],
        True,
    )


def test_a_name_that_is_added_to_redact_covers_older_jobs(local, key):
    mail.apply((key, EMAIL), task_id="failed")
    wait(local, "parked", email=EMAIL)
    with beside(local, REDACT=["email"]):
        ada = Person("ada")
        pages = ["", "overview/", "incidents/", "waiting/", f"{FailedJob.objects.get().pk}/change/"]
        assert [page for page in pages if "planted" in ada.open(page)] == []
        assert ada.open(q=f"email={EMAIL}").listed == []
        commands = [["list"], ["list", "--json"], ["show", "failed"], ["waiting"], ["export"]]
        assert [words for words in commands if "planted" in run(*words)[1]] == []


def test_another_job_with_the_same_task_id_is_kept(local, key):
    mail.apply((key, EMAIL), task_id="nightly")
    erase(email=EMAIL)
    mail.apply((key, "bob@example.test"), task_id="nightly")
    wait(local, "nightly", email="bob@example.test")
    assert (ids(), [job.task_id for job in waiting_jobs()]) == (["nightly"], ["nightly"])


def test_a_job_that_was_edited_to_someone_else_only_loses_its_past(local, key):
    tasks.play.apply((key, [f"fail:No mailbox for {EMAIL}"]), {"email": EMAIL})
    FailedJob.objects.get().requeue(args=[key, ["ok"]], kwargs={"email": "bob@example.test"})
    assert (erase(email=EMAIL).rows, FailedJob.objects.get().status) == (0, "requeued")
    assert places(local, "planted") == []


def test_another_environments_jobs_are_erased_only_when_asked(local, key):
    with beside(local, ENVIRONMENT="production") as production:
        mail.apply((key, EMAIL))
        wait(production, "parked", email=EMAIL)
    with beside(local, ENVIRONMENT="staging", ENCRYPTION_KEYS=[NEW]) as staging:
        code, said = run("erase", "--arg", f"email={EMAIL}", "--yes")
        assert (code, "2 jobs of another environment" in said, len(ids())) == (1, True, 1)
        assert "2 jobs left: belong to" in run("rotate-keys")[1]
        assert run("erase", "--arg", f"email={EMAIL}", "--yes", "--any-environment")[0] == 0
        assert places(staging, "planted") == []


@pytest.mark.slow
def test_an_erased_member_ends_the_chord_that_it_holds(make_site, key):
    with make_site() as site:
        site.worker()
        member = tasks.holding.s(key, ["giveup"], email=EMAIL).set(task_id=key)
        result = chord([member, tasks.plain.s(1)], tasks.plain.s()).delay()
        site.row(key)
        erase(email=EMAIL)
        assert (isinstance(site.ended(result), Exception), places(site, "planted")) == (True, [])
