"""A worker's writes beside the project's own transactions, on SQLite as Django sets it up."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Group
from django.db import connection, transaction

from celery_retrykit.stores.dispatchers import Dispatcher
from django_retrykit.stores import unobtrusive
from django_retrykit.stores.detached import Detached
from tests.support.needs import until

WRITES = {
    "insert": lambda: Group.objects.create(name="worker").pk,
    "update": lambda: Group.objects.filter(name="before").update(name="worker"),
    "transaction": lambda: Group.objects.update_or_create(name="before", defaults={"name": "worker"})[1],
}


@pytest.fixture
def as_a_worker(local, monkeypatch):
    """Starts a call on one of retrykit's threads, and returns its future once it has had to wait."""
    has_waited = Event()

    def sleep(seconds):
        has_waited.set()
        time.sleep(seconds)

    def start(call):
        future = pool.submit(call)
        assert has_waited.wait(30)
        return future

    monkeypatch.setattr(unobtrusive, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    monkeypatch.setattr(unobtrusive, "_PATIENCE", 30)
    monkeypatch.setattr("django_retrykit.stores.detached.DEADLINE", 30)
    with ThreadPoolExecutor(1) as pool:
        yield start


def detached(site, write):
    return Detached(SimpleNamespace(write=write), "groups", site.runtime.database._threads).write


def names():
    return set(Group.objects.values_list("name", flat=True))


@pytest.mark.parametrize("kind", WRITES)
def test_a_transaction_that_has_read_can_still_write(local, as_a_worker, kind):
    Group.objects.create(name="before")
    with transaction.atomic():
        assert names() == {"before"}
        written = as_a_worker(detached(local, WRITES[kind]))
        Group.objects.create(name="project")
    written.result(30)
    assert names() >= {"project", "worker"}


def test_an_idle_worker_s_heartbeat_waits_too(local, as_a_worker):
    dispatchers = local.runtime.database.detached().dispatchers
    with transaction.atomic():
        assert not names()
        written = as_a_worker(lambda: dispatchers.renew(Dispatcher("idle", "", True), [], 60))
        Group.objects.create(name="project")
    written.result(30)
    assert [each.name for each in dispatchers.live()] == ["idle"]


def test_a_long_transaction_cannot_keep_a_write_out_for_good(local, as_a_worker, monkeypatch):
    monkeypatch.setattr(unobtrusive, "_PATIENCE", 0.5)
    with transaction.atomic():
        assert not names()
        written = as_a_worker(detached(local, WRITES["insert"]))
        journal = f"{connection.settings_dict['NAME']}-journal"
        until(lambda: os.path.exists(journal))  # it has stopped looking for a free moment
    assert written.result(30) == Group.objects.get(name="worker").pk
