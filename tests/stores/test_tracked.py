"""The table of tracked jobs, on each database."""

from itertools import permutations

import pytest

from celery_retrykit.stores.index import About
from celery_retrykit.stores.sealing import Keyring
from celery_retrykit.stores.tracked import State, Write, version_of
from django_retrykit.models import TrackedJob

#: As large as a real one, which a float cannot hold exactly once it is part of a version.
FIRST = 1_900_000_000_000_001
SUMMARY = About(preview="{}").dump(Keyring())


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "mariadb"])
def site(request, make_site):
    with make_site("memory://", request.param) as site:
        yield site


@pytest.fixture
def store(site):
    TrackedJob.objects.all().delete()
    return site.runtime.database.tracked


def write(state, sequence=FIRST, key="a", **fields):
    blank = dict.fromkeys(("due", "about", "parent_id", "arrived")) | dict.fromkeys(("wait", "worker"), "")
    given = {"age": 0.0, "queue": "q", "priority": 0, "story": f"{state}\n", **fields}
    message = b"" if state.has_ended else b"\x00\xff %d" % sequence
    return Write(key, key, "task", version_of(sequence, state), state, message=message, **blank | given)


def test_writes_may_come_in_any_order(store):
    writes = [write(State.QUEUED, about=SUMMARY), write(State.RUNNING), write(State.SUCCEEDED, FIRST + 1)]
    for number, order in enumerate(permutations(writes)):
        for each in order:
            store.write([each._replace(key=str(number))])
    jobs = TrackedJob.objects.all()
    assert {(job.state, bytes(job.message), job.about, len(job.story.split())) for job in jobs} == {
        ("succeeded", b"", SUMMARY, 3)
    }


def test_a_message_that_is_published_again_keeps_its_time_and_a_story_keeps_its_end(store):
    store.write([write(State.QUEUED, age=600, story="x" * 9000)])
    store.write([write(State.QUEUED, story="end")])
    job = TrackedJob.objects.get()
    assert (job.since < store.now() - 500, len(job.story), job.story[-4:]) == (True, 8000, "xend")


def test_only_its_own_worker_gives_a_job_back(store):
    store.write([write(State.RUNNING, worker="1"), write(State.RECEIVED, key="b", worker="1")])
    store.write([write(State.RUNNING, key="c", worker="2")])
    store.give_back("1")
    found = sorted((each.key, each.state, each.sequence, each.has_begun) for each in store.look_up("abc"))
    assert found == [
        ("a", "queued", FIRST, True),
        ("b", "queued", FIRST, False),
        ("c", "running", FIRST, False),
    ]


def test_of_a_worker_and_the_leader_only_one_gets_a_job(store):
    store.write([write(State.QUEUED, key=key, age=60) for key in "ab"])
    suspects = store.queued_before("q", None, store.now(), 9)
    assert store.claim(write(State.QUEUED)) is None
    store.mark_missing(suspects)
    assert [(each.key, each.replaced) for each in store.missing(9)] == [("b", FIRST)]
    assert store.claim(write(State.QUEUED, key="b")).state == "missing"
    assert store.claim(write(State.QUEUED, FIRST + 1, key="b")) is None


def test_the_history_ends_but_not_before_a_late_write_can_come(store):
    ages = {"old": 2 * 86400, "recent": 3600, "just now": 0}
    store.write([write(State.SUCCEEDED, key=key, age=age) for key, age in ages.items()])
    store.write([write(State.QUEUED, key="queued", age=9 * 86400)])

    def expired(*settings):
        return set(store.expired(*settings).values_list("key", flat=True))

    assert (expired(86400, True), expired(0, True)) == ({"old"}, {"old", "recent"})
    assert len(expired(86400, False)) == 4
    store.write([write(State.QUEUED, key="abandoned", age=31 * 86400)])
    assert [job.key for job in store.abandoned()] == ["abandoned"]


def test_paging_through_the_parked_jobs(store):
    store.write([write(state, key=f"{state}{n}") for state in State for n in range(3)])
    found = []
    while page := store.parked_after(found[-1] if found else None, 2):
        found += page
    assert [each.key for each in found] == [f"{state}{n}" for state in ("waiting", "held") for n in range(3)]
