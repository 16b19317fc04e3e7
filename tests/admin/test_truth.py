"""What the pages say is so, with no worker at hand."""

import json
import re

import pytest
from django.test import override_settings

from celery_retrykit import BreakerOpen, Retrier, breakers, force_breaker, waiting_jobs
from celery_retrykit.execution.job import Job, Mode
from celery_retrykit.execution.run import Run
from celery_retrykit.messages.compose import compose
from django_retrykit.admin.jobs import FailedJobAdmin
from django_retrykit.models import FailedJob
from tests.admin.test_jobs import fail, statuses
from tests.admin.test_search import wait
from tests.project import tasks
from tests.support.needs import free_port, until
from tests.support.people import Person


def test_a_page_of_the_list_that_has_gone(local, key, monkeypatch):
    monkeypatch.setattr(FailedJobAdmin, "list_per_page", 1)
    jobs, ada = [fail(key) for _ in range(4)], Person("ada")
    question = ada.ask("requeue", jobs[:1], "?status__exact=failed&p=4")
    jobs[3].discard()
    answer = question.send()
    assert ("1 job requeued." in answer, "status__exact=failed" in answer.address) == (True, True)
    assert (len(answer.listed), statuses()) == (1, ["requeued", "failed", "failed", "discarded"])
    assert "No worker or dispatcher is alive" in answer


def test_a_very_large_choice_leaves_out_what_changed_since(local, key, monkeypatch):
    monkeypatch.setattr("django_retrykit.admin.choice.AT_ONCE", 2)
    jobs = [fail(key) for _ in range(3)]
    question = Person("ada").ask_for_incident("discard", jobs[0])
    jobs[0].requeue()
    fail(key)
    answer = question.send()
    assert ("2 jobs discarded." in answer, "1 job skipped: changed since you looked" in answer) == (
        True,
        True,
    )
    assert statuses() == ["requeued", "discarded", "discarded", "failed"]


def test_edits(local, key):
    job = FailedJob.objects.get(
        task_id=tasks.play.apply((key, ["giveup"]), {"n": 1, "token": "old-secret"}).id
    )
    own, stale = (Person(name).open(f"{job.pk}/edit/") for name in ("ada", "bob"))
    text = json.dumps({"key": key, "script": ["giveup"], "n": 2, "token": "new-secret"})
    for _ in range(2):
        answer = own.send(arguments=text)
        assert ("1 job requeued." in answer, "skipped" in answer) == (True, False)
    assert ("n: 1 \u2192 2token: ******** \u2192 ********" in answer, "-secret" in answer) == (True, False)
    assert FailedJob.objects.with_argument(n=2).get().generation == 1
    refusal = stale.send(arguments='{"my": "typing"}')
    assert ("the job was requeued by ada" in refusal, '{"my": "typing"}' in refusal) == (True, True)

    form = Person("ada").open(f"{fail(key).pk}/edit/")
    answer = form.send(arguments=form.response.context["text"])
    assert ("with no edit" in answer, "Arguments edited" in answer) == (True, False)


def hold(site, name, group):
    mode = Mode(guards=site.runtime.guards, send=None, in_worker=True)
    job = Job.of(site.runtime, tasks.play, compose(tasks.play, name, (group, ["ok"]), {}), mode)
    Run(job).perform(lambda run: None)


def test_held_jobs_and_who_forced_their_breaker(make_site):
    with make_site(retrykit={"TASKS": {"play": {"breaker": {"key": "key"}}}}) as site:
        ada, bob = Person("ada"), Person("bob")
        force_breaker("play", "open", "depot", by="ada")
        for number in range(5):
            hold(site, f"job{number}", "depot")
        listing = ada.open("waiting/", q="held", part="depot")
        chosen = re.findall(r'name="key" value="([^"]+)"', listing.response.text)[:2]
        assert "2 jobs cancelled" in listing.send("rk-jobs", action="cancel", key=chosen)
        assert (breakers()[0].held, "Forced by ada" in bob.open("breakers/")) == (3, True)
        stale = bob.open("breakers/")
        assert "No worker" in ada.open("breakers/").send(state="closed")
        assert "the breaker has become closed: it was closed by ada" in stale.send(state="closed")
        until(lambda: (site.runtime.redis_guards.tick(1), not breakers()[0].held)[1])
        released = ada.open("waiting/")
        assert (released.text.count("Released"), "gives up" in released, "0 held" in released) == (
            3,
            False,
            True,
        )


def test_half_open_breakers_and_known_keys(make_site):
    with make_site(
        retrykit={
            "POLICIES": {
                "bank": {
                    "max_attempts": 1,
                    "breaker": {"name": "bank", "key": "key", "window": 1, "open_for": "10ms"},
                }
            }
        }
    ):
        ada, retrier = Person("ada"), Retrier("bank", recover=lambda error, **_: error)
        retrier.call(lambda key: 1 / 0, key="depot")
        until(lambda: not isinstance(retrier.call(lambda key: 1, key="depot"), BreakerOpen))
        retrier.call(lambda key: 1, key="depot")
        page = ada.open("breakers/")
        assert ("2 of 3 probes succeeded" in page, 'value="depot"' in page.response.text) == (True, True)
        assert "0 open breakers" in ada.open("overview/")
        assert "may hold nothing. Did you mean 'depot'?" in page.send(
            "rk-force", name="bank", key="Depot", state="open"
        )


def test_policies_has_each_rule_range_and_guard(make_site):
    rules = [{"status": 503, "backoff": "30m"}, {"on": "KeyError", "action": "give_up"}]
    policies = {
        "play": {"max_attempts": 3, "backoff": {"type": "random", "min": "1m", "max": "59m"}, "rules": rules},
        "step": {"max_attempts": 3, "concurrency": {"limit": 2, "key": "key"}, "breaker": True},
    }
    with make_site(retrykit={"TASKS": policies}):
        page = Person("ada").open("policies/")
    for words in (
        "Waits: 60 s to 59 min (2 times).",
        "An error with HTTP 503 is retried. Waits: 30 min (2 times).",
        "KeyError gives up.",
        "Waits: 800 ms to 1.2 s, 1.6 s to 2.4 s.",
        "Concurrency, for each key: at most 2 running at once",
        "Breaker: opens when 50% of the last 20 calls fail",
    ):
        assert words in page


def test_one_store_that_is_down_hides_only_its_own_jobs(make_site):
    with make_site(
        "memory://", retrykit={"REDIS_URL": f"redis://127.0.0.1:{free_port()}", "PARKING": "database"}
    ) as site:
        wait(site, "kept")
        page = Person("ada").open("waiting/")
        assert (page.waiting, page.text.count("Redis does not answer")) == (["kept"], 1)
        assert "Not known" in Person("ada").open("waiting/", q="other")


@pytest.mark.parametrize("uses_zones", [True, False])
def test_numbers_and_zones(local, key, monkeypatch, uses_zones):
    monkeypatch.setattr("django_retrykit.admin.large._COUNT_LIMIT", 1000)
    with override_settings(USE_THOUSAND_SEPARATOR=True, USE_TZ=uses_zones):
        job = fail(key, "fail")
        FailedJob.objects.bulk_create(FailedJob(task_id=str(number)) for number in range(1000))
        assert "1,000+ failed jobs" in Person("ada").open()
        page = Person("ada").open(f"{job.pk}/change/").response.text
    assert set(re.findall(r"\d\d:\d\d:\d\d( [A-Z]+|<)", page)) in ({" CET"}, {" CEST"})


def test_only_a_cancelled_job_comes_back_from_discarded(local):
    wait(local, "first-job")
    assert next(waiting_jobs()).cancel(by="script")
    job = FailedJob.objects.get()
    assert (job.status, job.requeue(), job.discard(), job.requeue()) == ("discarded", True, True, False)
