"""Steps and loops on real workers, through kills, deploys, outages and requeues."""

import json

import pytest
from click.testing import CliRunner
from django.contrib.auth.models import Group
from django.test import override_settings

from celery_retrykit import RequeueError, erase
from celery_retrykit.cli import retrykit
from celery_retrykit.testing import load_job
from django_retrykit.models import ProgressEntry
from tests.project import resuming_tasks as tasks
from tests.project.resuming_tasks import ran
from tests.support import ledger, servers
from tests.support.site import Site

pytestmark = pytest.mark.slow
OPTIONS = {"include": [tasks.__name__], "retrykit": {"PROTECT": ["plain.*"]}, "dead_after": 1}


@pytest.fixture(
    scope="module", params=[("redis", "postgresql"), ("rabbitmq", "mariadb"), ("redis", None)], ids=str
)
def site(request, make_site):
    with make_site(*request.param, **OPTIONS) as site:
        site.worker(concurrency=2)
        yield site


def command(site, *words):
    return CliRunner().invoke(retrykit, words, obj=site.app)


def has_no_progress(site):
    return not list(site.runtime.progress.unfinished())


def test_a_killed_job_runs_no_finished_step_again(site, key):
    atomic = {"invoice": ["kill", "fail", "ok"]} if site.runtime.database else {}
    assert site.ended(tasks.steps.delay(key, mail=["kill", "snooze:0.1", "ok"], **atomic)) == "ch_1"
    assert ran(key) == ["charge", *["invoice"] * 3 * len(atomic), "mail", "mail", "mail"]
    if atomic:
        assert Group.objects.filter(name__startswith=key).count() == 1
    site.until(lambda: has_no_progress(site))


@pytest.mark.parametrize(
    ("task", "choice", "charges", "result"),
    [
        (tasks.steps, ["--step", "skip", "--result", '{"id": "ch_by_hand"}'], 1, "ch_by_hand"),
        (tasks.plain_steps, ["--step", "run"], 2, "ch_1"),
    ],
    ids=["skip", "run"],
)
def test_a_person_decides_on_a_step_that_was_cut_off(site, key, task, choice, charges, result):
    job = task.delay(key, charge=["kill", "ok"])
    row = site.row(job.id)
    assert (row.reason, "The step 'charge' began" in row.exception_message) == ("crashed", True)
    assert "nobody has said whether" in command(site, "requeue", job.id, "--dry-run").output
    command(site, "requeue", job.id)
    site.row(job.id, generation=1)
    assert "charge: interrupted" in command(site, "show", job.id).output
    assert command(site, "requeue", job.id, *choice).exit_code == 0
    site.row(job.id, "resolved")
    assert (site.ended(job), ran(key)) == (result, ["charge"] * charges + ["mail"])
    assert len({run["step_key"] for run in ledger.read(key)[:-1]}) == 1


@pytest.mark.parametrize(("options", "charges"), [([], 1), (["--afresh"], 2)])
def test_a_requeue_resumes_unless_it_is_told_to_start_afresh(site, key, options, charges):
    job = tasks.plain_steps.delay(key, mail=["kill", "ok"])
    site.row(job.id)
    assert "no interrupted step" in command(site, "requeue", job.id, "--step", "skip").output
    assert command(site, "requeue", job.id, *options).exit_code == 0
    site.row(job.id, "resolved")
    assert (ran(key).count("charge"), ran(key).count("mail")) == (charges, 2)
    site.until(lambda: has_no_progress(site))


def test_a_discard_deletes_the_progress_and_an_export_replays_from_it(site, key, tmp_path):
    job = tasks.steps.delay(key, mail=["giveup", "ok"])
    site.row(job.id)
    (path := tmp_path / "job.jsonl").write_text(line := command(site, "export", job.id).stdout)
    assert (json.loads(line)["v"], "ch_1" in line, "s3cret" in line) == (2, True, False)
    assert (
        "s3cret" not in command(site, "show", job.id).output + command(site, "show", job.id, "--json").output
    )
    assert (load_job(path).replay(), load_job(path).run().result) == ("ch_1", "ch_1")
    assert (ran(key).count("charge"), has_no_progress(site)) == (1, False)
    command(site, "discard", job.id)
    assert has_no_progress(site)


def test_a_saved_state_survives_more_kills_than_the_policy_allows(site, key):
    scripts = {str(number): ["kill", "ok"] for number in range(1, 6)}
    assert site.ended(tasks.own_loop.delay(key, 6, **scripts)) == 6
    assert ran(key) == [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_loop_repeats_about_a_second_after_a_kill(site, key):
    assert site.ended(tasks.loop.delay(key, 30, 0.1, **{"25": ["kill", "ok"]})) == sum(range(30))
    assert 31 <= len(ran(key)) <= 41


def test_async_steps(site, key):
    job = tasks.async_steps.delay(key, b=["fail", "ok"], c=["kill"])
    assert ("'c'" in site.row(job.id).exception_message, ran(key)) == (True, ["a", "b", "b", "c"])
    command(site, "discard", job.id)


@pytest.mark.parametrize(
    ("broker", "pool", "task"),
    [
        ("redis", "prefork", tasks.loop),
        ("rabbitmq", "threads", tasks.plain_loop),
        ("redis", "solo", tasks.plain_loop),
    ],
    ids=["prefork", "threads on rabbitmq", "solo"],
)
def test_deploys_stop_a_loop_at_the_next_item_and_spend_no_attempt(make_site, key, broker, pool, task):
    with make_site(broker, **OPTIONS) as site:
        job = task.delay(key, 400, 0.01, **{"399": ["gate"]})
        for stop in (
            lambda worker: worker.stop(),
            lambda worker: (site.app.control.shutdown(), worker.process.wait(60)),
        ):
            worker, before = site.worker("-P", pool), len(ran(key))
            site.until(lambda before=before: len(ran(key)) > before)
            if len(ran(key)) > 300:  # on a busy machine, the loop may be nearly done
                ledger.write(f"{key}.open")
            worker.stop() if pool == "solo" else stop(worker)  # a solo worker hears no command during a job
        assert site.state(job) == "RETRY" or ledger.count(f"{key}.open")
        ledger.write(f"{key}.open")
        site.worker("-P", pool)
        assert (site.ended(job), ran(key)) == (sum(range(400)), list(range(400)))
        assert ({run["attempt"] for run in ledger.read(key)}, site.rows()) == ({1}, [])


def test_a_job_outlives_more_killed_workers_than_the_policy_allows(make_site, key):
    with make_site("rabbitmq", **OPTIONS) as site:
        looping = tasks.own_loop.delay(
            key, 5, **{str(number): ["killworker", "ok"] for number in range(1, 5)}
        )
        for _ in range(4):
            site.worker(wait=False).process.wait(120)
        plain = tasks.late_steps.delay(f"{key}2", mail=["killworker", "ok"])
        site.worker(wait=False).process.wait(120)
        site.worker()
        assert (site.ended(looping), ran(key)) == (5, [0, 1, 1, 2, 2, 3, 3, 4, 4])
        assert (site.ended(plain), ran(f"{key}2")) == ("ch_1", ["charge", "mail", "mail"])


def test_with_the_database_down_the_job_waits_and_keeps_its_result(tmp_path, redis_server, key):
    with (
        servers.PostgreSQL() as database,
        Site(tmp_path, redis_server.url, redis_server.url, database.database(), **OPTIONS) as site,
    ):
        site.worker()
        job = tasks.steps.delay(key, charge=["gate"])
        site.until(lambda: ran(key))
        database.stop()
        ledger.write(f"{key}.open")
        site.until(lambda: site.state(job) == "RETRY")
        assert ran(key) == ["charge"]
        database.start()
        assert (site.ended(job), ran(key)) == ("ch_1", ["charge", "mail"])
        assert {run["attempt"] for run in ledger.read(key)} == {1}


def test_progress_is_encrypted_rotated_and_erased_and_an_edit_asks(make_site, key):
    old, new = "o" * 40, "n" * 40
    with make_site(**OPTIONS | {"retrykit": {"ENCRYPTION_KEYS": [old]}}) as site:
        site.worker()
        first, second = (site.job(tasks.steps.delay(key + n, email=n, mail=["giveup"]).id) for n in "ab")
        assert not any("ch_1" in entry.data for entry in ProgressEntry.objects.all())
        with pytest.raises(RequeueError, match="resumes or starts afresh"):
            first.requeue(kwargs={"email": "c"})
        assert first.requeue(kwargs={"email": "c"}, afresh=False)
        site.row(first.task_id, "resolved")
        assert ran(f"{key}a") == ["charge", "mail", "mail"]
        with override_settings(RETRYKIT=site.config["retrykit"] | {"ENCRYPTION_KEYS": [new, old]}):
            assert command(site, "rotate-keys").exit_code == 0
        with override_settings(RETRYKIT=site.config["retrykit"] | {"ENCRYPTION_KEYS": [new]}):
            assert "charge: done" in command(site, "show", second.task_id).output
            assert erase(email="b").rows == 1
            assert has_no_progress(site)
