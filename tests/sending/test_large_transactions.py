"""A transaction with many sends writes most of them together, just before it commits."""

from contextlib import suppress

import pytest
from django.db import DatabaseError, connection, transaction
from django.db.transaction import TransactionManagementError
from django.test import TestCase
from django.test.utils import CaptureQueriesContext

from django_retrykit.models import ParkedJob
from django_retrykit.stores.before_commit import LARGE
from tests.project import sent_tasks as sent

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
    assert (words.count("INSERT"), words.count("SAVEPOINT")) == (LARGE + 2, LARGE + 2)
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


@only_postgresql
def test_if_they_cannot_be_written_they_are_sent_after_the_commit(arrived):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("CREATE TABLE orders (number int)")
        send(range(MANY))
        cursor.execute("SET TRANSACTION READ ONLY")
    assert "orders" in connection.introspection.table_names()
    # The first ones were written, and are left to a dispatcher.
    assert (arrived(), ParkedJob.objects.count()) == (list(range(LARGE, MANY)), LARGE)


@only_postgresql
@pytest.mark.parametrize("loss", ["SELECT 1 / 0", "SELECT pg_terminate_backend(pg_backend_pid())"])
def test_a_transaction_that_is_lost_unseen_sends_nothing(arrived, loss):
    with pytest.raises(DatabaseError), transaction.atomic():  # noqa: PT012
        send(range(MANY))
        with suppress(DatabaseError):
            connection.cursor().execute(loss)
    assert (arrived(), ParkedJob.objects.count(), connection.in_atomic_block) == ([], 0, False)


def test_django_still_refuses_a_commit_inside_a_block(arrived):
    with transaction.atomic():
        send(range(MANY))
        with pytest.raises(TransactionManagementError):
            transaction.commit()
    assert arrived() == list(range(MANY))


def test_a_test_case_and_a_transaction_managed_by_hand_write_each_at_once(site):
    atomics = TestCase._enter_atomics()
    with transaction.atomic():
        send(range(MANY))
    assert ParkedJob.objects.count() == MANY
    TestCase._rollback_atomics(atomics)
    transaction.set_autocommit(False)
    with transaction.atomic():
        send(range(MANY))
    assert ParkedJob.objects.count() == MANY
    transaction.rollback()
    transaction.set_autocommit(True)
