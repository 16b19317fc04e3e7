"""A form starts from what is there, says what it will do, and takes no value that could break a page."""

import json
import re

import pytest

from celery_retrykit import override_policy, pause
from celery_retrykit.background.leader import Election
from celery_retrykit.operations import activity
from celery_retrykit.operations.controls import overrides, pauses
from celery_retrykit.operations.requeue.actions import Requeuer
from celery_retrykit.stores.trends import GIVE_UP, RETRY, Event, this_minute
from django_retrykit.models import FailedJob
from tests.admin.test_jobs import fail
from tests.admin.test_search import wait
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support.people import JOBS, Person

SETTINGS = {"POLICIES": {"hooks": {"max_attempts": 1, "label": "partner"}}, "TASKS": {"by.settings": "hooks"}}


@pytest.fixture
def site(make_site):
    with make_site("memory://", retrykit=SETTINGS) as site:
        yield site


def give_up(task, key, **kwargs):
    return FailedJob.objects.get(task_id=task.apply((key, ["giveup"]), kwargs).id)


def test_an_edited_override_keeps_its_end_and_its_reason(site):
    override_policy("hooks", {"max_attempts": 5}, "1h", "Black Friday", "bob")
    before = overrides.stored(site.runtime, "hooks")
    shown = Person("ada").open("policies/override/?name=hooks").send("rk-override", max_attempts="6")
    assert "It replaces the override that was set by bob, until 20" in shown
    shown.send("rk-override", save="")
    after = overrides.stored(site.runtime, "hooks")
    assert (after.changes, after.reason, after.until) == (
        {"max_attempts": "6"},
        "Black Friday",
        int(before.until),
    )


def test_a_tasks_override_lists_only_its_own_changes(site):
    override_policy("hooks", {"max_attempts": 5})
    override_policy("by.settings", {"max_hold": "1d"})
    own = {each.override.name: " ".join(each.differences) for each in overrides.effects(site.runtime)}[
        "by.settings"
    ]
    for text in (own, activity.latest(site.runtime, None)[0].detail):
        assert ("max_hold" in text, "max_attempts" in text) == (True, False)


@pytest.mark.parametrize(
    ("task", "typed", "words"),
    [
        ("by.settings", "hooli", "'hooli' matches 2 by partner."),
        (
            "by.settings",
            "Hooli",
            "No recent job has the key 'Hooli', so this may hold nothing. Did you mean 'hooli'?",
        ),
        ("by.settings", "501", "Did you mean 'customer_id=501'?"),
        ("by.settings", "customer_id=501", "matches 1 by customer_id."),
        ("play", "7", "matches recent jobs in several ways"),
        ("pla*", "", "It matches"),
        ("paly", "", "Did you mean 'play'?"),
    ],
)
def test_a_pause_shows_what_it_matches_before_it_is_saved(site, key, task, typed, words):
    for customer_id in (501, 502):
        give_up(tasks.by_settings, key, partner="hooli", customer_id=customer_id)
    give_up(tasks.play, key, partner=7, order=1)
    give_up(tasks.play, key, partner=8, order=7)
    question = Person("ada").open("pauses/").send("rk-pause", task=task, key=typed)
    assert (words in question, pauses.pauses(site.runtime)) == (True, [])
    assert words in run("pause", task, "--key", typed, "--dry-run")[1]
    assert f'value="{task}"' in question.send(back_to_form="").response.text
    for _ in range(2):  # a double click
        assert "until someone ends it" in question.send()
    assert [action.verb for action in activity.latest(site.runtime, None)] == ["paused"]


def test_a_pause_says_what_it_replaces_and_who_was_first(site):
    stale = Person("ada").open("pauses/")
    pause("play", reason="For good", by="bob")
    assert "since you looked, play was paused by bob" in stale.send("rk-pause", task="play", until="5m")
    question = Person("ada").open("pauses/").send("rk-pause", task="play", until="5m")
    assert (
        "It replaces the pause that was set by bob, until someone ends it. Its reason was: For good"
        in question
    )
    pause("play", reason="Really", by="cy")
    assert "was paused by cy" in question.send()
    assert pauses.find(site.runtime, "play", None).until is None


@pytest.mark.parametrize(
    ("typed", "seconds"), [("until resumed", None), ("Forever", None), ("90", 90), ("for 2h", 7200)]
)
def test_a_pauses_length_as_people_type_it(site, typed, seconds):
    answer = Person("ada").open("pauses/").send("rk-pause", task="play", until=typed)
    if "Yes, pause" in answer:
        answer.send()
    found = pauses.find(site.runtime, "play", None)
    assert (found.until and round(found.until - found.since)) == seconds


@pytest.mark.parametrize(
    "until", ["9999-12-31T23:59:59-12:00", "0001-01-01T00:00:00+12:00", "1e99", "nan", "\0"]
)
def test_an_end_that_no_page_could_show_is_refused(site, until):
    assert "Nothing changed" in Person("ada").open("pauses/").send("rk-pause", task="play", until=until)
    assert (run("pause", "play", "--until", until)[0], pauses.pauses(site.runtime)) == (1, [])


def test_such_an_end_that_is_stored_already_breaks_nothing(site):
    pause("play")
    site.runtime.controls.save(pauses.find(site.runtime, "play", None).but(until=253402343999.0))
    assert ("Paused" in Person("ada").open("overview/"), run("pause")[0], run("doctor", "--json")[1][0]) == (
        True,
        0,
        "{",
    )


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_no_address_breaks_a_page(make_site, key, database):
    queries = [
        "job_id__regex=(",
        "failed_at__gte=9999-12-31T23:59:59-12:00",
        "failed_at__year=0",
        f"id={10**30}",
        f"attempts__in={10**30}",
        *(
            f"{name}=%00"
            for name in (
                "q",
                "task_id",
                "status__exact",
                "part",
                "not_part",
                "batch",
                "task",
                "queue",
                "sort",
            )
        ),
        f"page={10**30}",
    ]
    with make_site("memory://", database):
        fail(key)
        client = Person("ada").client
        for page in ("", "jobs/", "waiting/", "trends/", "queues/move/", "confirm/?action=requeue&"):
            for query in queries:
                answer = client.get(f"{JOBS}{page}{'?' * ('?' not in page)}{query}")
                assert (page, query, answer.status_code < 500) == (page, query, True)


def edit(job, change):
    form = Person("ada").open(f"{job.pk}/edit/")
    return form.send(arguments=change(form.response.context["text"]))


def test_an_edit_deep_in_an_argument_shows_only_itself_and_keeps_the_token(site, key):
    body = {"lines": ["x" * 50] * 20, "token": "s3cret-token", "currency": "EURO", "api_key": "s3cret-key"}
    for value in (body, json.dumps(body)):
        job = give_up(tasks.play, key, body=value)
        answer = edit(job, lambda text: text.replace("EURO", "EUR"))
        assert ("body.currency: 'EURO' \u2192 'EUR'" in answer, "s3cret" in answer) == (True, False)
        sent = site.runtime.codec.load(site.runtime.failures.message(job.job_id)).payload()[1]["body"]
        assert (sent if value is body else json.loads(sent)) == body | {"currency": "EUR"}


def test_an_edit_of_a_long_text_shows_what_is_around_it(site, key):
    answer = edit(
        give_up(tasks.play, key, note=f"{'a ' * 400}EURO{' z' * 400}"), lambda t: t.replace("EURO", "EUR")
    )
    assert re.search(r"note: \.\.\.[a ]+EURO[ z]+\.\.\. \u2192 \.\.\.[a ]+EUR[ z]+\.\.\.", answer.text)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("api_key=********&password=", "password=********&api_key=", "still has a mask"),
        ("api_key=", "note=", "still has a mask"),
        ("api_key=", "api_key ", "would uncover a secret"),
    ],
)
def test_an_edit_cannot_swap_or_uncover_secrets(site, key, old, new, words):
    job = give_up(tasks.play, key, body="api_key=AAAA1111aaaa&password=BBBB2222bbbb&currency=EURO")
    answer = edit(job, lambda text: text.replace(old, new))
    assert (words in answer, FailedJob.objects.get().generation) == (True, 0)


def test_a_recovered_job_says_what_the_recovery_returned(site, key):
    job = FailedJob.objects.get(task_id=tasks.handled.apply((key, ["giveup"])).id)
    question = Person("ada").ask("requeue", [job])
    assert ("It returned 'fallback'" in question, "Ready" in question) == (True, False)
    assert "It returned 'fallback'" in run("requeue", job.task_id, "--dry-run")[1]


@pytest.mark.parametrize("most_named", [1000, 10])
def test_a_click_on_many_waiting_jobs_is_one_line_and_any_selection_is_one_batch(
    site, key, most_named, monkeypatch
):
    monkeypatch.setattr("django_retrykit.admin.choice.AT_ONCE", most_named)
    for number in range(60):
        wait(site, f"waiting-{number}")
    ada = Person("ada")
    question = ada.open("waiting/?confirm=cancel")
    for _ in range(2):
        assert "60 jobs cancelled" in question.send(action="cancel")
    assert [(each.verb, each.subject) for each in activity.latest(site.runtime, None)] == [
        ("cancelled", "60 jobs of play")
    ]
    fail(key), fail(key).discard()
    question = ada.ask("requeue", FailedJob.objects.all()[:1], select_across="1")
    assert ("Requeue 61 jobs?" in question, "60 jobs were cancelled" in question) == (True, True)
    page = question.send()
    assert ("0 of 61 sent" in page, "will not be" in page, site.runtime.batches.latest(9)[0].rate) == (
        True,
        False,
        10,
    )
    assert "Nothing to requeue" in ada.ask("requeue", FailedJob.objects.all()[:1], select_across="1")


def test_a_batch_whose_tally_is_behind_shows_no_job_as_skipped(site, key, monkeypatch):
    jobs = [fail(key) for _ in range(3)]
    batch = FailedJob.objects.all().requeue(1).batch
    batch.receipt()
    Requeuer(site.runtime, batch=batch.load()).requeue(jobs[0].job_id, 0)
    monkeypatch.setattr(site.runtime.batches, "save", lambda batch: False)  # the leader was first
    page = Person("ada").open(f"batches/{batch.id}/")
    assert ("1 of 3 sent" in page, "will not be" in page) == (True, False)


def test_a_requeued_job_that_is_not_tracked_can_be_sent_again(make_site, key):
    with make_site("memory://", retrykit={"TRACK": False}):
        (job := fail(key)).requeue()
        question = Person("ada").open(f"{job.pk}/change/").follow("Send again")
        assert "it runs twice" in question
        for _ in range(2):
            assert "1 job requeued" in question.send()
        assert FailedJob.objects.get().generation == 2


def test_the_smaller_parts_of_an_incident_have_a_list(site, key):
    for partner in [*range(30), *range(3)]:
        give_up(tasks.by_settings, key, partner=f"Acme\xa0{partner}")
    page = Person("ada").open("incidents/")
    (cause,) = page.response.context["causes"]
    assert 0 < len(page.follow("in smaller parts").listed) == cause.more_parts


def test_trends_sort_by_each_column_and_agree_with_the_overview(site):
    counts = {("a", RETRY): 1, ("b", RETRY): 9, ("c", GIVE_UP): 2}
    site.runtime.trends.add({Event(this_minute(), *what): count for what, count in counts.items()})
    page = Person("ada").open("trends/")
    for column, order in {"Retries": "bac", "Task": "abc", "Gave up": "cba"}.items():
        assert "".join(name for name, _ in page.follow(column).response.context["tasks"]) == order
    assert ("10 retries" in page, "10 retries" in Person("ada").open("overview/?span=day")) == (True, True)


def test_the_overview_opens_with_a_sentence(site, key):
    Election(site.runtime, lambda: [site.queue]).renew()
    page = Person("ada").open("overview/")
    assert page.response.context["concerns"] == []
    assert ("All is well" in page, "What is covered" in page, len(page.response.context["tabs"])) == (
        True,
        True,
        6,
    )
    fail(key)
    fail(key).requeue(queue="shopp")
    page = Person("ada").open("overview/")
    assert [(each.text, each.action) for each in page.response.context["concerns"]] == [
        ("No worker with retrykit reads the queue 'shopp', which has 1 job.", "Move them"),
        ("1 job has given up, in 1 incident.", "Requeue or discard"),
    ]
    assert ("2 things to look at" in page, "What is covered" in page) == (True, False)
