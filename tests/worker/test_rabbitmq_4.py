"""What RabbitMQ 4 has changed: it has no global QoS, and its quorum queues limit deliveries by default."""

import pytest
from kombu import Queue

from celery_retrykit import waiting_jobs
from tests.project import plain_tasks, tasks
from tests.support import ledger

SETTINGS = {"PROTECT": ["shop.*"], "PARK_AFTER": "1h"}


@pytest.fixture
def site_on_4(make_site, rabbitmq4_server, redis_server):
    def make(**conf):
        options = {
            "backend": redis_server.url,
            "include": ["tests.project.plain_tasks"],
            "retrykit": SETTINGS,
        }
        return make_site(rabbitmq4_server.url, conf=conf, **options)

    return make


def test_short_waits_hold_up_no_healthy_job_on_a_classic_queue(site_on_4, key):
    with site_on_4(worker_prefetch_multiplier=1) as site:
        site.worker()
        for number in range(3):
            tasks.play.delay(f"{key}{number}", ["later:10m"])
            plain_tasks.mail.apply_async((f"{key}{number}", ["ok"]), countdown=600)
        assert site.ended(tasks.play.delay(key, ["fail", "ok"]), 60) == "done"
        site.until(lambda: len(list(waiting_jobs())) == 6)


def test_a_job_that_reaches_the_delivery_limit_gets_a_row(site_on_4, key):
    with site_on_4(task_default_queue_type="quorum") as site:
        site.worker()
        endless = plain_tasks.late.delay(key, ["reject"] * 21 + ["ok"])
        just_in_time = plain_tasks.late.delay(f"{key}last", ["reject"] * 20 + ["ok"])
        retried = tasks.play.delay(f"{key}retried", ["reject"] * 20 + ["fail", "reject", "ok"])
        row = site.row(endless.id, timeout=120)
        assert (row.reason, ledger.count(key)) == ("exhausted", 21)
        assert "21 times" in str(site.ended(endless))
        assert (site.ended(just_in_time, 60), site.ended(retried, 60)) == ("done", "done")
        assert [each.task_id for each in site.rows()] == [endless.id]
        assert site.job(endless.id).requeue()
        site.row(endless.id, "resolved")


def test_a_queues_own_limit_holds_for_a_message_that_killed_workers_give_back(site_on_4, key):
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 1}
    with site_on_4() as site:
        site.config["queues"] = [{"name": key, "exchange": key, "key": key, "arguments": arguments}]
        site.app.amqp.queues.add(Queue(key, queue_arguments=arguments))
        result = tasks.patient.apply_async((key, ["gate"]), queue=key)
        for runs in (1, 2):
            worker = site.worker(queues=[key])
            site.until(lambda runs=runs: ledger.count(key) == runs, 60)
            worker.kill()
        site.worker(queues=[key])
        assert ("2 times" in site.row(result.id, timeout=60).exception_message, ledger.count(key)) == (
            True,
            2,
        )
