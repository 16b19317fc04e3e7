import json
import re
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from celery_retrykit import cli, waiting_jobs
from celery_retrykit.messages.compose import compose
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import to_parked
from tests.project import tasks
from tests.support import servers
from tests.support.needs import free_port


def run(*words):
    """The exit code and the output."""
    output = StringIO()
    try:
        call_command("retrykit", *words, stdout=output, stderr=output)
    except CommandError as error:
        return error.returncode, output.getvalue() + str(error)
    return 0, output.getvalue()


def ids(*words):
    return sorted(row["task_id"] for row in json.loads(run("list", "--json", *words)[1]))


@pytest.fixture(params=["sqlite", None], ids=["table", "redis"])
def site(request, make_site, key):
    with make_site("redis", request.param) as site:
        tasks.play.apply((key, ["fail:503 \x1b[2J\x07\x9b hunter2"]), {"api_token": "hunter2"}, task_id="a")
        tasks.step.apply((0, key, ["giveup"]), task_id="b")
        yield site


def test_list_and_its_filters(site):
    assert ids() == ids("--newer-than", "1 hour") == ["a", "b"]
    assert ids("--task", "pl*") == ids("--error", "oserror") == ids("--error", "503") == ids(" a ") == ["a"]
    assert ids("--older-than", "1h") == ids("--status", "Resolved") == []
    assert "Raise --limit" in run("list", "--limit", "1")[1]
    assert run("list", "--older-than", "soon")[0] == run("list", "--older-than", "7")[0] == 2
    assert run("requeue", "--task", "paly") == (
        1,
        "0 jobs requeued.\nNo task is named 'paly'. Did you mean 'play'?",
    )


@pytest.mark.parametrize("words", [["list"], ["list", "--json"], ["show", "a"], ["show", "a", "--json"]])
def test_no_control_character_and_no_secret_reaches_the_terminal(site, words):
    code, output = run(*words)
    assert (code, "503" in output, "hunter2" in output) == (0, True, False)
    assert output.replace("\n", "").isprintable()


def test_requeue_and_discard(site):
    assert run("requeue")[0] == 2
    assert run("requeue", "--all", "--dry-run")[1].splitlines()[:2] == [
        "2 jobs would be requeued.",
        f"  1 of step to the queue {site.queue}: ready",
    ]
    assert site.runtime.redis.llen(site.queue) == 0
    assert json.loads(run("requeue", "--task", "play", "--json")[1])["requeued"] == 1
    assert site.runtime.redis.llen(site.queue) == 1
    assert run("requeue", "a")[0] == run("requeue", "nobody")[0] == run("show", "nobody")[0] == 1
    code, output = run("requeue", "a", "--force")
    assert (code, output.startswith("1 job requeued.\nNo worker or dispatcher is alive")) == (0, True)
    assert run("discard", "--all") == (0, "1 job discarded.\n")
    assert (ids("--status", "requeued"), ids("--status", "discarded")) == (["a"], ["b"])


def test_a_requeue_with_the_broker_down_says_so(make_site, key):
    with make_site(f"redis://127.0.0.1:{free_port()}"):
        tasks.play.apply((key, ["giveup"]))
        code, output = run("requeue", "--all")
    assert (code, "a dispatcher will send them" in output) == (1, True)


def park(site, task_id, wait):
    site.runtime.parking[0].park(
        to_parked(site.runtime, compose(tasks.play, task_id, (), {}), Wait(), is_indexed=False), wait
    )


def test_waiting(site):
    park(site, "soon", 60)
    park(site, "late", 7200)
    assert [job["task_id"] for job in json.loads(run("waiting", "--json")[1])] == ["soon", "late"]
    assert "in 2 h" in run("waiting")[1]
    assert run("waiting", "--cancel")[0] == 2
    assert run("waiting", "--task", "*", "--cancel", "--dry-run") == (0, "2 jobs would be cancelled.\n")
    assert run("waiting", "soon", "--cancel")[0] == run("waiting", "late", "--run-now")[0] == 0
    assert run("waiting", "soon", "--cancel")[0] == 1
    assert (
        [job.task_id for job in waiting_jobs()]
        == [job.task_id for job in site.runtime.parking[0].lease(9, 9)]
        == ["late"]
    )


@pytest.mark.slow
def test_through_manage_py(make_site):
    with make_site() as site:
        commands = [
            site.spawn("-m", "django", "retrykit", *words, "--settings", "tests.cli.settings_with_the_app")
            for words in (["--help"], ["show", "x"])
        ]
        assert [command.process.wait(60) for command in commands] == [0, 1]
        assert "Run a dispatcher" in commands[0].log()
        assert "No row has" in commands[1].log()


@pytest.mark.slow
def test_through_celery(site):
    command = site.celery("retrykit", "policies")
    assert command.process.wait(60) == 0
    assert "by.settings" in command.log()
    assert "16 attempts over about 4.1 h" in command.log()


def dangers():
    code, output = run("doctor", "--json")
    found = json.JSONDecoder().raw_decode(output)[0]["findings"]
    assert code == any(finding["level"] == "danger" for finding in found)
    return " ".join(f"{finding['level']}: {finding['problem']}" for finding in found)


@pytest.mark.long
def test_the_doctor_on_redis(make_site):
    conf = {"task_queues": {"celery": {}, "retries": {}}}
    with servers.Redis() as redis:
        with make_site(redis.url, conf=conf) as site:
            assert dangers() == ""
            assert "Nothing was found" in run("doctor")[1]
            park(site, "late", -120)
            assert "danger: Parked jobs are overdue by up to 2 min, and no dispatcher" in dangers()
            redis.client.config_set("appendonly", "no", "maxmemory-policy", "allkeys-lru")
            call_command("migrate", "django_retrykit", "zero", verbosity=0)
            for words in ("no append-only persistence", "allkeys-lru", "Migrations are missing"):
                assert words in dangers()
        with make_site(redis.url, conf={"broker_transport_options": {"visibility_timeout": 1}}):
            assert "warning: The visibility timeout is 1 s" in dangers()
            redis.client.execute_command("ACL SETUSER default resetchannels")
            assert "warning: The store does not show whether a worker is connected" in dangers()
            redis.stop()
            assert "danger: Cannot check the broker" in dangers()


@pytest.mark.slow
def test_the_doctor_on_rabbitmq_and_on_bad_settings(make_site):
    with make_site("rabbitmq"):
        assert "danger: Publisher confirms are off" in dangers()
    with make_site("rabbitmq", conf={"broker_transport_options": {"confirm_publish": True}}):
        assert "danger" not in dangers()
    with make_site("memory://", retrykit={"POLICIES": {"x": {"max_retries": 1}}}):
        assert "danger: Policy 'x': max_retries" in dangers()


def test_the_help_has_each_command_under_a_heading(local):
    listed = re.findall(r"^  ([a-z][\w-]*)  ", run()[1], re.M)
    assert sorted(listed) == sorted(cli.retrykit.commands)


@pytest.mark.long
def test_the_doctor_opens_with_its_verdict_and_fits_a_screen(make_site):
    with servers.Redis() as redis:
        with make_site(redis.url, retrykit={"PROTECT": True}) as site:
            redis.client.config_set("appendonly", "no")
            for number in range(50):
                site.app.task(name=f"alike.{number:02}", shared=False, lazy=False)(print_nothing)
            brief, verbose = run("doctor")[1].splitlines(), run("doctor", "--verbose")[1]
    assert (brief[0][:18], brief[2][:7]) == ("Not safe: 1 danger", "DANGER:")
    totals = next(
        number for number, line in enumerate(brief) if re.match(r"\d+ tasks: \d+ protected, ", line)
    )
    assert len(brief) - totals <= 24
    assert any(re.fullmatch(r"Protected: alike.00, alike.01 and \d+ more", line) for line in brief)
    assert all(words in verbose for words in ("alike.49", "gc-freeze (on)"))


def print_nothing():
    pass
