"""Long waits, which are spent in a store."""

import pytest
from celery import chord
from celery.exceptions import ChordError

from celery_retrykit import waiting_jobs
from celery_retrykit.stores.parking import Parked
from tests.project import tasks
from tests.support import ledger

pytestmark = pytest.mark.slow

SETUPS = {
    "redis": ("redis", "sqlite", {}),
    "redis without django": ("redis", None, {}),
    "redis, parked in mariadb": ("redis", "mariadb", {"PARKING": "database"}),
    "rabbitmq and postgresql": ("rabbitmq", "postgresql", {}),
}


@pytest.fixture(scope="module", params=SETUPS)
def site(request, make_site):
    broker, database, settings = SETUPS[request.param]
    with make_site(broker, database, retrykit={"PARK_AFTER": "500ms", **settings}) as site:
        site.main = site.worker()
        yield site
        assert site.main.alive()


def parked(result):
    return [job for job in waiting_jobs() if job.task_id == result.id]


def test_a_long_wait_leaves_the_worker_and_is_never_early(site, key):
    result = tasks.play.delay(
        key, ["later:1h", "later:1.5s", "ok"]
    )  # the first wait is long enough to be seen
    (job,) = site.until(lambda: parked(result))
    assert site.runtime.parking[0].keys(job.key) == [job.key]
    assert (job.task_name, job.why, site.state(result)) == ("play", "retry", "RETRY")
    assert job.run_now()
    assert site.ended(result) == "done"
    _, second, third = ledger.read(key)
    assert third["at"] - second["at"] >= 1.5
    site.until(lambda: not site.runtime.parking[0].keys(job.key))


def test_run_now(site, key):
    result = tasks.play.delay(key, ["later:1h", "ok"])
    (job,) = site.until(lambda: parked(result))
    assert job.run_now()
    assert site.ended(result) == "done"
    assert not job.cancel()


def test_cancel_tells_the_chord(site, key):
    result = chord([tasks.play.s(key, ["later:1h"]).set(task_id=key)], tasks.plain.s())()
    (job,) = site.until(lambda: parked(site.app.AsyncResult(key)))
    assert job.cancel()
    assert not job.run_now()
    assert isinstance(site.ended(result), ChordError)


def test_a_revoke_cancels_a_parked_job(site, key):
    result = tasks.play.delay(key, ["later:1h"])
    site.until(lambda: parked(result))
    result.revoke()
    site.until(lambda: not parked(result) and site.state(result) == "REVOKED")


def test_a_revoke_during_a_run_cancels_the_wait_after_it(site, key):
    result = tasks.play.delay(key, ["gate+later:1h"])
    site.until(lambda: ledger.read(key))
    site.app.control.revoke(result.id, reply=True, limit=1, timeout=10)
    ledger.write(f"{key}.open")
    site.main.wait_for(f"play[{result.id}]: cancelled while it waited")
    assert (parked(result), site.state(result)) == ([], "REVOKED")


def test_a_revoked_id_is_replaced_at_a_requeue(site, key):
    from celery_retrykit.jobs import revocations
    from celery_retrykit.operations.requeue.actions import Requeuer

    result = tasks.play.delay(key, ["giveup", "ok"])
    row = site.row(result.id)
    result.revoke()
    site.until(lambda: revocations.revoked(site.runtime, [result.id]))
    Requeuer(site.runtime).requeue(row.job_id, row.generation)
    assert site.row(row.job_id, "resolved").task_id == ledger.read(key)[1]["id"] != result.id


def test_bad_entries_block_no_other(site, key):
    store = site.runtime.parking[0]
    for name, message in (("damaged", b"\x00junk"), ("newer", b'{"v": 99}\n')):
        store.park(Parked(key=f"{name}{key}", task_id=name + key, task_name="play", message=message), 0)
    assert site.ended(tasks.play.delay(key, ["later:600ms", "ok"])) == "done"
    assert site.row(f"damaged{key}").reason == "undecodable"
    assert store.keys(f"newer{key}")


def test_the_dispatcher_alone_sends_parked_jobs_and_unsent_requeues(make_site, key, monkeypatch):
    with make_site(retrykit={"PARK_AFTER": 0}) as site:
        worker = site.worker()
        waits, failed = tasks.play.delay(key, ["later:1h"]), tasks.play.delay(f"{key}2", ["giveup"])
        job = site.job(failed.id)
        site.until(lambda: parked(waits))
        worker.stop()
        with monkeypatch.context() as patch:  # as if the web process died at the commit
            patch.setattr(type(site.runtime.failures), "after_commit", lambda *_: None)
            job.requeue()
        parked(waits)[0].run_now()
        dispatchers = [site.celery("retrykit", "dispatch") for _ in range(2)]
        site.until(lambda: site.rows(failed.id)[0].send_at is None and not site.runtime.parking[0].count())
        for dispatcher in dispatchers:
            dispatcher.wait_for("Dispatching").stop()
            assert dispatcher.process.returncode == 0
        assert site.runtime.redis.llen(site.queue) == 2


def test_with_nowhere_to_park_a_long_wait_passes_in_hops(make_site, key):
    discarding = {"TASKS": {name: {"on_give_up": "discard"} for name in ("play",)}}
    with make_site("memory://", None, retrykit=discarding) as site:
        import time
        from datetime import datetime

        from celery_retrykit.messages.compose import compose
        from celery_retrykit.messages.header import Header
        from celery_retrykit.sending.message import OutgoingMessage
        from celery_retrykit.sending.submit import submit

        due = time.time() + 3600
        submit(site.runtime, OutgoingMessage(compose(tasks.play, key, (key, ["ok"]), {}), due))
        with site.app.connection_for_read() as connection:
            headers = connection.default_channel.basic_get(site.queue).headers
        assert datetime.fromisoformat(headers["eta"]).timestamp() < time.time() + 31
        assert Header.read(headers["retrykit"], key).not_before == due


def test_a_message_that_arrives_before_its_time_waits_on(site, key):
    import time

    from celery_retrykit.messages.compose import compose

    envelope = compose(tasks.play, key, (key, ["ok"]), {})
    site.runtime.publisher.publish(
        envelope.with_headers(envelope.header().but(not_before=time.time() + 3600))
    )
    (job,) = site.until(lambda: parked(site.app.AsyncResult(key)))
    assert ledger.read(key) == []
    job.run_now()
    assert site.ended(site.app.AsyncResult(key)) == "done"
