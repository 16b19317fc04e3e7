"""The caller's side of a durable call. test_main_job.py has the worker's."""

from contextlib import ExitStack

import pytest
from django.contrib.auth.models import Group
from django.db import connections, transaction
from kombu.exceptions import EncodeError

from celery_retrykit import GiveUp, current_context, durable
from django_retrykit.models import FailedJob, ParkedJob
from tests.project import tasks
from tests.support import ledger
from tests.support.needs import free_port
from tests.support.site import sqlite


@durable(policy={"backoff": 1})
def enrol(name):
    Group.objects.create(name=name)
    raise OSError("boom")


@durable(policy={"backoff": 1}, savepoint=False)
def enrol_for_good(name):
    Group.objects.create(name=name)
    raise OSError("boom")


@durable(policy={"backoff": 1})
def poll():
    current_context().retry_later("1h")


@durable(recover=lambda error: None)
def shrug():
    raise GiveUp


def sent(site):
    with site.app.connection_for_read() as connection:
        return [
            message.headers
            for message in iter(lambda: connection.default_channel.basic_get(site.queue), None)
        ]


@pytest.fixture
def no_broker():
    return f"redis://127.0.0.1:{free_port()}/0"


def test_a_success_touches_no_broker(make_site, no_broker, key):
    with make_site(no_broker, None):
        assert tasks.sync(key, ["ok"]) is None
    assert len(ledger.read(key)) == 1


def test_with_the_broker_down_the_job_is_stored_or_the_caller_is_told(make_site, no_broker, key):
    with make_site(no_broker):
        tasks.sync(key, ["fail"])
        with transaction.atomic():
            tasks.sync(key, ["fail"])
        assert list(ParkedJob.objects.values_list("lease", flat=True)) == ["", ""]
    with make_site(no_broker, None), pytest.raises(Exception, match="Connection refused"):
        tasks.sync(key, ["fail"])


def test_a_failed_attempt_rolls_back_and_its_retry_follows_the_commit(local):
    with transaction.atomic():
        Group.objects.create(name="the caller's")
        enrol("rolled back")
        enrol_for_good("kept")
        assert sent(local) == []
    assert [headers["retries"] for headers in sent(local)] == [1, 1]
    assert sorted(Group.objects.values_list("name", flat=True)) == ["kept", "the caller's"]
    assert not ParkedJob.objects.exists()


def test_nothing_is_sent_if_the_caller_rolls_back(local, key):
    with transaction.atomic():
        enrol("x")
        tasks.sync_later(key, ["ok"], 1)
        transaction.set_rollback(True)
    assert (sent(local), ParkedJob.objects.count()) == ([], 0)


@pytest.fixture
def orders(local, tmp_path):
    connections.settings["orders"] = connections.configure_settings({"default": sqlite(tmp_path)})["default"]
    yield
    connections["orders"].close()
    del connections["orders"], connections.settings["orders"]


@pytest.mark.parametrize("aliases", [["orders"], ["default", "orders"], ["orders", "default"]])
@pytest.mark.parametrize("rolled_back", [None, 0, -1])
def test_the_retry_waits_for_every_open_transaction(local, orders, key, aliases, rolled_back):
    with ExitStack() as stack:
        for alias in aliases:
            stack.enter_context(transaction.atomic(alias))
        tasks.sync(key, ["fail"])
        assert sent(local) == []
        if rolled_back is not None:
            transaction.set_rollback(True, aliases[rolled_back])
    assert (len(sent(local)), ParkedJob.objects.count()) == (rolled_back is None, 0)


def test_a_call_can_only_enqueue_or_ask_for_later(local, key):
    tasks.sync_later(key, ["ok"], 1)
    assert ([headers["retries"] for headers in sent(local)], ledger.read(key)) == ([0], [])
    poll()
    assert ParkedJob.objects.get().task_name == "tests.task.test_durable.poll"


def test_bad_arguments_are_refused_before_the_first_run(local, key):
    with pytest.raises(EncodeError):
        tasks.sync(key, ["ok"], object())
    with pytest.raises(TypeError):
        tasks.sync(key)
    assert ledger.read(key) == []


def test_an_error_that_is_not_retried_reaches_the_caller_unless_it_is_recovered(local, key):
    with pytest.raises(GiveUp):
        tasks.sync(key, ["giveup"])
    shrug()
    assert [job.status for job in FailedJob.objects.all()] == ["recovered"]


def test_eager_mode_runs_the_later_attempts_in_place(local, key):
    local.app.conf.task_always_eager = True
    tasks.Special().method(key, ["fail"])
    assert [(run["attempt"], run["owner"]) for run in ledger.read(key)] == [(n, "Special") for n in (1, 2, 3)]
    assert FailedJob.objects.get().attempts == 3


@pytest.mark.parametrize(
    "source",
    [
        "durable(lambda: None)",
        "def outer():\n  @durable\n  def inner(): pass\nouter()",
        "@durable\nasync def later(): pass",
        "@durable\ndef many(): yield",
        "@durable\nclass Whole: pass",
        "class Needy:\n  def __init__(self, client): pass\n  @durable(shared=False)\n  def go(self): pass",
    ],
)
def test_what_a_worker_cannot_call_is_refused_where_it_is_decorated(local, source):
    with pytest.raises((TypeError, RuntimeError)) as caught:  # Python 3.11 wraps errors of a class body
        exec(source, {"durable": durable, "__name__": "scratch"})
    assert isinstance(caught.value.__cause__ or caught.value, TypeError)


def test_an_eager_requeue_of_a_method_runs_on_the_subclass(local, key):
    local.app.conf.task_always_eager = True
    tasks.Special().method(key, ["fail", "giveup", "fail", "ok"])
    assert FailedJob.objects.get().requeue()
    assert [run["owner"] for run in ledger.read(key)] == ["Special"] * 4
    assert FailedJob.objects.get().status == "resolved"
