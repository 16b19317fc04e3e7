import re

import pytest
from django.contrib.admin.models import LogEntry

from django_retrykit.models import FailedJob
from tests.admin.conftest import JOBS
from tests.project import tasks
from tests.support.needs import free_port
from tests.task.test_durable import sent

HTML = "<script>alert(1)</script>"


def fail(key, step="giveup", *extra, **options):
    return FailedJob.objects.get(task_id=tasks.play.apply((key, [step], *extra), **options).id)


def act(client, action, jobs, query="", **fields):
    data = {"action": action, "_selected_action": [job.pk for job in jobs], **fields}
    return client.post(JOBS + query, data, follow=True).text


def statuses():
    return list(FailedJob.objects.order_by("pk").values_list("status", flat=True))


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("q=OSError", 1),
        ("q=timed+OUT", 1),
        ("q=first-id", 1),
        ("q=play", 2),
        ("q=%25", 0),
        ("reason__exact=gave_up", 1),
        ("queue=hooks", 1),
        ("task_name=other", 0),
    ],
)
def test_search_and_filters(local, staff, key, query, found):
    fail(key, "fail:timed out", task_id="first-id", queue="hooks")
    fail(key)
    assert len(staff("view").get(f"{JOBS}?{query}").context["cl"].result_list) == found


def test_the_detail_page_and_its_escaping(local, staff, key):
    job = fail(key, f"fail:{HTML}", {HTML: HTML}, task_id=HTML, queue=HTML)
    client = staff("view", "requeue")
    confirmation = act(client, "requeue", [job])
    act(client, "requeue", [job], post="yes")
    detail = client.get(f"{JOBS}{job.pk}/change/").text
    for words in (
        "Attempt 3 failed",
        "Waited 50 ms",
        "Gave up: exhausted",
        "in perform",
        key,
        "Requeued by staff-view-requeue",
    ):
        assert words in detail
    for page in (detail, confirmation, client.get(JOBS).text):
        assert "&lt;script&gt;" in page
        assert HTML not in page
    assert client.get(f"{JOBS}nope/change/").status_code == 404


@pytest.mark.parametrize(("action", "status"), [("requeue", "requeued"), ("discard", "discarded")])
def test_an_action_asks_first_then_acts_once_and_is_logged(local, staff, key, action, status):
    jobs, client = [fail(key) for _ in range(3)], staff("view", action)
    assert f"{action.capitalize()} 2 jobs?" in act(client, action, jobs[:2])
    assert statuses() == ["failed"] * 3
    assert f"2 jobs {status}." in act(client, action, jobs[:2], post="yes")
    assert f"2 jobs skipped: {status} by staff-view-{action}." in act(client, action, jobs[:2], post="yes")
    assert statuses() == [status, status, "failed"]
    assert len(sent(local)) == 2 * (action == "requeue")
    assert sorted(LogEntry.objects.values_list("object_id", flat=True)) == [str(job.pk) for job in jobs[:2]]


def test_a_whole_filter(local, staff, key):
    jobs = [fail(key, step) for step in ("fail", "giveup", "fail")]
    act(staff("view", "discard"), "discard", jobs[:1], "?q=OSError", post="yes", select_across="1")
    assert statuses() == ["discarded", "failed", "discarded"]


def test_a_second_click_does_not_requeue_a_job_that_has_failed_again(local, staff, key):
    local.app.conf.task_always_eager = True
    job, client = fail(key), staff("view", "requeue")
    as_of = re.search(r'name="as_of" value="([\d.]+)"', act(client, "requeue", [job]))[1]
    for _ in range(2):
        act(client, "requeue", [job], post="yes", as_of=as_of)
    assert FailedJob.objects.get().generation == 1


def test_each_action_needs_its_own_permission(local, staff, key):
    job = fail(key)
    viewer = staff("view")
    for client, action in (
        (viewer, "requeue"),
        (viewer, "discard"),
        (staff("view", "requeue", "change"), "discard"),
        (staff("view", "discard"), "requeue"),
    ):
        act(client, action, [job], post="yes")
    assert "Requeue" not in viewer.get(f"{JOBS}{job.pk}/change/").text
    for page in (f"{job.pk}/change/", f"{job.pk}/delete/", "add/"):
        assert viewer.post(JOBS + page, {"post": "yes", "status": "resolved"}).status_code == 403
    assert staff().get(f"{JOBS}{job.pk}/change/").status_code == 403
    forged = {"action": "requeue", "_selected_action": job.pk, "post": "yes"}
    assert staff("requeue", "view", enforce_csrf_checks=True).post(JOBS, forged).status_code == 403
    assert statuses() == ["failed"]


def test_with_the_broker_down_the_person_is_told(make_site, staff, key):
    with make_site(f"redis://127.0.0.1:{free_port()}"):
        assert "could not be sent to the broker" in act(
            staff("view", "requeue"), "requeue", [fail(key)], post="yes"
        )
        assert FailedJob.objects.get().send_at is not None


def test_a_pickle_is_not_opened(local, staff, key, monkeypatch):
    job = fail(key, serializer="pickle")
    monkeypatch.setattr("kombu.serialization.loads", None)
    assert "opened only by a worker" in staff("view").get(f"{JOBS}{job.pk}/change/").text
