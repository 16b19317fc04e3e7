"""Each older release, taken from git, stores jobs in every way that it can. This release must finish them, once."""

import subprocess
from functools import cache

import pytest
from django.core.management import call_command

from celery_retrykit import clear_override, force_breaker, resume, waiting_jobs
from celery_retrykit.operations.requeue.actions import Requeuer
from celery_retrykit.operations.requeue.batches import RequeueBatch
from celery_retrykit.stores.facts import Erased, Revoked
from tests.cli.test_commands import run
from tests.project.app import READY
from tests.support import ledger, servers
from tests.support.needs import until
from tests.support.site import ROOT, Site, sqlite

pytestmark = pytest.mark.slow

COMMITS = {"0.1.0": "b7edf72", "0.2.0": "e463341"}
ENCRYPTED = {"ENCRYPTION_KEYS": ["a key that is long enough to be one"], "ENVIRONMENT": "production"}
IN_THE_DATABASE = {"PARKING": "database"}
POLICY = {"max_attempts": 3, "backoff": 3600}
GUARDS = {
    "breaker": {"breaker": True},
    "budget": {"budget": {"ratio": 0.25, "min_per_second": 0}, "backoff": 0.1},
    "concurrency": {"concurrency": {"limit": 1}},
    "idempotency": {"idempotency": {"key": "group"}},
}
SINCE_0_2 = {"rate": {"rate": "1000/s"}, "paused": {}, "unique": {"unique": {"key": "group"}}}


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @cache
    def unpack(version):
        command = ["git", "archive", COMMITS[version], "celery_retrykit", "django_retrykit"]
        if subprocess.run(["git", "cat-file", "-e", COMMITS[version]], cwd=ROOT).returncode:
            pytest.skip(f"the git history lacks version {version}")
        folder = tmp_path_factory.mktemp("release")
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        (folder / "tests").symlink_to(ROOT / "tests")
        return str(folder)

    return unpack


def use_the_old_release(site, key):
    def step(name):
        ledger.write(f"{key}.{name}")

    web = site.spawn("-m", "tests.formats.old_release", key).wait_for("finished: the tables")
    worker = site.worker(wait=False)
    # Its two jobs hold their permits until it is killed. Nobody reads their queue after that.
    blocked = site.celery("worker", "-P", "threads", "-c", "2", "-Q", f"{site.queue}.blockers")
    worker.wait_for(READY)
    blocked.wait_for(READY)
    step("with_a_worker")
    web.wait_for("finished: with_a_worker")
    worker.stop()
    step("with_only_a_dispatcher")
    web.wait_for("finished: with_only_a_dispatcher")
    blocked.kill()
    step("with_no_worker")
    return web.wait_for("finished: with_no_worker")


@pytest.mark.parametrize(
    ("version", "database", "settings"),
    [
        pytest.param("0.1.0", None, {}, id="0.1.0-redis"),
        pytest.param("0.1.0", "mariadb", IN_THE_DATABASE, id="0.1.0-mariadb"),
        pytest.param("0.2.0", None, ENCRYPTED, id="0.2.0-redis-encrypted"),
        pytest.param("0.2.0", "sqlite", {}, id="0.2.0-redis-and-sqlite"),
        pytest.param("0.2.0", "postgresql", IN_THE_DATABASE | ENCRYPTED, id="0.2.0-postgresql-encrypted"),
    ],
)
def test_this_release_finishes_what_an_older_one_stored(
    request, tmp_path, source_of, key, version, database, settings
):
    source, has_0_2 = source_of(version), version != "0.1.0"
    if database:
        database = (
            sqlite(tmp_path)
            if database == "sqlite"
            else request.getfixturevalue(f"{database}_server").database()
        )
    policies = {"plain": {}, **GUARDS, **(SINCE_0_2 if has_0_2 else {})}
    settings = settings | {"TASKS": {f"upgrade.{task}": POLICY | policy for task, policy in policies.items()}}
    if has_0_2 and database:
        settings["OUTBOX"] = True
    jobs = ["row", "retry", "due", "snooze", "queued", "budget", "breaker0", "breaker1", "idempotency0"]
    jobs += ["late", "concurrency0", "concurrency1", *(f"batch{number}" for number in range(8))]
    if has_0_2:
        jobs += [
            "scheduled",
            "unique",
            "unique-queued",
            "unique-late",
            "rate0",
            "rate1",
            "paused0",
            "paused1",
        ]
        jobs += ["unsent"] if database else []
    options = {"tasks": ["tests.project.upgrade_tasks"], "is_migrated": True}

    def runs(job):
        return ledger.read(f"{key}-{job}")

    def successes():
        return {job: [each["source"] for each in runs(job) if each["step"] == "ok"] for job in jobs}

    def wait_for(*names):
        def left():
            return [job for job, sources in successes().items() if job in names and not sources]

        until(lambda: not left(), 60, lambda: f"finished: {left()}\n{site.logs()}")

    with (
        servers.Redis() as redis,
        Site(tmp_path, redis.url, redis.url, database, settings, **options) as site,
    ):
        with site.configured(source=source):
            web = use_the_old_release(site, key)
        assert ([each["source"] for each in runs("row")], any(successes().values())) == ([source], False)
        if database:
            call_command("migrate", verbosity=0, skip_checks=True)
        ledger.write(f"{key}.after_the_migration")
        assert web.process.wait(60) == 0, web.log()
        if has_0_2:
            for name, group in (("unique", "once"), ("unique-queued", "queued")):
                assert site.app.send_task("upgrade.unique", ("ok",), {"group": group}).id == f"{key}-{name}"
            (erased,) = ledger.read(f"{key}.erased")
            assert site.runtime.facts.known([Erased(erased["job_id"])])
        assert site.runtime.facts.known([Revoked(f"{key}-revoked")])
        site.worker()

        # What needs nobody's help.
        wait_for("due", "queued", "concurrency0", "concurrency1", "idempotency0")
        assert not any(successes().get(job) for job in ("retry", "snooze", "breaker0", "rate0", "paused0"))
        site.until(lambda: f"{key}-row" in run("list", "--json", "--arg", "group=findable")[1], 60)

        # What an operator ends.
        row = site.row(f"{key}-row")
        assert Requeuer(site.runtime).requeue(row.job_id, row.generation)
        force_breaker("upgrade.breaker", "closed")
        if has_0_2:
            assert resume("upgrade.paused")
            assert clear_override("upgrade.rate")
        for job in waiting_jobs():
            if job.why in ("retry", "snooze", "scheduled"):
                assert job.run_now()

        def earn_budget():
            site.ended(site.app.send_task("upgrade.budget", ("ok",)))
            return successes()["budget"]

        site.until(earn_budget, 60)
        wait_for(*jobs)
        site.until(
            lambda: (
                {row.status for row in site.rows() if row.reason != "erased"} == {"resolved"}
                and not list(waiting_jobs())
            )
        )
        assert successes() == {job: [str(ROOT)] for job in jobs}
        assert [site.ended(site.app.AsyncResult(f"{key}-{job}")) for job in jobs] == [
            f"{key}-{job}" for job in jobs
        ]
        (batch,) = site.runtime.batches.latest(2)
        site.until(lambda: RequeueBatch(site.runtime, batch.id).receipt().succeeded == 8)
