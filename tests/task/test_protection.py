"""Which tasks the settings cover, what is said of them, and how they run with no worker."""

import json

import pytest
from django.core.checks import run_checks
from django.test import override_settings

from celery_retrykit import RequeueError, RetryTask
from celery_retrykit.diagnosis.checks import problems, warnings_for
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.testing import run_task
from django_retrykit.models import FailedJob
from tests.admin.conftest import JOBS, staff  # noqa: F401
from tests.cli.test_commands import run
from tests.project import plain_tasks as plain
from tests.project import tasks
from tests.support import ledger


def settings(**keys):
    return override_settings(RETRYKIT=keys)


def said_of(name):
    output = run("doctor", "--json")[1]
    found = json.JSONDecoder().raw_decode(output)[0]["coverage"]
    return next(task for task in found if task["task"] == name)


@pytest.mark.parametrize(
    ("keys", "cover"),
    [
        ({}, "not covered"),
        *(({"PROTECT": on}, "protected") for on in (True, " True ", "1", "shop.*", ["x", " shop.retrying "])),
        *(({"PROTECT": off}, "not covered") for off in (False, None, "false", "", [], ["other.*"])),
        ({"PROTECT": True, "PROTECT_EXCEPT": ["shop.r*"]}, "not covered"),
        ({"TASKS": {"shop.*": "default"}}, "not covered"),
        ({"TASKS": {"shop.*": "default"}, "PROTECT": True}, "policy"),
        ({"TASKS": {"shop.retrying": "default"}}, "policy"),
    ],
)
@pytest.mark.long
def test_what_covers_a_task(local, keys, cover):
    with settings(**keys):
        assert said_of("shop.retrying")["cover"] == cover
        assert not cover_of(local.app.tasks["celery.chord_unlock"]).is_protected


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"PROTECT": {"a": 1}}, "PROTECT"),
        ({"ALIASES": {"a": "b", "b": "a"}}, "a cycle: a -> b -> a"),
        ({"ALIASES": ["a"]}, "ALIASES"),
        ({"TASKS": {"celery.group": "default"}}, "one of Celery's own"),
        ({"POLICIES": {"default": {"on_crash": "stop"}}}, "on_crash"),
    ],
)
def test_wrong_settings(local, keys, says):
    with settings(**keys):
        assert says in str(problems(local.app)[0])


def test_names_that_match_nothing(local):
    with settings(PROTECT=["shop.mial"], ALIASES={"a": "shop.nil"}, TASKS={"ruled.*": "default"}):
        (protect, fix), (aliases, _), (_, glob) = warnings_for(local.app)
    assert (
        "PROTECT has" in protect,
        "'shop.mail'" in fix,
        "ALIASES" in aliases,
        "add it to PROTECT" in glob,
    ) == (True,) * 4


def test_the_doctor_and_the_page_say_what_protect_would_do(local, staff):  # noqa: F811
    with settings(TASKS={"ruled.*": {"max_attempts": 2, "on_crash": "give_up"}}):
        assert said_of("shop.retrying") == {
            "task": "shop.retrying",
            "cover": "not covered",
            "on_failure": "up to 3 attempts on OSError, by its own options; then it is lost",
            "on_crash": "not run again; it is lost",
            "note": "PROTECT would cover it. A failure: up to 3 attempts on OSError, by its own options; then a row. "
            "A crash: not run again; a row.",
        }
        assert "TASKS['ruled.*'] would reach it" in said_of("ruled.own")["note"]
        assert said_of("ours.payment")["on_crash"] == "not run again; a row"
        page = staff("view").get(f"{JOBS}policies/").text
    assert all(words in page for words in ("Not covered", "Protected", "shop.retrying", "would reach it"))


def test_a_base_that_drops_the_apps_own(make_site):
    with make_site("memory://", task_cls="tests.project.plain_tasks:InAContext"):
        (warning,) = [message for message in run_checks(tags=["retrykit"]) if "task_cls" in message.msg]
    assert "(RetryTask, InAContext)" in warning.hint


def test_run_task(local, key):
    with pytest.raises(TypeError, match="PROTECT"):
        run_task(plain.retrying, key, ["ok"])
    with settings(PROTECT=True):
        failed, passed = (
            run_task(plain.slowly, key, ["fail"]),
            run_task(plain.retrying, f"{key}2", ["fail", "ok"]),
        )
    assert (failed.outcome, failed.reason, failed.waits, len(failed.history)) == (
        "failed",
        "exhausted",
        [3600] * 2,
        3,
    )
    assert (passed.outcome, passed.result, passed.attempts) == ("succeeded", "done", 2)


def test_run_task_with_headers(local):
    def declare(function):
        return local.app.task(base=RetryTask, bind=True, shared=False, name=function.__name__)(function)

    @declare
    def tenant(self):
        return self.request.headers["tenant"]

    @declare
    def post(self, headers):
        return self.request.headers.get("tenant"), headers

    assert run_task(tenant, headers={"tenant": "acme"}).result == "acme"
    assert run_task(post, headers={"a": 1}).result == (None, {"a": 1})
    assert run_task(post.s(headers=2).set(headers={"tenant": "acme"})).result == ("acme", 2)


def test_eagerly_a_policy_applies_and_protection_alone_does_nothing(local, key):
    with settings(PROTECT=True, TASKS={"ruled.*": {"max_attempts": 4}}):
        assert (plain.aware.apply((key,)).get(), plain.aware(f"{key}direct")) == (4, 1)
        assert plain.ruled.apply((f"{key}ruled", ["fail"])).failed()
        assert plain.retrying.apply((f"{key}own", ["fail"])).failed()
    assert [row.task_name for row in local.rows()] == ["ruled.own"]
    plain.ruled.apply((f"{key}after", ["fail"]))
    assert [ledger.count(key + name) for name in ("ruled", "own", "after")] == [4, 3, 3]


@pytest.fixture
def failed(local, key):
    tasks.play.apply((key, ["giveup"]))
    return FailedJob.objects.get()


def test_a_requeue_to_another_queue_from_the_command(failed):
    assert "to the queue other: ready" in run("requeue", "--all", "--queue", "other", "--dry-run")[1]
    code, output = run("requeue", "--all", "--queue", "other")
    assert (code, "see that a worker reads it" in output, FailedJob.objects.get().queue) == (0, True, "other")


@pytest.mark.parametrize("queue", ["a\nb", "x" * 300, 7])
def test_what_is_no_queues_name(failed, queue):
    with pytest.raises(RequeueError, match="not a queue's name"):
        failed.requeue(queue=queue)


def test_a_requeue_to_another_queue_from_the_admin(local, failed, staff):  # noqa: F811
    client, form = (
        staff("view", "requeue"),
        {"action": "requeue", "_selected_action": failed.pk, "post": "yes"},
    )
    local.app.amqp.queues.create_missing = False
    assert "is not in task_queues" in client.post(JOBS, form | {"queue": "<other>"}).text
    local.app.amqp.queues.create_missing = True
    assert "Nothing has been sent" in client.post(JOBS, form | {"queue": "other"}).text
    assert client.post(JOBS, form | {"queue": "other", "sure_of": "other"}).status_code == 302
    assert "Requeued to the queue other by staff" in client.get(f"{JOBS}{failed.pk}/change/").text
