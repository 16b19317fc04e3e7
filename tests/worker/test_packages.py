"""Other packages' tasks under PROTECT, unedited."""

import pytest

from tests.cli.test_commands import run
from tests.project import package_tasks as tasks
from tests.project.app import READY
from tests.support import ledger


@pytest.fixture(scope="module")
def site(make_site, redis_server):
    conf = {"ONCE": {"backend": "celery_once.backends.Redis", "settings": {"url": redis_server.url}}}
    with make_site(retrykit={"PROTECT": True}, include=["tests.project.package_tasks"], conf=conf) as site:
        site.worker()
        yield site


@pytest.mark.parametrize(("name", "runs"), [("singleton", 1), ("once", 3)])
def test_a_lock_holds_until_the_failure_and_its_row_can_be_requeued(site, key, name, runs):
    task, script = getattr(tasks, name), ["gate+fail"] * runs + ["ok"]
    result = task.delay(key, script)
    assert task.delay(key, script).id in (result.id, None)
    ledger.write(f"{key}.open")
    job = site.job(result.id)
    site.ended(result)
    job.requeue()
    site.row(result.id, "resolved")
    assert ledger.count(key) == runs + 1
    again = site.until(lambda: (sent := task.delay(key, script)).id not in (result.id, None) and sent)
    assert site.ended(again) == "done"


def test_a_retry_that_singletons_own_lock_swallows_has_a_row(site, key):
    row = site.row(tasks.retrying_singleton.delay(key, ["fail"]).id)
    assert (row.reason, ledger.count(key)) == ("gave_up", 1)


def test_batches_are_left_alone(site, key):
    for _ in range(3):
        tasks.batches.delay(key)
    site.until(lambda: sum(batch["size"] for batch in ledger.read(key)) == 3)
    assert "It cannot be protected: it has a Strategy of its own" in run("doctor", "--verbose")[1]


def test_a_tenants_job_stays_in_its_schema_with_its_keys_and_its_row_is_shared(make_site, key):
    policies = {"unique_in_schema": {"unique": True}, "idempotent_in_schema": {"idempotency": {"key": "key"}}}
    with make_site("redis", "postgresql", retrykit={"PROTECT": True, "TASKS": policies}) as site:
        sender = site.spawn("-m", "tests.tenants.project", key)
        assert sender.process.wait(60) == 0, sender.log()
        site.spawn(
            "-m", "celery", "-A", "tests.tenants.project", "worker", "-c", "1", "--without-mingle"
        ).wait_for(READY)
        site.job(key).requeue()
        site.row(key, "resolved")
        assert [run["schema"] for run in ledger.read(key)] == ["acme"] * 3
        for name in (*policies, "durable_in_schema"):  # with a policy, each tenant has sent one key twice
            assert [run["schema"] for run in ledger.read(key + name)] == ["acme", "globex"]
