"""Each guard against a simple model, on a clock that the test moves."""

from uuid import uuid4

import fakeredis
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_retrykit.guards.breaker import LocalBreaker
from celery_retrykit.guards.budget import LocalBudget
from celery_retrykit.guards.kinds import RedisGuards
from celery_retrykit.guards.script import LEASE, Hold
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis.parking import RedisParking
from celery_retrykit.stores.waits import HeldBy, WaitKind

quick = settings(max_examples=40)


class World:
    """Fresh guards whose scripts read the time from a key."""

    def __init__(self, client):
        self.client, self.prefix, self.now = client, uuid4().hex, 1_000_000.0
        if client is None:
            self.guards = {"breaker": LocalBreaker(lambda: self.now), "budget": LocalBudget(lambda: self.now)}
            return
        self.parking = RedisParking(self, self.prefix)
        self.redis_guards = RedisGuards(self.parking, self.prefix)
        self.guards = self.redis_guards.by_kind
        self.advance(0)

    def register_script(self, text):
        return self.client.register_script(
            text.replace("redis.call('TIME')", f"{{redis.call('GET', 'now{self.prefix}'), 0}}")
        )

    def time(self):
        return self.now, 0

    def __getattr__(self, name):
        return getattr(self.client, name)

    def advance(self, seconds):
        self.now += seconds
        if self.client:
            self.client.set(f"now{self.prefix}", self.now)

    def call(self, kind, op, hold=None, **arguments):
        return self.guards[kind].call(op, f"{kind}:x", hold, **arguments)

    def arrive(self, kind, job, ticket, **spec):
        held_by = HeldBy(kind, f"{kind}:x", ticket)
        hold = Hold(
            Parked(0, WaitKind.GUARD, held_by, key=job, task_id=job, task_name="task", message=b"m"), 10**6
        )
        return self.call(kind, "admit", hold, job=job, holder=f"run-{job}", **spec)

    def dispatch(self):
        """What a dispatcher would send now."""
        self.redis_guards.tick(1)
        jobs = self.parking.lease(10_000, 60)
        self.parking.remove(jobs)
        return [job.key for job in jobs]

    def assert_every_key_expires(self):
        if self.client:
            assert -1 not in {self.client.pttl(key) for key in self.client.keys(f"{self.prefix}:guard:*")}


@pytest.fixture(scope="module", params=["fakeredis", "redis"])
def client(request):
    return (
        fakeredis.FakeRedis()
        if request.param == "fakeredis"
        else request.getfixturevalue("redis_server").client
    )


BREAKER = {"failure_rate": 0.5, "window": 6, "min_calls": 5, "open_for": 3, "probes": 4, "name": "b"}


def play_breaker(world, steps):
    state, calls, until, era, running = "closed", [], 0, 0, []
    for number, step in enumerate(steps):
        before = state
        if step == "wait":
            world.advance(1.5)
            for holder, _, _ in running:
                world.call("breaker", "renew", holder=holder)
            continue
        if step == "start":
            if state == "open" and world.now >= until:
                state, calls, era = "half_open", [], era + 1
            probing = sum(started == era for _, _, started in running)
            allowed = state == "closed" or (state == "half_open" and probing + len(calls) < 4)
            answer = world.call("breaker", "admit", holder=str(number), **BREAKER)
            assert (answer.word != "refused") == allowed
            running += [(str(number), answer.detail, era)] * allowed
        elif running:
            holder, epoch, started = running.pop(0)
            outcome = {"ok": "0", "fail": "1", "ignored": None}[step]
            answer = world.call("breaker", "report", holder=holder, epoch=epoch, outcome=outcome, **BREAKER)
            if outcome and started == era:
                calls = [*calls, step][-6:]
                if len(calls) >= (5 if state == "closed" else 4):
                    state = "open" if calls.count("fail") * 2 >= len(calls) else "closed"
                if state != before:
                    calls, until, era = [], world.now + 3, era + 1
        else:
            continue
        assert answer.change == (None if state == before else (before, state))
    world.assert_every_key_expires()
    return state


def calls(*outcomes):
    return [step for outcome in outcomes for step in ("start", outcome)]


MOVES = [
    calls("fail"),
    calls("fail", "fail", "fail"),
    calls("ok"),
    ["start"],
    ["wait"],
    ["ok"],
    ["fail"],
    ["ignored"],
]
breaker_steps = st.lists(st.sampled_from(MOVES), min_size=15, max_size=40).map(
    lambda moves: [s for m in moves for s in m]
)


@quick
@given(breaker_steps)
@pytest.mark.long
def test_breaker(client, steps):
    assert play_breaker(World(client), steps) == play_breaker(World(None), steps)


def test_the_reference_cases_of_the_breaker(client):
    opened = calls("fail", "fail", "fail", "ok", "ok")
    assert play_breaker(World(client), opened) == "open"
    assert play_breaker(World(client), [*opened, "wait", "wait", *calls("fail", "ok", "ok")]) == "half_open"
    assert (
        play_breaker(World(client), [*opened, "wait", "wait", *calls("fail", "ok", "ok", "ok")]) == "closed"
    )


def test_each_success_after_a_breaker_closes_releases_more(client):
    world = World(client)
    world.call("breaker", "force", state="open")
    for ticket in range(100):
        world.arrive("breaker", f"job{ticket}", ticket, **BREAKER)
    world.call("breaker", "force", state="closed")
    for job in world.dispatch():
        epoch = world.call("breaker", "admit", holder=job, **BREAKER).detail
        world.call("breaker", "report", holder=job, epoch=epoch, outcome="0", **BREAKER)
    assert len(world.dispatch()) == 40


def test_a_probe_that_dies_gives_its_permit_back(client):
    world = World(client)
    play_breaker(world, [*calls(*["fail"] * 5), "wait", "wait", *["start"] * 4])
    assert world.arrive("breaker", "next", 1, **BREAKER).word == "held"
    world.advance(LEASE - 1)
    assert world.dispatch() == []
    world.advance(3)
    assert world.dispatch() == ["next"]
    assert world.arrive("breaker", "next", 1, **BREAKER).word == "probe"


def test_held_jobs_are_released_in_order_at_a_rising_rate(client):
    world, jobs = World(client), [f"job{number}" for number in range(150)]
    world.call("breaker", "force", state="open")
    for ticket, job in reversed(list(enumerate(jobs))):
        assert world.arrive("breaker", job, ticket, **BREAKER).word == "held"
    world.advance(1000)
    assert (world.dispatch(), world.parking.count_held()) == ([], 150)
    world.assert_every_key_expires()
    world.call("breaker", "force", state="closed")
    batches = [(world.dispatch(), world.advance(1))[0] for _ in range(5)]
    assert [len(batch) for batch in batches] == [10, 10, 20, 40, 70]
    assert [job for batch in batches for job in batch] == jobs
    assert world.parking.count_held() == 0


@quick
@given(
    st.lists(st.sampled_from(["first"] * 3 + ["retry"] * 3 + [1, 4]), min_size=20, max_size=80), st.booleans()
)
def test_budget(client, steps, local):
    world, firsts, retries = World(None if local else client), [], []
    for step in steps:
        if step == "first":
            world.call("budget", "first", ratio=0.25, floor=0.2)
            firsts.append(world.now)
        elif step == "retry":
            recent_firsts, recent_retries = (
                sum(at > world.now - 10 for at in times) for times in (firsts, retries)
            )
            allowed = recent_retries + 1 <= recent_firsts / 4 + 2
            assert (world.call("budget", "admit", ratio=0.25, floor=0.2).word == "ok") == allowed
            retries += [world.now] * allowed
        else:
            world.advance(step)
    world.assert_every_key_expires()


def test_retries_over_budget_are_woken_as_it_allows(client):
    world, spec = World(client), {"ratio": 0.5, "floor": 0.1}
    assert [world.arrive("budget", job, n, **spec).word for n, job in enumerate("abcd")] == [
        "ok",
        "held",
        "held",
        "held",
    ]
    for _ in range(2):
        world.call("budget", "first", **spec)
    world.advance(1)
    assert world.dispatch() == ["b"]
    assert world.arrive("budget", "b", 1, **spec).word == "ok"
    world.advance(10)
    assert world.dispatch() == ["c"]


@quick
@given(
    st.lists(
        st.sampled_from(["arrive"] * 3 + ["finish", "finish", "die", "cancel"]), min_size=10, max_size=40
    ),
    st.integers(1, 3),
)
@pytest.mark.long
def test_concurrency(client, steps, limit):
    world, running, waiting = World(client), [], []
    for number, step in enumerate(steps):
        if step == "arrive":
            has_room = len(running) < limit
            assert world.arrive("concurrency", str(number), number, limit=limit).word == (
                "ok" if has_room else "held"
            )
            (running if has_room else waiting).append(str(number))
        elif step == "finish" and running:
            world.call("concurrency", "release", holder=f"run-{running.pop(0)}", limit=limit)
        elif step == "die" and running:
            running.pop()
            for _ in range(2):
                world.advance(LEASE * 0.6)
                for job in running:
                    world.call("concurrency", "renew", holder=f"run-{job}")
        elif step == "cancel" and waiting:
            world.parking.remove([world.parking.claim(waiting.pop(0), 1)])
        woken = world.dispatch()
        assert woken == waiting[: limit - len(running)]
        for job in woken:
            assert world.arrive("concurrency", job, int(job), limit=limit).word == "ok"
            running.append(waiting.pop(0))
        world.assert_every_key_expires()


@quick
@given(
    st.lists(st.sampled_from(["arrive"] * 4 + ["fail", "fail", "die", "succeed"]), min_size=5, max_size=25)
)
def test_idempotency(client, steps):
    world, running, waiting, result = World(client), None, [], None
    for number, step in enumerate(steps):
        arrivals = [str(number)] * (step == "arrive")
        if running and step != "arrive":
            result = running.encode() if step == "succeed" else None
            if step == "die":
                world.advance(LEASE + 1)
            else:
                world.call("idempotency", "release", holder=f"run-{running}", result=result, ttl_ms=60_000)
            running, arrivals = None, world.dispatch()
            assert arrivals == (waiting if result else waiting[:1])
            waiting = waiting[len(arrivals) :]
        for job in arrivals:
            answer = world.arrive("idempotency", job, int(job))
            assert answer.word == ("done" if result else "held" if running else "ok")
            assert not result or answer.detail == result
            waiting += [job] * (answer.word == "held")
            running = job if answer.word == "ok" else running
        world.assert_every_key_expires()
