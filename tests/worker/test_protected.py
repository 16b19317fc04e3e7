"""Plain tasks under PROTECT: what they gain. test_as_stock.py has what they keep."""

import pytest

from celery_retrykit import waiting_jobs
from tests.admin.conftest import JOBS, staff  # noqa: F401
from tests.project import plain_tasks as plain
from tests.project import tasks
from tests.support import ledger, servers

SETTINGS = {
    "PROTECT": True,
    "PROTECT_EXCEPT": "*.left_out",
    "TASKS": {"ruled.*": {"max_attempts": 5, "backoff": "20ms", "idempotency": True}},
    "ALIASES": {"shop.older": "shop.old", "shop.old": "shop.mail"},
}
INCLUDE = ["tests.project.plain_tasks"]


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def site(request, make_site, redis_server):
    options = {"retrykit": SETTINGS | {"REDIS_URL": redis_server.url}, "include": INCLUDE}
    options["conf"] = {"accept_content": ["json", "application/x-signed"]}
    with make_site(request.param, task_cls="tests.project.plain_tasks:InAContext", **options) as site:
        site.main = site.worker(queues=["other"])
        yield site
        assert site.main.alive()


def send(site, name, key, *script, **options):
    return site.app.send_task(name, (key, script), **options)


def is_forking(site):
    return len(site.main.family()) > 1


def test_a_failure_has_a_row_that_can_be_requeued(site, key):
    result = send(site, "shop.retrying", key, "fail", "fail", "fail", "ok")
    job = site.job(result.id)
    assert (job.reason, job.attempts, [event["event"] for event in job.history]) == (
        "exhausted",
        3,
        ["attempt"] * 3 + ["gave_up"],
    )
    site.ended(result)
    job.requeue()
    site.row(result.id, "resolved")
    assert (site.ended(result), ledger.count(key), ledger.count(f"{key}.context")) == ("done", 4, 4)


def test_a_serializer_of_the_projects_own(site, key):
    result = plain.signed.delay(key, ("fail",) * 3 + ("ok",))
    site.job(result.id).requeue()
    assert (site.row(result.id, "resolved").attempts, ledger.count(key)) == (3, 4)


def test_a_task_that_is_taken_out_and_celerys_own(site, key):
    for result in (
        send(site, "shop.left_out", key, "fail"),
        site.app.send_task("celery.accumulate", (), {"index": 1}),
    ):
        site.ended(result)
        assert (site.state(result), site.rows(result.id)) == ("FAILURE", [])


def test_a_class_that_is_registered_late_with_a_request_of_its_own(site, key):
    assert site.row(send(site, "shop.report", key, "fail").id).reason == "not_retryable"
    site.until(lambda: ledger.count(f"{key}.request") == 1)


@pytest.mark.parametrize(
    ("name", "runs"),
    [("shop.mail", 1), ("shop.late", 1), ("ours.payment", 1), ("ours.with_options", 3), ("ruled.own", 3)],
)
def test_a_killed_child(site, key, staff, name, runs):  # noqa: F811
    if not is_forking(site):
        pytest.skip("this pool has no children")
    result = send(site, name, key, "kill", link_error=tasks.errback.s(key=key))
    job = site.job(result.id)
    site.until(lambda: site.state(result) == "FAILURE")
    assert (job.reason, ledger.count(key)) == ("crashed", runs)
    assert "may have done part of its work" in staff(key[:8], "view").get(f"{JOBS}{job.pk}/change/").text


def test_a_task_that_asks_to_run_again_after_a_crash_is_bounded(site, key):
    if not is_forking(site):
        pytest.skip("this pool has no children")
    assert (site.row(send(site, "shop.looping", key, "kill").id).reason, ledger.count(key)) == ("crashed", 3)


def test_a_first_message_that_expires_is_skipped(site, key):
    result = send(site, "shop.mail", key, "ok", countdown=0.6, expires=0.5)
    site.ended(result)
    assert (site.state(result), site.rows(result.id), ledger.count(key)) == ("REVOKED", [], 0)


def test_the_same_message_sent_twice_runs_twice(site, key):
    for runs in (1, 2):
        send(site, "shop.mail", key, "ok", task_id=key)
        site.until(lambda runs=runs: ledger.count(key) == runs)


def test_a_policy_takes_the_place_of_its_options(site, key):
    row = site.row(send(site, "ruled.own", key, "fail").id)
    assert (row.attempts, {run["limit"] for run in ledger.read(key)}) == (5, {4})
    assert site.ended(site.app.send_task("ruled.aware", (f"{key}2",))) == 5


def test_a_retry_task_with_celerys_options(site, key):
    assert (site.row(send(site, "ours.with_options", key, "fail").id).reason, ledger.count(key)) == (
        "exhausted",
        3,
    )
    assert site.row(send(site, "ours.with_options", f"{key}2", "memory").id).attempts == 1


def test_a_long_retry_is_parked(site, key):
    result = send(site, "shop.slowly", key, "fail", "ok")
    (job,) = site.until(lambda: [job for job in waiting_jobs() if job.task_id == result.id])
    assert (job.why, site.state(result), job.run_now(), site.ended(result)) == (
        "retry",
        "RETRY",
        True,
        "done",
    )


@pytest.mark.parametrize("name", ["shop.mail", "ours.payment", "shop.old"])
@pytest.mark.parametrize("then", ["run", "revoke"])
def test_a_first_wait_is_parked(site, key, name, then):
    result = send(site, name, key, "ok", countdown=86400)
    (job,) = site.until(lambda: [job for job in waiting_jobs() if job.task_id == result.id])
    assert job.why == "scheduled"
    job.run_now() if then == "run" else result.revoke()
    site.ended(result)
    site.until(lambda: result.id not in [job.task_id for job in waiting_jobs()])
    site.ended(site.app.send_task("shop.mail", (f"{key}2", ["ok"])))
    assert (site.state(result), ledger.count(key)) == (("SUCCESS", 1) if then == "run" else ("REVOKED", 0))


def test_an_old_name_and_another_queue(site, key):
    result = send(site, "shop.older", key, "fail")
    job = site.job(result.id)
    assert (job.task_name, job.requeue(queue=" other "), job.queue) == ("shop.mail", True, "other")
    assert site.row(result.id, generation=1).queue == "other"


def test_a_retry_outlives_the_broker(make_site, key):
    with servers.Redis() as redis, make_site(redis.url, retrykit={"PROTECT": True}, include=INCLUDE) as site:
        worker, result = site.worker(), plain.retrying.delay(key, ["gate+fail", "ok"])
        site.until(lambda: ledger.read(key))
        redis.kill()
        ledger.write(f"{key}.open")
        site.until(site.runtime.database.parking.count)
        redis.start()
        site.until(lambda: ledger.count(key) == 2, 60)
        assert (worker.alive(), site.rows(result.id), ledger.read(key)[1]["retries"]) == (True, [], 1)


def test_without_django_the_setting_alone_protects(make_site, key):
    with make_site(
        "redis", None, retrykit={"PROTECT": ["generated.*"]}, tasks=["tests.project.generated_tasks"]
    ) as site:
        site.worker()
        assert (
            site.row(site.app.send_task("generated.0", (["value"], []), task_id=key).id).exception_message
            == "value"
        )
