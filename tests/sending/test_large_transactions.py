"""A transaction with many sends writes them together, and nothing else about it changes."""

from contextlib import ExitStack, suppress
from unittest.mock import patch

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from django.db import DatabaseError, Error, connection, transaction
from django.db.transaction import TransactionManagementError
from django.test import TestCase
from django.test.utils import CaptureQueriesContext

from celery_retrykit.waiting.dispatcher import dispatch_due
from django_retrykit.models import ParkedJob
from django_retrykit.stores.parking import DatabaseParking
from django_retrykit.stores.write_behind import LARGE
from tests.project import sent_tasks as sent
from tests.support.needs import until

MANY = LARGE + 20


class Rollback(Exception):
    pass


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def site(make_site, request):
    with make_site("redis", request.param, retrykit={"OUTBOX": True}) as site:
        yield site


@pytest.fixture
def arrived(site, queued):
    return lambda: [message.payload[0][0] for message in queued(site)]


def send(keys):
    for key in keys:
        sent.note.delay(key)


only_postgresql = pytest.mark.parametrize("site", ["postgresql"], indirect=True)


@only_postgresql
def test_they_share_a_statement_and_a_few_savepoints(arrived):
    with CaptureQueriesContext(connection) as queries, transaction.atomic():
        send(range(LARGE + 400))
    words = [query["sql"].split()[0] for query in queries]
    assert (words.count("INSERT"), words.count("SAVEPOINT")) == (LARGE + 2,) * 2
    assert arrived() == list(range(LARGE + 400))


def test_what_is_rolled_back_is_neither_stored_nor_sent(arrived):
    with suppress(Rollback), transaction.atomic():
        send(["whole transaction"] * MANY)
        raise Rollback
    with transaction.atomic():
        send(range(MANY))
        with suppress(Rollback), transaction.atomic():
            send(["savepoint"] * 3)
            raise Rollback
        with transaction.atomic():
            send(["kept"])
    assert (arrived(), ParkedJob.objects.count()) == ([*range(MANY), "kept"], 0)


def test_the_others_go_at_once_if_the_last_ones_are_rolled_back(arrived):
    with transaction.atomic():
        send(range(LARGE))
        with suppress(Rollback), transaction.atomic():
            send(["savepoint"] * 3)
            raise Rollback
    assert arrived() == list(range(LARGE))


def test_all_are_stored_if_the_sender_gets_no_further_than_the_commit(arrived):
    def die():
        raise Rollback

    with suppress(Rollback), transaction.atomic():
        transaction.on_commit(die)
        send(range(MANY))
        send(["x" * 20_000])
    assert (arrived(), ParkedJob.objects.count()) == ([], MANY + 1)


@pytest.mark.parametrize("site", ["mariadb"], indirect=True)
def test_no_statement_is_too_large_for_the_server(arrived):
    """This one takes 2 MB."""
    keys = [f"{number:02000}" for number in range(700)]
    with transaction.atomic():
        send(keys)
    assert arrived() == keys


def test_a_commit_callback_can_send_many_in_a_transaction_of_its_own(arrived):
    with transaction.atomic():
        transaction.on_commit(transaction.atomic(lambda: send(range(100, 100 + MANY))))
        send(range(MANY))
    assert (sorted(arrived()), ParkedJob.objects.count()) == ([*range(MANY), *range(100, 100 + MANY)], 0)


def test_a_savepoint_that_is_made_by_hand_undoes_them(site, arrived):
    with transaction.atomic(), connection.cursor() as cursor:
        send(range(MANY))
        savepoint = transaction.savepoint()
        send(["through Django"])
        transaction.savepoint_rollback(savepoint)
        cursor.execute("SAVEPOINT mine")
        send(["in SQL"])
        cursor.execute("ROLLBACK TO SAVEPOINT mine")
    store = site.runtime.database.parking
    until(
        lambda: dispatch_due(site.runtime, store) and not store.count()
    )  # its sender leaves such a batch alone
    assert sorted(arrived()) == list(range(MANY))


def test_the_transaction_sees_them(site):
    with transaction.atomic():
        send(range(MANY))
        assert ParkedJob.objects.count() == MANY


def test_a_time_limit_during_the_last_write_rolls_everything_back(site, arrived):
    stop = patch.object(DatabaseParking, "put", side_effect=SoftTimeLimitExceeded)
    with ExitStack() as later, pytest.raises(SoftTimeLimitExceeded), transaction.atomic():  # noqa: PT012
        send(range(MANY))
        later.enter_context(stop)
    assert (arrived(), ParkedJob.objects.count(), transaction.get_autocommit()) == ([], 0, True)


@only_postgresql
def test_if_they_cannot_be_written_they_are_sent_after_the_commit(arrived):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION READ ONLY")
        send(range(MANY))
        cursor.execute("SELECT 1")
        send(["last"])
    assert (arrived(), ParkedJob.objects.count()) == ([*range(MANY), "last"], 0)


@only_postgresql
def test_a_transaction_that_postgresql_has_aborted_sends_nothing(arrived):
    with transaction.atomic():
        send(range(MANY))
        with suppress(DatabaseError):
            connection.cursor().execute("SELECT 1 / 0")
    assert (arrived(), ParkedJob.objects.count()) == ([], 0)


@only_postgresql
def test_a_lost_connection_fails_the_commit(arrived):
    with pytest.raises(Error), transaction.atomic():  # noqa: PT012
        send(range(MANY))
        connection.connection.close()
    assert (arrived(), ParkedJob.objects.count(), connection.in_atomic_block) == ([], 0, False)


def test_django_still_refuses_a_commit_inside_a_block(arrived):
    with transaction.atomic():
        send(range(MANY))
        with pytest.raises(TransactionManagementError):
            transaction.commit()
    assert arrived() == list(range(MANY))


def test_in_a_test_case(arrived):
    atomics = TestCase._enter_atomics()
    with TestCase.captureOnCommitCallbacks(execute=True):
        send(range(MANY))
    send(["never committed"])
    TestCase._rollback_atomics(atomics)
    assert (arrived(), ParkedJob.objects.count()) == (list(range(MANY)), 0)
