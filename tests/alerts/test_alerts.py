import dataclasses
import json
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files

import pytest
from django.core import mail

from celery_retrykit import PolicyError, Retrier
from celery_retrykit.alerts import conditions, delivery, webhooks
from celery_retrykit.alerts.conditions import SOURCES
from celery_retrykit.alerts.tracking import Superseded, Tracker
from celery_retrykit.background.leader import Election
from celery_retrykit.operations.requeue.actions import Requeuer
from celery_retrykit.settings import Settings
from django_retrykit import alerts as django_alerts
from django_retrykit import signals
from django_retrykit.models import FailedJob, Incident
from tests.admin.test_jobs import fail
from tests.cli.test_commands import park, run
from tests.project import tasks
from tests.support.needs import free_port, program, until


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(conditions, "QUIET_FOR", 0)
    monkeypatch.setattr(delivery, "BETWEEN_MESSAGES", 0)


def announce(site):
    delivery.send_alerts(site.runtime)


def subjects(site):
    announce(site)
    return [message.subject.removeprefix("[Django] ").partition(":")[0] for message in mail.outbox]


@pytest.fixture
def mailing(make_site):
    with make_site("memory://", retrykit={"MAIL_ADMINS": True, "SITE_URL": "https://shop.test/"}) as site:
        yield site


@pytest.fixture
def hook():
    """A server that answers with each of its `answers` in turn, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            answer, body = (
                server.answers.pop(0) if server.answers else 200,
                self.rfile.read(int(self.headers["Content-Length"])),
            )
            if answer == "hang":
                return self.rfile.read()  # until the sender gives up
            server.got += [json.loads(body)] * (answer == 200)
            self.send_response(answer)
            self.send_header("Location", "/elsewhere")
            return self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.got, server.url = [], [], f"http://127.0.0.1:{server.server_port}/T0/private"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_incident_opens_grows_tenfold_is_cleared_and_returns(mailing, key):
    jobs = [fail(key)]
    assert subjects(mailing) == subjects(mailing) == ["Incident opened"]
    for words in (
        "Failed jobs now: 1",
        f"https://shop.test/admin/django_retrykit/failedjob/?fingerprint={jobs[0].fingerprint}",
    ):
        assert words in mail.outbox[0].body
    jobs += [fail(key) for _ in range(8)]
    assert len(subjects(mailing)) == 1
    fail(key).requeue()
    fail(key)
    assert subjects(mailing)[1:] == ["Incident has grown"]
    FailedJob.objects.all().discard()
    assert len(subjects(mailing)) == 2  # one is requeued
    FailedJob.objects.get(status="requeued").discard()
    assert subjects(mailing)[2:] == ["Incident cleared"]
    fail(key)
    assert subjects(mailing)[3:] == ["Incident is back"]


def test_the_first_surge_is_one_alert(mailing, key, monkeypatch):
    monkeypatch.setattr(conditions, "QUIET_FOR", 60)
    fail(key)
    assert subjects(mailing) == []
    monkeypatch.setattr(conditions, "AT_LAST", 0)
    for _ in range(12):
        assert subjects(mailing) == ["Incident opened"]
        fail(key)


def test_many_incidents_make_one_mail_a_minute(mailing, key, monkeypatch):
    monkeypatch.setattr(delivery, "BETWEEN_MESSAGES", 60)
    for first in "abcde":
        for second in "abcd":
            fail(key, f"fail:{first}{second}")
    assert (subjects(mailing), "And 5 more." in mail.outbox[0].body) == (["20 alerts"], True)
    FailedJob.objects.all().discard()
    fail(key, "fail:later")
    assert subjects(mailing) == ["20 alerts", "20 all-clears"]
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 61)
    assert subjects(mailing)[2:] == ["Incident opened"]


def test_what_an_earlier_release_has_announced_is_not_announced_again(mailing, key):
    job = fail(key)
    Incident.objects.update(is_open=True)
    assert subjects(mailing) == []
    job.discard()
    assert (subjects(mailing), Incident.objects.get().is_open) == (["Incident cleared"], False)


def test_two_leaders_at_once_send_one_mail(mailing, key, monkeypatch):
    fail(key)
    late, send = Tracker(mailing.runtime), django_alerts._mail

    def send_slowly(alerts):
        announce(mailing)  # a second leader looks while the mail server answers
        send(alerts)

    monkeypatch.setattr(django_alerts, "_mail", send_slowly)
    announce(mailing)
    with pytest.raises(Superseded):  # a third was frozen all that time
        late.look(SOURCES, mailing.runtime)
    assert subjects(mailing) == ["Incident opened"]


def test_a_receiver_that_raises_gets_it_again_and_no_other_does(local, key):
    heard, failures = [], [OSError("pager")]

    def flaky(signal, count, link, **_):
        if failures:
            raise failures.pop()
        heard.append(("flaky", signal is signals.incident_opened, count, "fingerprint=" in link))

    def steady(alert, **_):
        heard.append(("steady", alert.news))

    connected = [
        (signals.incident_opened, flaky),
        (signals.incident_cleared, flaky),
        (signals.alert_raised, steady),
    ]
    for signal, receiver in connected:
        signal.connect(receiver)
    try:
        job = fail(key)
        announce(local)
        job.discard()
        until(lambda: announce(local) or len(heard) == 4)
    finally:
        for signal, receiver in connected:
            signal.disconnect(receiver)
    assert [each[1:] for each in heard if each[0] == "flaky"] == [(True, 1, True), (False, 0, True)]
    assert [each[1] for each in heard if each[0] == "steady"] == ["opened", "cleared"]


@pytest.mark.parametrize("database", ["sqlite", None], ids=["tables", "redis"])
@pytest.mark.parametrize("trouble", [500, 302, "hang"])
@pytest.mark.long
def test_a_webhook(make_site, hook, key, database, trouble, monkeypatch, caplog):
    hook.answers.append(trouble)
    with make_site("redis", database, retrykit={"ALERT_WEBHOOKS": f" {hook.url}\n"}) as site:
        tasks.play.apply((key, ["fail:<!channel> @here `x` hunter22"]), {"token": "hunter22"})
        with monkeypatch.context() as briefly:  # a post that is answered too late would be made again
            briefly.setattr(webhooks, "TIMEOUT", 0.3)
            announce(site)
        Requeuer(site.runtime).discard(site.rows()[0].job_id, 0)
        until(lambda: announce(site) or len(hook.got) == 2)
    opened, cleared = hook.got
    assert "&lt;!channel&gt; @\u200bhere 'x' ********" in opened["text"]
    assert (opened["alerts"][0]["count"], bool(opened["alerts"][0]["link"])) == (1, bool(database))
    assert ("Incident cleared" in cleared["text"], "hunter22" in str(hook.got), "private" in caplog.text) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize(
    "address", ["hooks.test/x", "file:///etc/passwd", "https://a b", "https://me:pw@hooks.test"]
)
def test_an_address_that_is_none(address):
    with pytest.raises(PolicyError, match="starts with https://"):
        Settings(ALERT_WEBHOOKS=[address])


def test_a_breaker_a_batch_and_late_jobs(make_site, key, monkeypatch):
    monkeypatch.setattr(conditions, "STAYS_OPEN", 0.01)
    with make_site(retrykit={"MAIL_ADMINS": True}) as site:
        Retrier(
            {"max_attempts": 1, "breaker": {"name": "bank", "window": 1}}, recover=lambda error: None
        ).call(lambda: 1 / 0)
        until(lambda: subjects(site) == ["Breaker stays open"])
        fail(key)
        batch = FailedJob.objects.all().requeue(rate=1).batch
        batch.pause("ada")
        assert subjects(site)[1:] == ["Incident opened"]
        site.runtime.batches.save(
            dataclasses.replace(batch.load(), note="5 of the first 5 jobs keep failing")
        )
        assert subjects(site)[2:] == ["Requeue paused"]
        park(site, "late", -100)
        assert subjects(site)[3:] == ["Jobs are late"]


def test_health(make_site):
    with make_site() as site:
        assert (run("health")[0], "No worker is alive" in run("health")[1]) == (1, True)
        Election(site.runtime, lambda: [site.queue]).renew()
        assert run("health") == (
            0,
            "broker: ok\nredis: ok\ndatabase: ok\nworkers: ok\nlateness: ok\nsilence: ok\n",
        )
        park(site, "late", -100)
        assert "overdue" in run("health", "--json")[1]
    with make_site(f"redis://127.0.0.1:{free_port()}"):
        assert (run("health")[0], "takes no message" in run("health")[1]) == (1, True)


def test_the_prometheus_rules(tmp_path):
    rules = files("celery_retrykit") / "prometheus_rules.yml"
    series = {
        "retrykit_failed_jobs": "0+0x5 10+10x30",
        "retrykit_lateness_seconds": "0x40",
        "retrykit_waiting_jobs": "0x40",
    }
    firing = {
        "exp_labels": {"severity": "warning"},
        "exp_annotations": {"summary": "Jobs are giving up; 50 are failed."},
    }
    expected = [
        ("3m", "RetrykitJobsAreGivingUp", []),
        ("10m", "RetrykitJobsAreGivingUp", [firing]),
        ("20m", "RetrykitSilent", []),
    ]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": [
            {"eval_time": at, "alertname": name, "exp_alerts": alerts} for at, name, alerts in expected
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": [case]}))
    for words in (["check", "rules", str(rules)], ["test", "rules", tmp_path / "test.yml"]):
        result = subprocess.run([program("promtool"), *words], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    served = (files("celery_retrykit") / "background/metrics.py").read_text()
    assert [
        name for name in re.findall(r"retrykit_\w+", rules.read_text()) if f'"{name}"' not in served
    ] == []
