import shutil

import pytest

from celery_retrykit import RequeueError, force_breaker, pause, waiting_jobs
from celery_retrykit.diagnosis.doctor import examine
from celery_retrykit.operations.requeue.batches import run_batches
from django_retrykit.models import FailedJob
from tests.admin.test_search import wait
from tests.cli.test_commands import run
from tests.operations.privacy.conftest import beside
from tests.project import tasks
from tests.support import ledger
from tests.support.people import Person
from tests.support.site import sqlite

PRODUCTION = {"ENVIRONMENT": "production"}


def copy_of(site):
    database = sqlite(site.folder)
    shutil.copy(site.config["database"]["NAME"], database["NAME"])
    return database


@pytest.mark.slow
def test_staging_on_the_same_redis_keys_leaves_production_alone(make_site, key):
    settings = PRODUCTION | {"TASKS": {"play": {"breaker": {"name": "bank"}}}}
    with make_site(retrykit=settings) as site:
        site.worker()
        waiting = tasks.play.delay(key, ["later:1h", "ok"])
        site.until(lambda: list(waiting_jobs()))
        with beside(site, copy_of(site), ENVIRONMENT=" Staging") as staging:
            assert [next(waiting_jobs()).cancel(), next(waiting_jobs()).run_now()] == [False, False]
            assert "production" in run("waiting", "--task", "play", "--cancel")[1]
            force_breaker("bank", "open")
            pause("*")
            assert any(
                "('production') shares the key prefix" in each.problem for each in examine(staging.app)
            )
        assert next(waiting_jobs()).run_now()
        assert site.ended(waiting) == site.ended(tasks.play.delay(f"{key}2", ["ok"])) == "done"


def test_doctor_sees_a_neighbour_that_has_no_name(make_site):
    def shared(site):
        return [each.level for each in examine(site.app) if "shares the key prefix" in each.problem]

    with make_site() as site:
        database = copy_of(site)
        assert shared(site) == shared(site) == []
        with beside(site, database) as other:
            assert shared(other) == ["danger"]


@pytest.mark.slow
def test_a_restored_dump_sends_nothing_by_itself(make_site, key):
    with make_site("memory://", retrykit=PRODUCTION) as production:
        for name in ("batched", "failed"):
            tasks.play.apply((f"{key}{name}", ["giveup", "ok"]), task_id=name)
        assert run("requeue", "batched", "--rate", "5")[0] == 0
        wait(production, "parked")
        next(waiting_jobs()).run_now()
        with beside(production, ENVIRONMENT=None) as unnamed:
            wait(unnamed, "everyone's")
            next(job for job in waiting_jobs() if job.task_id != "parked").run_now()
        database = copy_of(production)
    with make_site("rabbitmq", database, retrykit={"ENVIRONMENT": "staging"}) as staging:
        staging.app.AsyncResult("parked").forget()  # other tests have used this id and this backend
        run_batches(staging.runtime)
        staging.worker(queues=[production.queue])
        assert staging.ended(staging.app.AsyncResult("everyone's")) == "done"
        assert ([job.task_id for job in waiting_jobs()], ledger.count(f"{key}batched")) == (["parked"], 1)

        job, ada = staging.job("failed"), Person("ada")
        with pytest.raises(RequeueError, match="production"):
            job.requeue()
        assert ("production" in run("requeue", "failed")[1], "staging" in ada.open("overview/")) == (
            True,
            True,
        )
        asked = ada.ask("requeue", [job])
        asked.send()
        assert ("production" in asked, FailedJob.objects.get(pk=job.pk).status) == (True, "failed")
        asked.send(any_environment="1")
        assert staging.row("failed", "resolved").environment == "staging"
        assert run("waiting", "--task", "play", "--run-now", "--any-environment")[0] == 0
        assert staging.ended(staging.app.AsyncResult("parked")) == "done"


def test_leases_that_another_environment_has_left_hide_none_of_ours(make_site):
    with make_site(retrykit=PRODUCTION) as site:
        with beside(site, ENVIRONMENT="staging") as staging:
            wait(staging, "theirs")
            assert staging.runtime.redis_parking.claim(next(waiting_jobs()).key, 0)
        wait(site, "ours")
        assert site.runtime.redis_parking.claim(next(waiting_jobs()).key, 0)
        assert [job.task_id for job in site.runtime.redis_parking.lease(1, 10)] == ["ours"]
