"""The rate guard's arithmetic, on a clock that the test moves, and inline."""

import asyncio
import time
import urllib.error
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_retrykit import HeldTooLong, PolicyError, Retrier, RetryPolicy
from celery_retrykit.guards.rate import LocalRate, Rate
from celery_retrykit.policy.guards import count_and_period
from celery_retrykit.testing import no_waits
from tests.guards.test_state_machines import World, client, quick  # noqa: F401

SPEC = {"interval": 0.25, "early": 0, "burst": 1}


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("20/s", (20, 1)),
        ("600/m", (600, 60)),
        ("10000/d", (10000, 86400)),
        ("5/10s", (5, 10)),
        (" 1,000 per Hour", (1000, 3600)),
        ("0.5 / sec", (0.5, 1)),
    ],
)
def test_rates_as_people_write_them(text, rate):
    assert count_and_period(RetryPolicy(rate=text).rate.limit) == rate


@pytest.mark.parametrize("text", [20, "20", "0/s", "5/10", "1,5/s", "-1/s", "20/parsec", "1/0s"])
def test_what_is_no_rate(text):
    with pytest.raises(PolicyError, match="is not a rate"):
        RetryPolicy(rate=text)


@quick
@given(
    st.lists(st.sampled_from(["start", "start", 0.125, 1.0, "429", "after"]), max_size=40), st.integers(1, 3)
)
def test_the_script_and_its_local_twin_agree(client, steps, burst):  # noqa: F811
    world, spec = World(client), SPEC | {"burst": burst, "may_wait": 2, "inline": 1}
    local = LocalRate(lambda: world.now)
    for step in steps:
        if isinstance(step, float):
            world.advance(step)
            continue
        op, more = ("admit", {}) if step == "start" else ("slow", {"seconds": 3 * (step == "after")})
        ours, theirs = world.call("rate", op, **spec, **more), local.call(op, "x", **spec, **more)
        assert (ours.word, float(ours.detail or 0)) == (
            theirs.word,
            pytest.approx(float(theirs.detail or 0), abs=1e-3),
        )
    world.assert_every_key_expires()


def starts(world, seconds, held):
    """Let the woken jobs come back, and return when each started."""
    found = []
    for _ in range(seconds * 8):
        for job in world.dispatch():
            answer = world.arrive("rate", job, held[job], **SPEC, may_wait=1, place=held[job])
            found += [(job, world.now + float(answer.detail))] * (answer.word == "ok")
        world.advance(0.125)
    return found


def test_held_jobs_start_in_order_evenly_and_not_before_a_retry_after(client):  # noqa: F811
    world, held = World(client), {f"job{number}": number for number in range(1, 21)}
    answers = [
        world.arrive("rate", job, ticket, **SPEC, may_wait=0).word
        for job, ticket in {"first": 0, **held}.items()
    ]
    assert answers == ["ok"] + ["held"] * 20
    early = starts(world, 2, held)
    world.call("rate", "slow", seconds=5, **SPEC)
    allowed, late = world.now + 5, starts(world, 10, held)
    assert [job for job, _ in early + late] == list(held)
    assert ({b - a for (_, a), (_, b) in pairwise(early)}, late[0][1] >= allowed) == ({0.25}, True)


def test_a_429_halves_the_pace_which_climbs_back(client):  # noqa: F811
    world = World(client)

    def interval():
        waits = [float(world.call("rate", "admit", **SPEC, may_wait=9, inline=1).detail) for _ in range(2)]
        return waits[1] - waits[0]

    for _ in range(3):  # those of one moment count once
        world.call("rate", "slow", seconds=0, **SPEC)
    assert interval() == 0.5
    world.advance(10)
    assert interval() == 0.25


@pytest.mark.parametrize("broker", ["redis", "memory://"])
def test_inline_it_waits_for_its_turn_within_the_limits(make_site, broker):
    with make_site(broker):

        async def now():
            return time.time()

        retrier, began = Retrier({"rate": {"limit": "20/s", "name": "paced"}}), time.time()
        times = [retrier.call(time.time) for _ in range(4)]
        times += [asyncio.run(retrier.acall(now)) for _ in range(4)]
        # Measured from before the first call, since a busy machine can delay any one body. The guard allows 15 ms.
        assert min(at - began - turn / 20 for turn, at in enumerate(times)) >= -0.015
        slow = Retrier({"rate": {"limit": "1/m", "name": "slow"}, "max_hold": "10s"})
        slow.call(int)
        with pytest.raises(HeldTooLong, match="no turn for it within 10 s"):
            slow.call(int)

        def throttled():
            raise urllib.error.HTTPError("", 429, "", {"Retry-After": "30"}, None)

        shared = Retrier(
            {"rate": {"limit": "100/s", "name": "shared"}, "max_attempts": 1}, recover=lambda error: None
        )
        shared.call(throttled)
        with no_waits() as waits:
            shared.call(int)
        assert waits == [pytest.approx(30, abs=5)]


@pytest.mark.parametrize(("limit", "may_wait"), [("500/s", 0.1), ("20/s", 0)])
def test_a_new_job_waits_in_its_worker_only_where_a_hold_would_take_longer(limit, may_wait):
    guard = Rate.__new__(Rate)
    guard.spec, guard.requester = RetryPolicy(rate=limit).rate, SimpleNamespace(parking_key="key", may_wait=0)
    assert guard.parameters()["may_wait"] == may_wait
