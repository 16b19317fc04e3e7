import time
from contextlib import suppress

import pytest
import time_machine

from celery_retrykit.stores.facts import (
    ClearingUp,
    Erased,
    Facts,
    LastSuccess,
    RedeliveredStarts,
    Revoked,
    SentByDispatcher,
)
from tests.support.needs import until
from tests.support.threads import at_once


@pytest.fixture(scope="module", params=["redis", "sqlite", "postgresql", "mariadb"])
def facts(request, make_site):
    with make_site(*(("redis", None) if request.param == "redis" else ("memory://", request.param))) as site:
        yield site.runtime.facts


def test_a_flag_is_known_until_it_is_forgotten(facts, key):
    flags = [Revoked(key), Erased(key), SentByDispatcher(key)]
    facts.note(Erased(key), Erased(key))
    facts.note(Revoked(key))
    facts.note(Revoked(key))
    assert facts.known(flags) == {Revoked(key), Erased(key)}
    facts.forget(Erased(key))
    assert facts.known(flags) == {Revoked(key)}


def test_a_count_and_a_moment(facts, key):
    starts, success = RedeliveredStarts(key), LastSuccess(key)
    assert ([facts.add_one(starts) for _ in range(3)], facts.time_of(success)) == ([1, 2, 3], 0)
    facts.forget(starts)
    facts.note_time(success, 1790000000.25)
    assert (facts.add_one(starts), facts.time_of(success)) == (1, 1790000000.25)


def test_what_has_expired_is_as_if_it_had_never_been(facts, key):
    starts, lock = RedeliveredStarts(key), ClearingUp(key)
    facts.store.put([starts.key, lock.key], 7, 0.05)
    facts.note(Revoked(key), seconds=0.05)
    until(lambda: not facts.known([Revoked(key)]))
    with facts.holding(lock) as is_held:
        assert (facts.add_one(starts), is_held) == (1, True)


@pytest.mark.parametrize("days", [-2, 2])
def test_a_wrong_clock_changes_nothing(facts, key, days):
    facts.note(Revoked("before " + key))
    with time_machine.travel(time.time() + days * 86400):
        facts.note(Revoked(key))
        assert facts.known([Revoked("before " + key)])
    assert facts.known([Revoked(key)])


def test_one_process_holds_a_lock_and_frees_it_after_an_error(facts, key):
    lock = ClearingUp(key)
    with suppress(ZeroDivisionError), facts.holding(lock):
        for _ in range(2):  # one that was refused does not free it
            with facts.holding(lock) as is_held:
                assert not is_held
        raise ZeroDivisionError
    assert sorted(at_once(4, lambda: facts.store.put_if_absent(lock.key, 600))) == [False, False, False, True]


def test_the_keys_are_those_of_version_0_2():
    assert [fact("id").key for fact in (Revoked, Erased, SentByDispatcher)] == [
        "revoked:afbc592ffdb42740",
        "erased:id",
        "dispatched:afbc592ffdb42740565ff728cdad8d3e",
    ]


def test_without_a_store_nothing_is_remembered():
    facts = Facts(None)
    facts.note(Revoked("id"))
    assert facts.known([Revoked("id")]) == set()
