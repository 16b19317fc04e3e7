"""Rows on each database, written by a real worker."""

import os

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test import Client

from tests.project import tasks
from tests.support import ledger


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "mariadb", "mariadb in latin1"])
def site(request, make_site):
    database = request.param
    if database == "mariadb in latin1":
        database = request.getfixturevalue("mariadb_server").database("latin1")
    with make_site("redis", database) as site:
        site.name, site.main, site.admin = request.param, site.worker(), Client()
        site.admin.force_login(User.objects.create_superuser("admin"))
        yield site
        assert site.main.alive()


@pytest.mark.parametrize(
    ("kind", "type_ends", "message"),
    [
        ("nul", "ValueError", r"a\x00b"),
        ("surrogate", "ValueError", r"a\ud800b"),
        ("huge", "ValueError", "xxxend"),
        ("emoji", "ValueError", "sold out \N{ROCKET}"),
        ("needs_two", "tests.project.tasks.NeedsTwo", "1 and 2"),
        ("lock", "tests.project.tasks.HoldsLock", "locked"),
        ("unprintable", "tests.project.tasks.Unprintable", "__str__ raised"),
        ("causes", "ValueError", "layer 2999"),
        ("long_name", "EEE", "long"),
        ("group", "ExceptionGroup", "several"),
    ],
)
def test_no_error_stops_the_row_or_its_page(site, kind, type_ends, message):
    job = site.job(tasks.odd.delay(kind).id)
    if "latin1" in site.name:
        message = message.replace("\N{ROCKET}", r"\U0001f680")
    assert (job.reason, job.attempts) == ("exhausted", 2)
    assert job.exception_type.endswith(type_ends)
    assert message in job.exception_message
    assert len(job.exception_message) <= 4096
    for page in ("", f"{job.pk}/change/"):
        assert site.admin.get(f"/admin/django_retrykit/failedjob/{page}").status_code == 200


def test_no_argument_stops_the_row_and_the_message_stays_whole(site, key):
    big = os.urandom(2_500_000).hex()  # past the packet limit of the tests' MariaDB
    result = tasks.step.apply_async(([big, "\x00\ud800\N{ROCKET}"], key, ["giveup", "ok"]), task_id=key * 10)
    site.until(lambda: [row for row in site.rows() if row.task_id.startswith(key)])
    job = site.job(site.rows()[0].job_id)
    assert site.admin.get(f"/admin/django_retrykit/failedjob/{job.pk}/change/").status_code == 200
    job.requeue()
    assert site.ended(result) == [[big, "\x00\ud800\N{ROCKET}"], "done"]


def test_dead_connection(site):
    if site.name != "sqlite":
        assert site.row(tasks.cut_off.delay().id).exception_message == "the real error"
    assert "Cannot write" not in site.main.log()


RACER = """
import django, sys, time
django.setup()
import tests.project.app
from django_retrykit.models import FailedJob
from tests.support import ledger
jobs = list(FailedJob.objects.filter(task_id__startswith=sys.argv[1]))
ledger.write(sys.argv[1] + ".ready")
while len(ledger.read(sys.argv[1] + ".ready")) < 2:
    time.sleep(0.001)
ledger.write(sys.argv[1] + ".won", count=sum(job.requeue() for job in jobs))
"""


def test_two_processes_requeue_each_row_once(site, key):
    ids = [tasks.play.apply_async((f"{key}{n}", ["giveup"]), task_id=f"{key}{n}").id for n in range(15)]
    for task_id in ids:
        site.row(task_id)
    assert [racer.process.wait(60) for racer in [site.spawn("-c", RACER, key) for _ in range(2)]] == [0, 0]
    assert sum(entry["count"] for entry in ledger.read(f"{key}.won")) == 15
    for task_id in ids:
        site.row(task_id, generation=1)
    assert {len(ledger.read(task_id)) for task_id in ids} == {2}


REFUSE = {
    "sqlite": "CREATE TRIGGER picky BEFORE INSERT ON {0} WHEN NEW.traceback LIKE '%forbidden%' "
    "BEGIN SELECT RAISE(ABORT, 'no'); END",
    "postgresql": "ALTER TABLE {0} ADD CONSTRAINT picky CHECK (traceback NOT LIKE '%forbidden%')",
    "mysql": "ALTER TABLE {0} ADD CONSTRAINT picky CHECK (traceback NOT LIKE '%forbidden%')",
}


def test_a_row_that_can_never_be_written_makes_way_for_one_with_just_the_message(site, key):
    connection.cursor().execute(REFUSE[connection.vendor].format("django_retrykit_failedjob"))
    result = tasks.play.delay(key, ["fail:forbidden"] * 3 + ["ok"])
    job = site.job(result.id)
    assert (job.reason, job.attempts, job.exception_type) == ("exhausted", 3, "builtins.OSError")
    assert "could not be stored" in job.exception_message
    job.requeue()
    site.row(result.id, "resolved")


def test_parking_does_not_join_a_transaction_that_the_task_left_open(make_site):
    with make_site("redis", "postgresql", retrykit={"PARKING": "database"}) as site:
        site.worker("-P", "solo", "--include", "tests.tweaks.keeps_connections")
        result = tasks.leave_a_transaction_open.delay()
        assert [job.task_id for job in site.until(lambda: list(site.runtime.parking[0].waiting()))] == [
            result.id
        ]
