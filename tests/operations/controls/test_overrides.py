import json
from datetime import UTC, datetime, timedelta

import pytest
from django.test import override_settings

from celery_retrykit import Fixed, PolicyError, clear_override, override_policy, pause
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.operations.controls import overrides
from tests.admin.conftest import staff  # noqa: F401
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support.needs import until
from tests.support.people import JOBS, Person

POLICIES = {
    "hooks": {
        "max_attempts": 4,
        "backoff": {"initial": 2},
        "rate": {"limit": "5/s", "key": "key"},
        "breaker": True,
    },
    "child": {"extends": "hooks", "breaker": {"min_calls": 15}},
    "computed": {"backoff": {"type": "function", "path": "builtins.id"}},
}


@pytest.fixture(params=["sqlite", None], ids=["tables", "redis"])
def site(request, make_site):
    with make_site(
        "redis", request.param, retrykit={"POLICIES": POLICIES, "TASKS": {"by.settings": "child"}}
    ) as site:
        yield site


def live(site, task=tasks.by_settings):
    return cover_of(task).policy_under(overrides.in_force(site.runtime))


def test_it_merges_reaches_those_that_extend_it_and_ends(site):
    override_policy(
        "hooks", {"max_attempts": 40, "rate": "2/s", "backoff": {"max": timedelta(minutes=1)}}, by="ada"
    )
    policy = live(site)
    assert (policy.max_attempts, policy.rate.limit, policy.rate.key) == (40, "2/s", "key")
    assert (policy.backoff.initial, policy.backoff.max, cover_of(tasks.by_settings).policy.max_attempts) == (
        2,
        60,
        4,
    )
    assert "max_attempts: 4 -> 40" in run("doctor")[1]
    assert (clear_override("hooks", by="bob"), clear_override("hooks"), live(site).max_attempts) == (
        True,
        False,
        4,
    )
    assert [(each["by"], each["did"]) for each in json.loads(run("activity", "--json")[1])] == [
        ("bob", "cleared"),
        ("ada", "overrode"),
    ]
    changes = {"backoff": Fixed(9), "concurrency": {"limit": 2}}
    override_policy("play", changes, until="1h")
    assert (live(site, tasks.play).backoff, live(site, tasks.play).max_attempts) == (Fixed(9), 3)
    override_policy("play", changes, until="500ms")
    until(lambda: live(site, tasks.play).concurrency is None)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("hoks", {"max_attempts": 2}, "Did you mean 'hooks'"),
        ("hooks", {}, "at least one"),
        ("hooks", {"max_attempts": 0}, "max_attempts: 0 is not valid"),
        ("hooks", {"max_atempts": 2}, "Did you mean 'max_attempts'"),
        ("hooks", {"retry_on": ["os.system"]}, "only numbers"),
        ("hooks", {"rate": {"key": "os.system"}}, "only numbers"),
        ("hooks", {"backoff": {"type": "function", "path": "os.system"}}, "only numbers"),
        ("hooks", {"backoff": print}, "not a number"),
        ("hooks", {"breaker": None}, "give the numbers"),
        ("hooks", {"budget": {"ratio": 1}}, "takes a deploy"),
        ("hooks", {"rate": "20"}, "is not a rate"),
        ("hooks", {"breaker": {"window": 12}}, "more than the window"),
        ("computed", {"backoff": 3}, "only numbers"),
        ("plain", {"max_attempts": 2}, "has no policy"),
    ],
)
@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
def test_what_is_refused(site, name, changes, words):
    with pytest.raises(PolicyError, match=words):
        override_policy(name, changes)
    assert overrides.in_force(site.runtime) == {}


@pytest.mark.parametrize(
    ("until", "words"),
    [
        ("soon", "not a duration"),
        (datetime(2001, 1, 1, tzinfo=UTC), "over already"),
        ("2099-01-01 09:00", "no time zone"),
    ],
)
def test_an_end_that_is_refused(local, until, words):
    with pytest.raises(PolicyError, match=words):
        pause("play", until=until)


@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
def test_the_command(site):
    words = [
        "override",
        "hooks",
        "Max_Attempts = 40",
        "breaker.open_for=2m",
        "backoff=1s, 5s",
        "--until",
        "6h",
    ]
    assert ("would be overridden" in run(*words, "--dry-run")[1], run("override")[1]) == (
        True,
        "No policy is overridden.\n",
    )
    assert "breaker.open_for: 30 s -> 2 min" in run(*words)[1]
    assert (live(site).backoff.delays, "6 is taken as seconds" in run(*words[:-1], "6", "--dry-run")[1]) == (
        (1, 5),
        True,
    )
    with override_settings(RETRYKIT=site.config["retrykit"] | {"POLICIES": {"child": {}}}):
        assert "no longer fits" in run("override")[1]
    assert [run("override", "hooks", "--clear")[0] for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
def test_the_form(site, staff):  # noqa: F811
    own, stale = (Person(name).open("policies/override/", name="hooks") for name in ("ada", "bob"))
    assert "is not valid" in own.send("rk-override", max_attempts="many")
    preview = own.send("rk-override", max_attempts=" 6 ", save="", reason="Black Friday")
    assert ("6 attempts over about" in preview, overrides.in_force(site.runtime)) == (True, {})
    for _ in range(2):
        page = preview.send("rk-override", save="")
        assert "max_attempts: 4 -> 6 By ada" in page
    assert "the override was changed by ada" in stale.send("rk-override", max_attempts="9")
    assert "as in the settings" in page.follow("Change or clear").send("rk-override", clear="")
    viewer = staff("view", "requeue", "change")
    assert [
        viewer.post(JOBS + each).status_code for each in ("policies/override/?name=hooks", "pauses/")
    ] == [403, 403]


def test_the_page_of_pauses(local):
    ada, bob = (Person(name).open("pauses/") for name in ("ada", "bob"))
    assert "6 is taken as seconds" in ada.send("rk-pause", task="play", until="6")
    for task, words in {"paly": "Did you mean 'play'?", "pla*": "go on running"}.items():
        question = ada.send("rk-pause", task=task, reason="A bad deploy")
        assert (words in question, f"Paused {task} until" in question.send()) == (True, True)
    assert "pla* was paused by ada" in bob.send("rk-pause", task="pla*")
    own, stale = (Person(name).open("overview/") for name in ("ada", "bob"))
    assert "By ada: A bad deploy" in own
    for _ in range(2):
        assert "Resumed paly." in own.send('name="resume"')
    assert "paly was resumed by ada" in stale.send('name="resume"')


def test_a_time_of_day_and_an_unknown_argument_are_not_taken_silently(local):
    assert "a time or a duration" in run("pause", "step", "--until", "18:00")[1]
    assert "Did you mean 'script'" in run("pause", "step", "--key", "scrip=7")[1]
