"""The pages on alerts and JSON are true: the recipes page and resolve, and the tables have the real fields."""

import ast
import json
import re
import threading
import time
from collections import defaultdict
from dataclasses import asdict
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from celery import group
from click.testing import CliRunner

from celery_retrykit import Retrier
from celery_retrykit.alerts import conditions, delivery, silence
from celery_retrykit.cli import retrykit
from celery_retrykit.jobs import rows
from celery_retrykit.operations import fleet, readiness
from celery_retrykit.operations.requeue import auto_requeue, batches
from django_retrykit import signals
from tests.admin.test_jobs import fail
from tests.cli.test_commands import park
from tests.project import resuming_tasks, tasks
from tests.support.site import ROOT

PAGE = "".join((ROOT / f"docs/reference/{name}.md").read_text() for name in ("alerts", "json"))
SECTIONS = dict(re.findall(r"^### ([^\n]*)\n(.*?)(?=^##|\Z)", PAGE, re.M | re.S))
COMMANDS = {name: title for title in SECTIONS for name in re.findall("`(.+?)`", title)}
TYPES = {"string": str, "integer": int, "number": (int, float), "boolean": bool, "object": dict, "list": list}


def table(title):
    """The second cell of each row in a section, by each name in its first cell."""
    found = re.findall(r"^\| (`.*?) \| (.*?) \|.*\n(?!\|---)", SECTIONS[title], re.M)
    return {name: second for first, second in found for name in re.findall("`(.+?)`", first)}


def has_type(value, words):
    if value is None:
        return words.endswith(" or null")
    word, _, item = words.removesuffix(" or null").partition(" of ")
    if word == "time":
        return datetime.fromisoformat(value).tzinfo is not None
    if isinstance(value, bool) != (word == "boolean") or not isinstance(value, TYPES[word]):
        return False
    return not item or all(has_type(each, item.removesuffix("s")) for each in value)


def fields_in(value, documented, prefix=""):
    """Each path and its value. An object that is documented as one with free keys is not entered."""
    if isinstance(value, list):
        for each in value:
            yield from fields_in(each, documented, prefix)
    elif isinstance(value, dict):
        for name, inner in value.items():
            path = prefix + name
            yield path, inner
            if path == "workflow.steps[].members":
                yield from fields_in(inner, documented, prefix)
            elif isinstance(inner, list):
                yield from fields_in(inner, documented, f"{path}[].")
            elif any(each.startswith(f"{path}.") for each in documented):
                yield from fields_in(inner, documented, f"{path}.")


def check(value, documented):
    found = list(fields_in(value, documented))
    assert {path for path, _ in found} == set(documented)
    assert [(path, each) for path, each in found if not has_type(each, documented[path])] == []


@pytest.fixture
def server(monkeypatch):
    """It keeps each body in `got`, and answers with each of its `answers` in turn, and then with 202."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            server.got.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.answers.pop(0) if server.answers else 202)
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(conditions, "QUIET_FOR", 0)
    monkeypatch.setattr(delivery, "BETWEEN_MESSAGES", 0)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.got, server.url = [], [], f"http://127.0.0.1:{server.server_port}/private"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


PAGERS = {
    "PagerDuty": ("tell_pagerduty", "dedup_key", "event_action", "trigger", "resolve"),
    "Splunk On-Call": ("tell_splunk_on_call", "entity_id", "message_type", "CRITICAL", "RECOVERY"),
}


@pytest.fixture(params=PAGERS)
def pager(request, server, local, monkeypatch):
    """The page's recipe, connected, with the local server as its only address."""
    name, key, action, opens, closes = PAGERS[request.param]
    (code,) = re.findall(r"```python\n(.*?)```", SECTIONS[request.param], re.S)
    monkeypatch.setenv("PAGERDUTY_ROUTING_KEY", "k" * 32)
    monkeypatch.setenv("SPLUNK_ON_CALL_URL", server.url)
    module = {"__name__": "recipe"}
    exec(re.sub(r'https://[^"]+', server.url, code), module)

    def told():
        delivery.send_alerts(local.runtime)
        return [({opens: "page", closes: "resolve"}[event[action]], event[key]) for event in server.got]

    yield told
    assert signals.alert_raised.disconnect(module[name])


def test_a_recipe_pages_and_resolves_with_one_key(pager, server, key):
    job = fail(key, "fail:hunter22 " + "long " * 500, kwargs={"token": "hunter22"})
    own = f"shop-production:incident:{job.fingerprint}"
    assert pager() == [("page", own)]
    other = f"shop-production:incident:{fail(key).fingerprint}"
    job.discard()
    assert pager() == [("page", own), ("page", other), ("resolve", own)]
    assert ("hunter22" in str(server.got), "?fingerprint=" in str(server.got[0])) == (False, True)


@pytest.mark.parametrize("pager", ["PagerDuty"], indirect=True)
def test_pagerduty_gets_what_it_requires_and_no_bare_path(pager, server, key, settings):
    settings.ALLOWED_HOSTS = ["*"]
    fail(key)
    pager()
    (event,) = server.got
    assert (event["routing_key"], "links" in event) == ("k" * 32, False)
    assert event["payload"]["summary"].startswith("Incident opened")
    assert (event["payload"]["source"], event["payload"]["severity"]) == ("shop-production", "error")


@pytest.mark.parametrize(("status", "tries"), [(429, 2), (503, 2), (400, 1)])
def test_a_recipe_tries_again_only_if_that_can_help(pager, server, key, status, tries, monkeypatch, caplog):
    server.answers.append(status)
    job = fail(key)
    pager()
    job.discard()
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2)
    assert [action for action, _ in pager()] == ["page"] * tries + ["resolve"]
    assert ("refused" in caplog.text, "/private" in caplog.text) == (status == 400, False)


def test_the_fields_of_alerts_webhooks_and_signals(make_site, server, key):
    heard = {}

    def hear(signal, sender, **arguments):
        heard[signal] = arguments

    documented = {getattr(signals, name): name for name in table("Signals")}
    assert set(documented) == {each for each in vars(signals).values() if isinstance(each, signals.Signal)}
    with make_site("memory://", retrykit={"ALERT_WEBHOOKS": [server.url]}) as site:
        try:
            for signal in documented:
                signal.connect(hear)
            job = fail(key)
            delivery.send_alerts(site.runtime)
            job.discard()
            delivery.send_alerts(site.runtime)
        finally:
            for signal in documented:
                signal.disconnect(hear)
    opened, cleared = (message["alerts"][0] for message in server.got)
    assert asdict(heard[signals.alert_raised]["alert"]) == cleared
    assert (opened["kind"], opened["ref"]) == (cleared["kind"], cleared["ref"])
    check(
        server.got, table("Webhooks") | {f"alerts[].{n}": t for n, t in table("Fields of an alert").items()}
    )
    for signal, name in documented.items():
        (cell,) = re.findall(rf"^\| `{name}` \|.*\| (.*) \|$", SECTIONS["Signals"], re.M)
        assert set(re.findall(r"\w+", cell)) == set(heard[signal])


def test_every_kind_of_alert_is_listed():
    assert set(table("Kinds of alert")) == {*conditions.SOURCES, *silence.SOURCES}


def test_every_command_that_takes_json_has_a_section():
    takes_json = {
        name for name, each in retrykit.commands.items() if "as_json" in (p.name for p in each.params)
    }
    assert set(COMMANDS) == takes_json


#: The details of events that take a crash, a race or a browser to come about. They are written into a row.
RARE_DETAILS = {
    "waited": 1.5,
    "presumed": True,
    "unwatched": True,
    "changed": ["order"],
    "values": {"order": ["1", "2"]},
    "under_way": True,
    "unsent": True,
    "outcome": "failed",
    "old_task_id": "old",
    "form": "f",
}


def test_every_detail_that_the_code_gives_an_event_is_listed():
    names = {
        f"history[].{keyword.arg}"
        for package in ("celery_retrykit", "django_retrykit")
        for path in (ROOT / package).rglob("*.py")
        if "event(" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("event", "rows.event", "self._event")
        for keyword in node.keywords
        if keyword.arg
    }
    assert "history[].reason" in names
    assert names - set(table("`show`")) == set()


class Terminal:
    """Runs commands with --json, and keeps what they print by the title of their section."""

    def __init__(self):
        self.printed = defaultdict(list)

    def __call__(self, *words):
        result = CliRunner().invoke(retrykit, [*words, "--json"])
        assert result.stdout, result.output
        value = json.loads(result.stdout, parse_constant=lambda word: pytest.fail(f"{word} is not JSON."))
        self.printed[COMMANDS[words[0]]].append(value)
        return value


def with_a_worker(site, run):
    site.worker(concurrency=1)

    def step(name, **kwargs):
        return site.app.signature(f"order.{name}", kwargs={"run": "tools", **kwargs})

    (step("pack", fails=True).set(task_id="pack") | group(step("ship"), step("email"))).delay()
    resuming_tasks.steps.apply_async(("tools.steps",), {"mail": ["fail"]}, task_id="steps")
    for task_id in ("pack", "steps"):
        site.row(task_id)
        run("show", task_id)
    run("requeue", "pack", "--dry-run")
    tasks.play.apply_async(("tools.gate", ["gate"]), task_id="running")
    site.until(lambda: any(job["task_id"] == "running" for w in run("workers") for job in w["running"]))
    site.until(lambda: run("jobs", "--state", "running", "--task", "play"))
    site.until(lambda: run("report"))
    run("health", "--worker", run("workers")[0]["name"])
    run("jobs", "steps")
    run("jobs", "running", "--stop", "--yes")


def without_a_worker(site, run, monkeypatch):
    job = site.row(tasks.by_settings.apply(("tools.auto", ["fail"])).id)
    auto_requeue.watch_incidents(site.runtime)
    (watch,) = run("auto-requeue")
    for action in ("restart", "stop"):
        run("auto-requeue", watch["id"], action, "--dry-run")
    run("list")
    batch = run("requeue", job.task_id, "--rate", "100")["batch"]
    batches.run_batches(site.runtime)
    run("batches", batch)
    run("batches")
    run("show", job.task_id)

    job = fail("tools.rare")
    run("requeue", job.task_id, "--afresh", "--queue", site.queue)
    run("discard", job.task_id)
    rare = rows.event("edited", **RARE_DETAILS)
    rows.change(site.runtime.failures, job.job_id, lambda row: rows.with_events(row, rare))
    run("show", job.task_id)

    park(site, "cancelled", 600)
    park(site, "parked", 600)
    run("jobs", "cancelled", "--cancel", "--yes")
    run("waiting")
    run("waiting", "parked", "--run-now")
    run("drain", "--dry-run")

    policy = {"max_attempts": 1, "breaker": {"name": "bank", "window": 1}}
    Retrier(policy, recover=lambda error: None).call(lambda: 1 / 0)
    run("pause", "play", "--until", "1h")
    run("override", "by.settings", "max_attempts=4")
    monkeypatch.setattr(fleet, "queues_by_worker", lambda runtime: {})
    for name in ("breakers", "pause", "override", "activity", "queues", "policies", "doctor", "health"):
        run(name)
    run("override", "by.settings", "--clear")
    run("rotate-keys")
    run("erase", "--arg", "key=tools.rare", "--dry-run")

    monkeypatch.setattr(readiness.untracked, "trouble", lambda runtime: "Jobs are not tracked.")
    monkeypatch.setattr(readiness, "held_back", lambda runtime: SimpleNamespace(words="Jobs are held back."))
    run("health")


@pytest.fixture(scope="module")
def printed(make_site):
    run = Terminal()
    policy = {"max_attempts": 1, "auto_requeue": {"times": 2}}
    settings = {"TASKS": {"by.settings": policy}, "ENCRYPTION_KEYS": ["k" * 32]}
    with make_site(retrykit=settings) as site, pytest.MonkeyPatch.context() as monkeypatch:
        without_a_worker(site, run, monkeypatch)
    with make_site(include=["tests.project.order_tasks", resuming_tasks.__name__]) as site:
        with_a_worker(site, run)
    return run.printed


@pytest.mark.slow
@pytest.mark.parametrize("title", dict.fromkeys(COMMANDS.values()), ids=lambda title: title.replace("`", ""))
def test_a_command_prints_the_fields_of_its_table(printed, title):
    check(printed[title], table(title) | (table("`list`") if title == "`show`" else {}))
