"""What is particular to SQS, on moto's server. The main job and the chaos run are on it too."""

import json
import time
from dataclasses import replace

import pytest
from botocore.client import BaseClient
from django.db import transaction

from celery_retrykit import waiting_jobs
from celery_retrykit.diagnosis.doctor import examine
from celery_retrykit.messages.brokers.base import BrokerUnavailable, Unroutable
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.routes import route_to
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting import dispatcher, refusals
from celery_retrykit.waiting.parking import park
from tests.project import plain_tasks, tasks
from tests.support import ledger, servers

TIMEOUT = 3


def transport(**options):
    return {"broker_transport_options": options}


def predefined(server, name, **attributes):
    url = server.client().create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]
    return transport(predefined_queues={name: {"url": url}}) | {"task_default_queue": name}


def test_a_run_stays_hidden_past_the_queues_own_timeout_until_its_worker_dies(make_site, sqs_server, key):
    conf = predefined(sqs_server, key, VisibilityTimeout=str(TIMEOUT))
    with make_site(
        "sqs", conf=conf, include=["tests.project.plain_tasks"], retrykit={"PROTECT": ["shop.mail"]}
    ) as site:
        site.queue = key
        first = site.worker(concurrency=2)
        retried = tasks.play.delay(key, ["gate", "ok"])
        once = plain_tasks.mail.delay(f"{key}once", ["gate", "ok"])
        site.until(lambda: ledger.count(key) and ledger.count(f"{key}once"))
        site.worker()
        time.sleep(2 * TIMEOUT)  # that nothing happens is the point
        assert ledger.count(key) == 1
        first.kill()
        assert (site.ended(retried), site.row(once.id).reason, ledger.count(f"{key}once")) == (
            "done",
            "crashed",
            1,
        )


def test_a_fifo_queue_drops_no_retry_and_no_wait_blocks_its_group(make_site, sqs_server, key):
    conf = predefined(sqs_server, f"{key}.fifo", FifoQueue="true", ContentBasedDeduplication="true")
    with make_site("sqs", conf=conf) as site:
        site.queue = f"{key}.fifo"
        site.worker()
        group = {"MessageGroupId": "acme", "MessageDeduplicationId": key}
        first = tasks.play.apply_async((key, ["fail", "later:9s", "giveup", "ok"]), **group)
        waiting = site.until(lambda: ledger.count(key) == 2 and next(waiting_jobs(), None))
        assert site.ended(tasks.play.apply_async((f"{key}2", ["ok"]), MessageGroupId="acme")) == "done"
        assert waiting.run_now()
        stored = site.runtime.codec.load(site.runtime.failures.message(site.row(first.id).job_id))
        assert (stored.properties["MessageGroupId"], site.job(first.id).requeue()) == ("acme", True)
        site.row(first.id, "resolved")


def test_a_refusal_is_told_from_an_outage(make_site, sqs_server, key):
    with make_site("sqs", conf=predefined(sqs_server, key, MaximumMessageSize="4096")) as site:
        publish, small = site.runtime.publisher.publish, compose(tasks.play, "id", (key, ["ok"]), {})
        publish(small)
        with pytest.raises(Exception, match="InvalidParameterValue") as raised:
            publish(compose(tasks.play, "id", (key, ["x" * 2**21]), {}))
        assert not isinstance(raised.value, BrokerUnavailable)
        with pytest.raises(Unroutable, match="predefined_queues"):
            publish(replace(small, route=route_to("other")))


def test_the_outbox_waits_out_an_outage(make_site, key):
    with servers.Moto() as server:
        conf = transport(**server.options())
        with make_site(server.url, conf=conf, retrykit={"OUTBOX": True}) as site:
            server.kill()
            with transaction.atomic():
                result = tasks.play.delay(key, ["giveup"])
            assert [job.task_id for job in waiting_jobs()] == [result.id]
            server.start()
            site.worker()
            assert (site.row(result.id).reason, ledger.count(key)) == ("gave_up", 1)


def test_doctor_reads_the_queues_policies(make_site, sqs_server, redis_server, key):
    client = sqs_server.client()
    dead = client.create_queue(QueueName=f"{key}dead")["QueueUrl"]
    arn = client.get_queue_attributes(QueueUrl=dead, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    redrive = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": 2})
    conf = predefined(sqs_server, key, RedrivePolicy=redrive, MessageRetentionPeriod="3600")
    with make_site("sqs", conf=conf, retrykit={"REDIS_URL": redis_server.url}) as site:
        said = " ".join(finding.problem for finding in examine(site.app))
        assert ("after 2 deliveries" in said, "four days" in said, "is tested" in said) == (True, True, False)


def test_a_queue_that_denies_access_holds_up_no_other(make_site, sqs_server, monkeypatch, key):
    client = sqs_server.client()
    queues = {
        name: {"url": client.create_queue(QueueName=name)["QueueUrl"]} for name in (f"{key}denied", key)
    }
    monkeypatch.setattr(refusals, "WAIT", 0.1)
    with make_site("sqs", conf=transport(predefined_queues=queues)) as site:
        runtime, (store,) = site.runtime, site.runtime.parking
        for name in queues:
            envelope = replace(compose(tasks.play, name, (key, ["ok"]), {}), route=route_to(name))
            park(runtime, store, envelope, Wait(0))

        def left_after_a_round():
            dispatcher.dispatch_due(runtime, store)
            return [job.task_id for job in waiting_jobs()]

        site.until(lambda: left_after_a_round() == [f"{key}denied"])
        assert len(client.receive_message(QueueUrl=queues[key]["url"])["Messages"]) == 1
        monkeypatch.setattr(refusals, "PATIENCE", 0)
        site.until(lambda: left_after_a_round() == [] and site.rows())
        row = site.row(f"{key}denied")
        assert (row.reason, "AccessDenied" in row.exception_message) == ("unroutable", True)


def test_a_timeout_that_is_lowered_under_a_worker_repeats_no_run(make_site, sqs_server, key):
    conf, client = predefined(sqs_server, key, VisibilityTimeout="600"), sqs_server.client()
    with make_site("sqs", conf=conf) as site:
        site.queue = key
        site.worker(concurrency=2)
        site.ended(tasks.play.delay(f"{key}before", ["sleep:1"]))  # the worker has read the old timeout
        url = client.get_queue_url(QueueName=key)["QueueUrl"]
        client.set_queue_attributes(QueueUrl=url, Attributes={"VisibilityTimeout": "5"})
        site.ended(tasks.play.delay(f"{key}between", ["sleep:1.5"]))  # the polls from before the change end
        assert site.ended(tasks.play.delay(key, ["sleep:8", "ok"]), 60) == "done"
        assert ledger.count(key) == 1


def test_the_outbox_sends_what_a_direct_send_does_in_one_request(make_site, sqs_server, monkeypatch, key):
    attributes = {
        "tenant": {"DataType": "String", "StringValue": "acme"},
        "seal": {"DataType": "Binary", "BinaryValue": b"\xff\x00"},
    }
    requests, call = [], BaseClient._make_api_call
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *args: requests.append(args[1:]) or call(*args))

    def send():
        with transaction.atomic():
            tasks.play.apply_async((key, ["ok"]), message_attributes=attributes)

    with make_site("sqs", retrykit={"OUTBOX": True}) as site:
        send()
        requests.clear()
        send()
        assert [(name, given["MessageAttributes"]) for name, given in requests] == [
            ("SendMessage", attributes)
        ]
        with monkeypatch.context() as patch:  # the sender dies after its commit
            patch.setattr("celery_retrykit.sending.outbox.publish_promptly", lambda *_: 0)
            send()
        requests.clear()
        site.until(lambda: dispatcher.dispatch_due(site.runtime, site.runtime.database.parking) == 0)
        assert [given["MessageAttributes"] for name, given in requests if name == "SendMessage"] == [
            attributes
        ]
