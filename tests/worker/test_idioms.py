"""What people write in Celery tasks means the same in a RetryTask."""

import pytest
from celery import chord
from celery.exceptions import ChordError

from celery_retrykit import waiting_jobs
from tests.project import tasks
from tests.support import ledger


@pytest.fixture(scope="module")
def site(make_site):
    with make_site(retrykit={"TASKS": {"falls_back": {"max_attempts": 9}}}) as site:
        site.main = site.worker()
        yield site


def test_the_last_try_check_and_a_note_in_place_of_an_error(site, key):
    result = tasks.falls_back.apply_async((key,), link_error=tasks.errback.s(key))
    assert (site.ended(result), ledger.count(key), ledger.read(f"{key}.errback")) == ("fallback", 9, [])
    assert {entry["signal"] for entry in ledger.read(f"{result.id}.signals")} == {"retry"}
    assert "not ready" in site.main.log()


def test_options_for_the_transport(site, key):
    site.ended(tasks.retries_with.delay(key, {"MessageGroupId": "g", "retry": True, "retry_policy": {}}))
    assert [run["group"] for run in ledger.read(key)] == [None, "g"]


def test_a_link_and_a_new_id(site, key):
    options = {"link": tasks.plain.s(key=f"{key}.link"), "task_id": key}
    tasks.retries_with.delay(key, options, 7)
    assert site.ended(site.app.AsyncResult(key)) == 7
    site.until(lambda: ledger.read(f"{key}.link"))


def test_a_new_value_replaces_the_old_by_position_or_by_name(site, key):
    assert site.ended(tasks.retries_with.delay(key, {"args": [key, {}, 2]}, foo=1)) == 2
    assert site.ended(tasks.retries_with.delay(key, {"kwargs": {"foo": 2}}, 1)) == 2


def test_a_rejected_message_comes_back_as_redelivered(site):
    assert site.ended(tasks.rejects_once.delay()) == "done"
    assert tasks.rejects_once.apply().result == "done"


@pytest.mark.parametrize("how", ["revoke", "cancel"])
@pytest.mark.parametrize("inside_a_chain", [False, True])
def test_ending_a_parked_member_that_was_sent_with_pickle(site, key, how, inside_a_chain):
    member = tasks.play.s(key, ["later:1h"]).set(task_id=key, serializer="pickle")
    body = tasks.plain.s().on_error(tasks.errback.s(key))
    result = chord([member | tasks.plain.s() if inside_a_chain else member, tasks.plain.s(1)], body)()
    (job,) = site.until(lambda: [job for job in waiting_jobs() if job.task_id == key])
    job.cancel() if how == "cancel" else site.app.AsyncResult(key).revoke()
    assert isinstance(site.ended(result), ChordError)
    site.ended(tasks.plain.delay(0))
    assert site.state(site.app.AsyncResult(key)) == "REVOKED"
    assert [ledger.count(key + what) for what in ("", ".errback", ".revoked")] == [1, 1, 1]
