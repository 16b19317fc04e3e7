"""Jobs that a broker or Redis forgets, on real servers and workers."""

from contextlib import contextmanager
from unittest import mock

import pytest

from celery_retrykit import pause, resume, waiting_jobs
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.routes import route_to
from django_retrykit.admin.tracked import key_of
from django_retrykit.models import ParkedJob, TrackedJob
from tests.fleet.conftest import run
from tests.project import plain_tasks as plain
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.people import Person
from tests.support.relay import relay

pytestmark = pytest.mark.slow
INCLUDE = ["tests.project.plain_tasks", "tests.tweaks.quick_verdicts"]
PATIENCE = 90


@pytest.fixture(scope="module", params=[("redis", "postgresql"), ("rabbitmq", "mariadb")], ids="-".join)
def site(request, make_site):
    with make_site(*request.param, retrykit={"PROTECT": True}, include=INCLUDE) as site:
        site.worker(concurrency=2)
        yield site


@contextmanager
def channel_of(site):
    with site.app.connection_for_write() as connection:
        yield connection.default_channel


def take(site, queue):
    """As a worker without retrykit that drops the message."""
    with channel_of(site) as channel:
        message = site.until(lambda: channel.basic_get(queue, no_ack=True))
    content = message.body, message.content_type, message.content_encoding
    return Envelope.arrived(*content, message.headers, message.properties, route_to(site.queue))


def lost_row(site, result):
    row = site.row(result.id, timeout=PATIENCE)
    assert row.reason == "lost"
    return row


def test_a_purge_and_a_deleted_queue_end_in_rows_and_a_slow_queue_does_not(site, key, reaches):
    slow, purged, deleted = (tasks.play.apply_async((key + name, ["ok"]), queue=key + name) for name in "spd")
    once = plain.mail.apply_async((key, ["ok"]), queue=key + "p")
    reaches(site, once, "queued")
    with channel_of(site) as channel:
        channel.queue_purge(key + "p")
        channel.queue_delete(key + "d")
        channel.queue_purge(key + "d") if site.runtime.broker.is_redis else None
    for result in (purged, deleted, once):
        assert "It has not run" in lost_row(site, result).exception_message
    assert (reaches(site, slow, "queued").replaced, site.rows(slow.id)) == (None, [])
    site.until(lambda: "Incident opened: lost jobs" in site.processes[0].log(), PATIENCE)
    site.job(once.id).requeue(queue=site.queue)
    assert site.row(once.id, "resolved")
    assert (reaches(site, once, "succeeded").message, ledger.count(key)) == (b"", 1)


def test_a_message_that_turns_up_runs_once(site, key, reaches):
    names = ("alone", "requeued", "discarded")
    results = {name: plain.mail.apply_async((key + name, ["ok"]), queue=key) for name in names}
    messages = [take(site, key) for _ in names]
    for result in results.values():
        lost_row(site, result)
    site.job(results["requeued"].id).requeue(queue=site.queue)
    site.job(results["discarded"].id).discard()
    reaches(site, results["requeued"], "succeeded")
    for message in messages:
        site.runtime.publisher.publish(message)
    site.until(lambda: site.logs().count("since it was taken for lost") == 2)
    reaches(site, results["alone"], "succeeded")
    assert [site.rows(results[name].id)[0].status for name in names] == ["resolved", "resolved", "discarded"]
    assert [ledger.count(key + name) for name in names] == [1, 1, 0]
    assert "turned_up" in TrackedJob.objects.get(task_id=results["alone"].id).story


def test_a_later_message_proves_the_loss_in_a_queue_that_is_never_empty(site, key, reaches):
    worker = site.worker("--prefetch-multiplier", "1", "-X", site.queue, queues=[key], wait=False)
    first = tasks.play.apply_async((key, ["ok"]), queue=key + "taken")
    reaches(site, first, "queued")
    TrackedJob.objects.filter(task_id=first.id).update(
        queue=key
    )  # as if it had been taken from the busy queue
    sent = []

    def keep_it_busy():
        while site.runtime.publisher.look_at(key).length < 15:
            sent.append(tasks.play.apply_async((f"{key}busy", ["sleep:0.1"]), queue=key))
        return site.rows(first.id)

    assert site.until(keep_it_busy, PATIENCE)[0].reason == "lost"
    for result in sent:
        reaches(site, result, "succeeded")
    assert not any(site.rows(result.id) for result in sent)
    worker.stop()


def let_a_verdict_pass(site, key):
    """Lose a job of another queue, and wait for its row. The jobs that were sent earlier have been judged by then."""
    for _ in range(2):
        result = tasks.play.apply_async((key, ["ok"]), queue=key + "other")
        take(site, key + "other")
        lost_row(site, result)


def test_a_job_in_a_dead_connection_is_not_lost(make_site, rabbitmq_server, key, reaches):
    with (
        relay(rabbitmq_server) as between,
        make_site("rabbitmq", "postgresql", include=INCLUDE) as site,
        site.app.connection_for_read() as left_behind,
    ):
        site.worker()
        address = rabbitmq_server.url.replace(f":{rabbitmq_server.port}", f":{between.server_address[1]}")
        with site.configured(broker=address):
            cut_off = site.worker("-X", site.queue, queues=[key])
        reaches(site, tasks.play.apply_async((key, ["ok"]), queue=key), "succeeded")
        between.go_silent()
        # One worker has not noticed yet. Of another, only its connection is left.
        results = [tasks.play.apply_async((key, ["ok"]), queue=queue) for queue in (key, key + "left")]
        left_behind.default_channel.basic_consume(key + "left", callback=lambda _: None)
        let_a_verdict_pass(site, key)
        assert [site.rows(result.id) for result in results] == [[], []]
        cut_off.kill()
        left_behind.close()
        site.worker(queues=[key, key + "left"])
        assert [reaches(site, result, "succeeded").replaced for result in results] == [None, None]


@pytest.mark.parametrize("has_waited", [False, True], ids=["dropped at once", "prefetched"])
def test_a_second_delivery_that_is_dropped_does_not_make_its_job_lost(make_site, key, reaches, has_waited):
    """The sender has not tracked the job, so nothing in the message says that it is older than the job's end."""
    options = {"retrykit": {"PROTECT": True}, "include": INCLUDE, "backend": None}
    with make_site("rabbitmq", "postgresql", **options) as site:
        for task_id in (key, "gate", key) if has_waited else (key, key):
            arguments = (key + task_id, ["gate"]) if task_id == "gate" else (key, ["ok"])
            with mock.patch("celery_retrykit.caller.tracked_sends.next_header", return_value={}):
                result = plain.mail.apply_async(arguments, task_id=task_id)
        with channel_of(site) as channel:  # they all become redelivered
            for _ in range(2 + has_waited):
                site.until(lambda: channel.basic_get(site.queue))
        worker = site.worker("--prefetch-multiplier", "1")
        if has_waited:
            site.until(lambda: ledger.count(key + "gate"))
            reaches(site, result, "received")
            ledger.write(f"{key}gate.open")
        worker.wait_for("dropped, since another copy of its message has begun")
        let_a_verdict_pass(site, key)
        assert (site.rows(key), ledger.count(key)) == ([], 1)


def test_the_loss_of_one_copy_leaves_the_other_alone(make_site, key, reaches):
    queues = [{"name": key + side, "exchange": key, "type": "fanout"} for side in "ab"]
    with make_site("rabbitmq", "postgresql", queues=queues, include=INCLUDE) as site:
        with channel_of(site) as channel:
            site.app.amqp.queues[key + "b"](channel).declare()
        site.worker(queues=[key + "a"])
        result = tasks.play.apply_async((key, ["later:1h", "ok"]), queue=key + "a")
        reaches(site, result, "waiting")
        ParkedJob.objects.all().delete()
        site.until(ParkedJob.objects.exists, PATIENCE)
        site.worker(queues=[key + "b"])
        reaches(site, result, "succeeded")
        assert ([job.task_id for job in waiting_jobs()], ledger.count(key)) == ([result.id], 2)
        page = Person("ada").open(f"job/{key_of(result.id)}/")
        assert all(f"The copy in the queue {key}{side} reached a worker" in page for side in "ab"), page


def test_on_sqs(make_site, sqs_server, key, reaches):
    with make_site("sqs", "postgresql", include=INCLUDE) as site:
        site.worker()
        slow, hidden, purged, deleted = (
            tasks.play.apply_async((key, ["ok"]), queue=key + name) for name in "shpd"
        )
        client = sqs_server.client()
        url = {name: client.get_queue_url(QueueName=key + name)["QueueUrl"] for name in "hpd"}
        assert client.receive_message(QueueUrl=url["h"], VisibilityTimeout=3600)["Messages"]
        client.purge_queue(QueueUrl=url["p"])
        client.delete_queue(QueueUrl=url["d"])
        for result in (purged, deleted):
            assert "It has not run" in lost_row(site, result).exception_message
        assert [reaches(site, result, "queued").replaced for result in (slow, hidden)] == [None, None]
        site.job(deleted.id).requeue()
        site.worker(queues=[key + "d"])
        assert site.row(deleted.id, "resolved")


def test_jobs_go_on_while_the_database_is_down(make_site, key, reaches):
    with servers.PostgreSQL() as database, make_site("redis", database.database(), include=INCLUDE) as site:
        site.worker()
        database.stop()
        results = []

        def is_told():
            results.append(tasks.play.delay(key, ["ok"]))
            assert site.ended(results[-1], PATIENCE) == "done"
            return "Jobs have gone untracked since" in run("health")[1]

        site.until(is_told, PATIENCE)
        database.start()
        site.runtime.database.closer()()
        for result in results:
            reaches(site, result, "succeeded", PATIENCE)
        site.until(lambda: "Jobs went untracked from" in Person("ada").open("overview/"), PATIENCE)
        site.until(lambda: "untracked" not in run("health")[1], PATIENCE)
        assert site.rows() == []


def test_redis_comes_back_empty(make_site, key, reaches):
    settings = {"PROTECT": True, "TASKS": {"by.settings": {"concurrency": {"limit": 1}}}}
    with (
        servers.Redis() as redis,
        make_site(redis.url, "postgresql", backend=redis.url, retrykit=settings, include=INCLUDE) as site,
    ):
        site.worker()
        site.worker("-X", site.queue, queues=[key + "running"], wait=False)
        pause("patient")
        site.until(lambda: tasks.patient.delay(f"{key}probe", ["ok"]) and list(waiting_jobs()))
        running = tasks.by_settings.apply_async((f"{key}running", ["gate"]), queue=key + "running")
        reaches(site, running, "running", PATIENCE)
        jobs = {
            "waiting": tasks.play.delay(key, ["later:1h", "ok"]),
            "held": tasks.patient.delay(f"{key}paused", ["ok"]),
            "queued": tasks.play.apply_async((f"{key}queued", ["ok"]), queue=key),
        }
        guarded, once = (
            tasks.by_settings.delay(f"{key}held", ["ok"]),
            plain.mail.apply_async((key, ["ok"]), queue=key),
        )
        for state, result in [*jobs.items(), ("held", guarded), ("queued", once)]:
            reaches(site, result, state)
        due = next(job.due_at for job in waiting_jobs() if job.task_id == jobs["waiting"].id)
        redis.client.flushall()

        def back(result):
            return site.until(lambda: [job for job in waiting_jobs() if job.task_id == result.id], PATIENCE)[
                0
            ]

        assert back(jobs["waiting"]).due_at.timestamp() == pytest.approx(due.timestamp(), abs=30)
        assert back(jobs["held"]).why == "pause patient"
        lost_row(site, once)
        back(jobs["waiting"]).run_now()
        resume("patient", rate=100)
        ledger.write(f"{key}running.open")
        site.worker(queues=[key])
        for result in (running, guarded, *jobs.values()):
            reaches(site, result, "succeeded", PATIENCE)
        assert [each["attempt"] for each in ledger.read(key)] == [1, 2]
        assert [ledger.count(key + name) for name in ("running", "paused", "queued", "held")] == [1] * 4
        assert [row.task_id for row in site.rows()] == [once.id]
