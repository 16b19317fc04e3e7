"""The console's pages, their permissions, and the secrets that none of them shows."""

import html
import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.core import mail
from django.db import connection
from django.test import override_settings
from django.test.utils import CaptureQueriesContext

from celery_retrykit import breakers, force_breaker, waiting_jobs
from celery_retrykit.alerts.delivery import send_alerts
from celery_retrykit.background.leader import Election
from celery_retrykit.jobs import retention
from celery_retrykit.operations.requeue import batches
from celery_retrykit.redaction import MASK
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.trends import RETRY, Event, this_minute
from django_retrykit.models import FailedJob
from tests.admin.conftest import JOBS
from tests.admin.test_jobs import act, fail
from tests.cli.test_commands import park
from tests.project import tasks
from tests.support.needs import free_port
from tests.support.people import Person

PAGES = [
    "",
    "overview/",
    "overview/?span=week",
    "incidents/",
    "batches/",
    "waiting/",
    "breakers/",
    "policies/",
    "trends/",
    "trends/?span=month&task=play",
    "activity/",
    "pauses/",
]


@pytest.mark.parametrize("database", ["sqlite", "postgresql", "mariadb"])
def test_secrets(make_site, staff, database, caplog, monkeypatch):
    with make_site("redis", database, retrykit={"REDACT": ["iban"], "MAIL_ADMINS": True}) as site:
        secrets = [uuid4().hex for _ in range(5)]

        @site.app.task(
            base=tasks.RetryTask, shared=False, name="leaky", policy={"max_attempts": 2, "redact": "note"}
        )
        def leaky(api_token, order, iban, note):
            raise OSError(
                f"refused {api_token} {order} {iban} {note} at https://me:{secrets[4]}@example.test"
            )

        leaky.apply((secrets[0], {"items": [{"PassWord": secrets[1]}]}, secrets[2]), {"note": secrets[3]})
        site.app.tasks.unregister("leaky")  # a web server need not have the task
        job, client = FailedJob.objects.get(), staff("view", "change", "requeue")
        batch = FailedJob.objects.all().requeue(rate=1).batch
        monkeypatch.setattr("celery_retrykit.alerts.conditions.QUIET_FOR", 0)
        send_alerts(site.runtime)
        pages = [*PAGES, f"{job.pk}/change/", f"{job.pk}/edit/", f"batches/{batch.id}/"]
        responses = [client.get(JOBS + page) for page in pages]
        assert {response.status_code for response in responses} == {200}
        ours = [record.getMessage() for record in caplog.records if record.name == "celery_retrykit"]
        seen = "".join(
            [*(r.text for r in responses), act(client, "requeue", [job]), mail.outbox[0].body, *ours]
        )
        assert f"refused {MASK}" in seen
        for secret in secrets:
            assert secret not in seen
            assert not client.get(f"{JOBS}?q={secret[:12]}").context["cl"].result_list
        assert client.get(f"{JOBS}?q=OSERROR+refused").context["cl"].result_list
        assert client.get(f"{JOBS}?message__contains=a").status_code == 400

        assert client.post(f"{JOBS}{job.pk}/reveal/").status_code == 403
        trusted = staff("view", "reveal")
        assert trusted.get(f"{JOBS}{job.pk}/reveal/").status_code == 302
        revealed = trusted.post(f"{JOBS}{job.pk}/reveal/").text
        assert all(secret in revealed for secret in secrets[:4])
        assert "Secrets revealed by staff-view-reveal" in revealed
        assert LogEntry.objects.get().change_message == "Revealed its secrets."


def test_the_unnamed_arguments_of_an_unknown_task_are_masked(local, staff, key):
    job = fail(key)
    local.app.tasks.unregister("play")
    FailedJob.objects.update(parameters=[])
    assert key not in staff("view").get(f"{JOBS}{job.pk}/change/").text


def test_every_page_and_action_checks_its_permission(make_site, staff, key):
    with make_site() as site:
        job, viewer = fail(key), staff("view")
        batch = FailedJob.objects.all().requeue(rate=1).batch
        park(site, "parked", 3600)
        force_breaker("bank", "open")
        stranger, parked, (breaker,) = staff(), next(waiting_jobs()), breakers()
        for page in [*PAGES, f"batches/{batch.id}/"]:
            assert (
                stranger.get(JOBS + page, follow=True).status_code,
                viewer.get(JOBS + page, follow=True).status_code,
            ) == (403, 200)
        assert "Overview" in viewer.get("/admin/").text
        assert [c.get("/admin/django_retrykit/overview/").status_code for c in (stranger, viewer)] == [
            403,
            200,
        ]
        assert staff("view", "change").get(f"{JOBS}{job.pk}/edit/").status_code == 403

        operator = staff("view", "requeue", "discard")
        operator_user = operator.session["_auth_user_id"]
        Permission.objects.get(codename="force_breaker").user_set.add(operator_user)
        for page, data, done in [
            (f"batches/{batch.id}/", {"action": "pause"}, lambda: batch.load().status == "paused"),
            (f"batches/{batch.id}/", {"action": "resume"}, lambda: batch.load().status == "trying"),
            (f"batches/{batch.id}/", {"action": "cancel"}, lambda: batch.load().status == "cancelled"),
            (
                "waiting/",
                {"action": "run", "key": parked.key},
                lambda: next(waiting_jobs()).due_at < parked.due_at,
            ),
            ("waiting/", {"action": "cancel", "key": parked.key}, lambda: not list(waiting_jobs())),
            ("breakers/", {"id": breaker.id, "state": "closed"}, lambda: breakers()[0].state == "closed"),
            ("breakers/", {"name": "bank", "state": "open"}, lambda: breakers()[0].forced),
        ]:
            assert viewer.post(JOBS + page, data).status_code == 403
            operator.get(JOBS + page, data)
            assert not done()
            operator.post(JOBS + page, data)
            assert done()
        assert LogEntry.objects.count() == 7


def test_the_overview_counts_warns_and_outlives_redis(make_site, staff, key):
    with make_site() as site:
        client = staff("view")
        for order in range(3):
            fail(
                key,
                f"fail:order {order}a7 of user{order}@example.test at https://shop.test/{'abc'[order]} timed out",
            )
        fail(key, "fail:bad currency")
        park(site, "parked", 3600)
        site.runtime.trends.add({Event(this_minute(), "play", RETRY): 1})
        context = client.get(f"{JOBS}overview/").context
        assert (context["failed"], context["backlog"].waiting, [c.count for c in context["causes"]]) == (
            4,
            1,
            [3, 1],
        )
        assert [(name, total) for name, total, *_ in context["chart"]["series"]] == [
            ("retries", 1),
            ("failures", 4),
        ]
        assert sum(bar.value for bar in context["causes"][0].trend) == 3
        assert "No worker or dispatcher is alive" in context["concerns"][0].text
        Election(site.runtime).renew()
        assert "No worker is alive" in client.get(f"{JOBS}overview/").text
        Election(site.runtime, lambda: ["other"]).renew()
        assert "No worker with retrykit reads the queue" in client.get(f"{JOBS}overview/").text
    with make_site(f"redis://127.0.0.1:{free_port()}"):
        for page in (
            "overview/",
            "jobs/",
            "jobs/?q=7",
            "?q=7",
            "waiting/",
            "queues/",
            "workers/",
            "breakers/",
            "pauses/",
        ):
            text = Person("ada").open(page).text
            assert (
                text.count("takes no message."),
                re.findall("Error|Cannot reach|does not answer", text),
            ) == (1, [])


def test_the_number_of_queries_does_not_grow_with_the_rows(local, staff, key):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            for page in [*PAGES, "?q=boom"]:
                client.get(JOBS + page)
        return len(captured)

    client = staff("view")
    fail(key)
    queries()  # Django asks a new connection whether it supports JSON
    with_one = queries()
    for word in "abcdefgh":
        fail(key, f"fail:{word}")
    assert queries() == with_one


def test_the_dry_run(local, staff, key):
    jobs = [fail(key), FailedJob.objects.get(task_id=tasks.mutate.apply((key,)).id)]
    tasks.step.apply((0, key, ["giveup"]))
    local.app.tasks.unregister("step")
    page = html.unescape(act(staff("view", "requeue"), "requeue", jobs, select_across="1"))
    for words in ("The task no longer exists", "missing a required argument: 'items'", "Ready", local.queue):
        assert words in page


def test_large_selections_are_paced_unless_the_rate_is_cleared(local, staff, key, monkeypatch):
    monkeypatch.setattr("django_retrykit.admin.actions.LARGE", 1)
    monkeypatch.setattr("celery_retrykit.operations.requeue.pacing.TRIAL", 1)
    jobs, client = [fail(key), fail(key)], staff("view", "requeue")
    assert 'name="rate" value="10"' in act(client, "requeue", jobs)
    assert "is not a rate" in act(client, "requeue", jobs, post="yes", rate="1,5")
    assert "Requeue of 2 jobs" in act(client, "requeue", jobs, post="yes")
    assert "is to send them" in act(client, "requeue", jobs, post="yes", rate=" ")
    assert all(job.requeue() for job in jobs)
    batches.run_batches(local.runtime)  # finds its rows taken
    assert list(FailedJob.objects.values_list("generation", flat=True)) == [1, 1]


def test_a_very_large_requeue_is_a_batch_even_with_no_rate(local, key, monkeypatch):
    monkeypatch.setattr("django_retrykit.models.jobs.AT_ONCE", 2)
    for _ in range(3):
        fail(key)
    requeued = FailedJob.objects.all().requeue()
    assert (requeued, requeued.batch.receipt().not_sent) == (3, 3)
    batches.run_batches(local.runtime)
    assert requeued.batch.receipt().waiting == 3
    assert FailedJob.objects.none().requeue(rate=5) == 0


STORED = {
    "amount": Decimal("19.90"),
    "id": uuid4(),
    "at": datetime(2030, 1, 31, 9, 30, tzinfo=UTC),
    "blobs": [b"text", b"\xff\x00"],
    "odd": "a\x00\ud800\xa0\r\n",
    "accounts": [{"name": "a", "password": "first"}, {"name": "b", "password": "second"}],
    "url": "https://me:hunter2@example.test/",
}


def edit(staff, key, change):
    """The job's keyword arguments after an edit, or the complaint."""
    job = FailedJob.objects.get(task_id=tasks.play.apply((key, ["giveup"]), STORED).id)
    client, page = staff("view", "change", "requeue"), f"{JOBS}{job.pk}/edit/"
    text = html.unescape(re.search(r"<textarea[^>]*>(.*)</textarea>", client.get(page).text, re.DOTALL)[1])
    text = change(text) if callable(change) else json.dumps(json.loads(text) | change)
    response = client.post(page, {"arguments": text.replace("\n", "\r\n"), "generation": 0})
    job.refresh_from_db()
    if job.status == "failed":
        return response.context["error"]
    return get_runtime().codec.load(bytes(job.message)).payload()[1]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (str, {}),
        ({"amount": " 5.10 "}, {"amount": Decimal("5.10")}),
        (lambda text: text.replace('"19.90"', "5.10"), {"amount": Decimal("5.10")}),
        ({"id": "A" * 32, "new": 1.5}, {"id": type(uuid4())("a" * 32), "new": 1.5}),
        ({"at": "2031-01-01 00:00Z"}, {"at": datetime(2031, 1, 1, tzinfo=UTC)}),
        ({"blobs": ["new", "AQI="]}, {"blobs": [b"new", b"\x01\x02"]}),
        ({"accounts": [{"name": "b", "password": MASK}]}, {"accounts": STORED["accounts"][1:]}),
        (
            lambda text: text.replace('"b"', '"c"'),
            {"accounts": [STORED["accounts"][0], {"name": "c", "password": "second"}]},
        ),
        ({"url": "https://example.test/"}, {"url": "https://example.test/"}),
    ],
)
def test_an_edit_keeps_types_and_untouched_secrets(local, staff, key, change, expected):
    assert repr(edit(staff, key, change)) == repr(STORED | expected)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"amount": "19,90"}, "amount is a Decimal"),
        ({"amount": "NaN"}, "amount is a Decimal"),
        ({"at": "2031-01-01"}, "needs its offset"),
        ({"url": f"https://{MASK}@elsewhere.test/"}, "still has a mask"),
        ({"copy": MASK}, "still has a mask"),
        (lambda text: text.replace(MASK, MASK[1:], 1), "still has a mask"),
        ({"amount": None}, "would be null"),
        ({"accounts": [{"name": "c", "password": MASK}]}, "unclear whose secret"),
        (lambda text: text.replace('"amount"', "\u201camount\u201d"), "Not JSON at line 6"),
        (lambda text: text.replace('"amount"', '"url"'), "'url' is given twice"),
        (lambda text: text.replace('"script"', '"scrpt"'), "missing a required argument: 'script'"),
        (lambda text: "[]", "one JSON object"),
        (lambda text: "[" * 100_000, "nested too deeply"),
    ],
)
def test_a_bad_edit_names_its_cause(local, staff, key, change, complaint):
    assert complaint in edit(staff, key, change)


def test_a_pickle_cannot_be_edited(local, staff, key):
    job = fail(key, serializer="pickle")
    response = staff("view", "change", "requeue").post(
        f"{JOBS}{job.pk}/edit/", {"arguments": "{}"}, follow=True
    )
    assert "cannot be edited" in response.text


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ({}, {"failed", "requeued"}),
        ({"RETENTION": None}, None),
        ({"RETENTION": "60 days"}, None),
        ({"RETENTION": {"failed": "1d", "resolved": None}}, {"requeued", "resolved"}),
    ],
)
def test_retention(local, key, setting, kept):
    statuses = {"failed", "requeued", "resolved", "recovered", "discarded"}
    for status in statuses:
        FailedJob.objects.filter(pk=fail(key).pk).update(
            status=status, changed_at=datetime.now(UTC) - timedelta(31)
        )
    fresh = fail(key)
    fresh.discard()
    with override_settings(RETRYKIT=setting):
        retention.prune(local.runtime)
    assert set(FailedJob.objects.exclude(pk=fresh.pk).values_list("status", flat=True)) == (kept or statuses)
    assert FailedJob.objects.filter(pk=fresh.pk).exists()
