"""A copy of the database sends nothing until a person decides."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
from django.core import mail
from django.db import connection

from celery_retrykit import waiting_jobs
from celery_retrykit.alerts.delivery import send_alerts
from celery_retrykit.background.duties import Background
from celery_retrykit.jobs import rows
from celery_retrykit.messages.compose import compose
from celery_retrykit.operations import doubts, held_back
from celery_retrykit.operations.requeue import auto_requeue, batches
from celery_retrykit.sending.unsent_requeues import send_unsent_requeues
from celery_retrykit.stores.starts import StartMark
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.waiting.dispatcher import dispatch_due
from celery_retrykit.waiting.parking import to_parked
from django_retrykit.models import TrackedJob
from tests.cli.test_commands import run
from tests.operations.test_auto_requeue import POLICY, give_up, succeed
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.people import Person
from tests.tracking.test_server_watch import beside, copy_of, history, started, wipe

INCLUDE = ["tests.tweaks.quick_verdicts", "tests.tweaks.quick_server_watch"]


def park(site, task_id, wait=0, kind=WaitKind.RETRY):
    envelope = compose(tasks.play, task_id, (task_id, ["ok"]), {})
    site.runtime.database.parking.park(to_parked(site.runtime, envelope, Wait(0, kind)), wait)


def sent_after_each_duty(site):
    runtime = site.runtime
    held_back.carry_out(runtime)
    started(site)
    succeed(site, "globex")
    dispatch_due(runtime, runtime.database.parking)
    send_unsent_requeues(runtime)
    auto_requeue.watch_incidents(runtime)
    batches.run_batches(runtime)
    return {json.loads(each)["headers"]["id"] for each in runtime.redis.lrange(site.queue, 0, -1)}


@pytest.fixture
def laptop(make_site, key):
    """A copy with one job of each kind that could be sent. `stored` has their task ids."""
    with make_site(retrykit={"TASKS": {"by.settings": POLICY}, "MAIL_ADMINS": True}) as site:
        started(site)
        park(site, "parked"), park(site, "unsent", kind=WaitKind.UNSENT), park(site, "tomorrow", 86400)
        requeued, in_a_batch, automatic = (give_up(site, key, step) for step in ("giveup", "giveup", "fail"))
        rows.change(
            site.runtime.failures, requeued.job_id, lambda row: replace(row, status="requeued", send_at=1)
        )
        batches.start(site.runtime, [(in_a_batch.job_id, 0)], None, "ada", "a batch")
        database = copy_of(site)
        wipe(site)
        with beside(make_site, site, database=database) as laptop:
            laptop.queue = site.queue
            laptop.app.conf.task_default_queue = site.queue
            laptop.stored = {"parked", "unsent", requeued.task_id, in_a_batch.task_id, automatic.task_id}
            started(laptop)
            yield laptop


def test_a_copy_sends_only_its_own_jobs_and_says_why(laptop):
    park(laptop, "own")
    assert sent_after_each_duty(laptop) == {"own"}
    summary = "Held back: 3 waiting or unsent jobs, 1 requeued job, 1 batch requeue."
    send_alerts(laptop.runtime)
    assert summary in "".join(message.body for message in mail.outbox)
    assert summary in Person("ada").open("overview/")
    for command, expected in (("health", 1), ("doctor", 1), ("confirm", 0)):
        code, output = run(command)
        assert (code, summary in output, "it may be a copy" in output) == (expected, True, True), output
    assert run("confirm", "--send", "--keep-as-rows")[0] == 2
    assert run("confirm", "--send", "--dry-run")[0] == 0
    assert sent_after_each_duty(laptop) == {"own"}


def test_one_click_sends_them(laptop):
    page = Person("ada").open("overview/")
    assert "Bad" in page.person.client.post(page.address.replace("overview", "held-back")).reason_phrase
    assert "A worker will send them" in page.send('name="doubt"', decision="send")
    assert "Nothing changed" in page.send('name="doubt"', decision="keep_as_rows")
    assert sent_after_each_duty(laptop) == laptop.stored
    assert ([job.task_id for job in waiting_jobs()], history(laptop).doubt) == (["tomorrow"], None)
    assert run("confirm", "--send")[0] == 1


def test_one_command_keeps_them_as_rows_for_good(laptop):
    park(laptop, "own")
    assert run("confirm", "--keep-as-rows")[0] == 0
    assert sent_after_each_duty(laptop) == {"own"}
    assert {row.task_id for row in laptop.rows() if row.status == "failed"} == laptop.stored | {"tomorrow"}
    assert (list(waiting_jobs()), doubts.held_back(laptop.runtime)) == ([], None)
    assert "it may be a copy" in laptop.row("parked").exception_message
    assert run("requeue", "parked")[0] == 0
    assert sent_after_each_duty(laptop) == {"own", "parked"}


def test_the_jobs_that_were_running_when_the_dump_was_made_get_rows_and_call_no_handler(make_site, local):
    started(local)
    message = local.runtime.codec.dump(compose(tasks.play, "running", (), {}))
    local.runtime.starts.begin(StartMark("key", "4711", "token", message))
    with beside(make_site, local, database=copy_of(local)) as laptop:
        laptop.runtime.publisher.publish = Mock()
        background = Background(laptop.runtime)
        assert not background._clear_up_after("4711")
        background.servers()
        assert background._clear_up_after("4711")
        background.stop()
        assert (laptop.row("running").reason, laptop.runtime.publisher.publish.called) == ("crashed", False)


@pytest.mark.slow
def test_a_move_takes_one_confirmation_and_a_backup_runs_nothing_again(make_site, key):
    def is_tracked(*states):
        return sorted(TrackedJob.objects.values_list("state", flat=True)) == sorted(states)

    with servers.Redis() as new_redis, make_site(include=INCLUDE) as old:
        started(old)
        queued = tasks.play.delay(key + "queued", ["ok"])
        park(old, key + "parked")
        old.until(lambda: is_tracked("queued"))
        with beside(make_site, old, new_redis.url, include=INCLUDE) as site:
            worker = site.worker(queues=[old.queue])
            assert "deployment has moved" in site.row(queued.id, timeout=90).exception_message
            own = tasks.play.delay(key, ["later:2h"])
            site.until(lambda: own.id in [job.task_id for job in waiting_jobs()])
            assert ledger.count(key + "parked") == 0
            assert "1 waiting or unsent job, 1 missing job" in run("confirm", "--send")[1]
            site.until(lambda: ledger.count(key + "parked") and ledger.count(key + "queued"))
            site.until(lambda: run("health")[0] == 0 and history(site).doubt is None)
            worker.stop()

            finished = tasks.play.delay(key + "finished", ["ok"])
            park(site, key + "finished too")
            site.until(lambda: TrackedJob.objects.filter(task_id=finished.id).exists())
            backup, worker = copy_of(site), site.worker()
            site.until(lambda: ledger.count(key + "finished") and ledger.count(key + "finished too"))
            worker.stop()
            connection.close()
            shutil.copy(backup["NAME"], site.config["database"]["NAME"])
            site.worker()
            assert "restored from a backup" in site.row(finished.id, timeout=90).exception_message
            assert run("confirm", "--keep-as-rows")[0] == 0
            site.row(key + "finished too")
            assert [
                ledger.count(key + name) for name in ("queued", "parked", "finished", "finished too")
            ] == [1] * 4
