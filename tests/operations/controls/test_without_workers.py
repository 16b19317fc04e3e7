"""Pauses and revokes hold although no worker was there to hear of them, or a new one cannot read the database."""

import time

import pytest
from django.db import connection, transaction

from celery_retrykit import pause, resume, waiting_jobs
from celery_retrykit.jobs.control_snapshots import snapshot_in_redis
from celery_retrykit.messages.compose import compose
from celery_retrykit.stores.control_cache import ActiveControls
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import park
from tests.operations.privacy.conftest import NEW
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.dumps import places


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], ids=["Redis tells", "another worker tells"])
def test_a_worker_that_starts_while_the_database_is_down_knows_the_pauses(make_site, key, broker):
    with (
        servers.PostgreSQL() as database,
        make_site(
            broker,
            database.database(),
            include=["tests.tweaks.patient_asker"],
            conf={"control_exchange": key},
        ) as site,
    ):
        pause("play", key="partner=globex")
        other = site.worker() if broker == "rabbitmq" else None
        database.stop()
        connection.close()
        worker = site.worker()
        assert "so a copy of them is used" in worker.log()
        if other:
            other.kill()
        paused = tasks.play.delay(key, ["ok"], partner="globex")
        assert site.ended(tasks.play.delay(f"{key}other", ["ok"], partner="acme"), 120) == "done"
        assert (f"[{paused.id}] received" in worker.log(), ledger.read(key)) == (True, [])
        database.start()
        resume("play", key="partner=globex")
        assert (site.ended(paused, 120), ledger.count(key)) == ("done", 1)


def test_the_copy_in_redis_follows_commits_and_stays_encrypted(make_site):
    with make_site(retrykit={"ENCRYPTION_KEYS": [NEW]}) as site:
        copy = snapshot_in_redis(site.runtime)
        with transaction.atomic():
            pause("play")
            transaction.set_rollback(True)
        assert copy.read() is None
        pause("play", key="planted")
        resume("play", key="planted")
        (known,) = ActiveControls.of(site.runtime.controls.opened(copy.read().records)).pauses
        assert (known.key, known.is_on, places(site, "planted")) == ("planted", False, [])


@pytest.mark.slow
@pytest.mark.parametrize("servers_", [("redis", None), ("rabbitmq", "sqlite")], ids=["redis", "database"])
def test_a_parked_job_that_is_revoked_while_no_worker_runs_is_cancelled(make_site, key, servers_):
    with make_site(*servers_) as site:
        for name in ("revoked", "leased", "kept"):
            envelope = compose(tasks.play, key + name, (key + name, ["ok"]), {})
            park(site.runtime, store := site.runtime.parking[0], envelope, Wait(time.time()))
            if name == "leased":  # by a dispatcher that has died since
                (own,) = [job.key for job in store.waiting() if job.task_id == key + name]
                leased = store.claim(own, 3600)
        revoked = site.app.AsyncResult(f"{key}revoked")
        revoked.revoke()
        site.app.control.revoke([f"{key}leased", "no such job"])
        assert (site.state(revoked), [job.task_id for job in waiting_jobs()]) == ("REVOKED", [f"{key}kept"])
        store.release([leased], 0)
        site.worker()
        assert site.ended(site.app.AsyncResult(f"{key}kept")) == "done"
        site.until(lambda: site.state(site.app.AsyncResult(f"{key}leased")) == "REVOKED")
        assert site.ended(tasks.play.delay(f"{key}last", ["ok"])) == "done"
        assert ledger.read(f"{key}revoked") + ledger.read(f"{key}leased") == []
