"""Guards, pauses, overrides, cancels and expiry, together."""

import random
import time
from contextlib import ExitStack
from itertools import pairwise

import pytest
import time_machine

from celery_retrykit import clear_override, force_breaker, override_policy, pause, resume, waiting_jobs
from celery_retrykit.policy.guards import count_and_period
from celery_retrykit.stores.waits import WaitKind
from tests.waiting.simulation import TASK, TICK, Simulation

PARTNERS = ("acme", "globex")


@pytest.fixture
def simulate(make_site, redis_server, monkeypatch):
    """simulate(**guards) has one task, whose jobs are labelled by partner and share those guards."""

    def make(**guards):
        policy = {"max_attempts": 3, "backoff": 0, "label": "partner", "max_hold": "1d", **guards}
        settings = {"REDIS_URL": redis_server.url, "TASKS": {TASK: policy}}
        site = stack.enter_context(make_site("memory://", None, retrykit=settings))
        return Simulation(
            site, stack.enter_context(time_machine.travel(1_900_000_000, tick=False)), monkeypatch
        )

    with ExitStack() as stack:
        yield make


def override(world, changes):
    override_policy(TASK, changes) if changes else clear_override(TASK)
    world.learn_the_controls()


def send_many(world, count, partners=("acme",)):
    for number in range(count):
        world.send(partners[number % len(partners)])
    world.run_for(TICK)


@pytest.mark.parametrize("limit", [{"rate": "5/s"}, {"rate": "1/m"}, {"concurrency": {"limit": 1}}])
def test_a_backlog_runs_at_full_speed_once_its_override_is_cleared(simulate, limit):
    world = simulate()
    override(world, limit)
    send_many(world, 150)
    assert len(world.run_for(1)) <= 6
    override(world, None)
    world.run_for(1)
    assert (len(world.starts), world.parked()) == (150, [])


@pytest.mark.parametrize("old", ["5/s", "1/h"])
def test_a_backlog_follows_a_raised_rate(simulate, old):
    world = simulate(rate=old)
    send_many(world, 250)
    override(world, {"rate": "100/s"})
    world.run_for(1, body_takes=0)
    assert 90 <= len(world.run_for(1, body_takes=0)) <= 100


def test_a_backlog_follows_a_lowered_rate(simulate):
    world = simulate(rate="50/s")
    send_many(world, 100)
    override(world, {"rate": "2/s"})
    starts = world.run_for(4, body_takes=0)
    assert len(starts) >= 7
    assert min(later.at - start.at for start, later in pairwise(starts)) >= 0.5


def test_a_backlog_follows_a_concurrency_limit_while_no_job_ends(simulate):
    world = simulate(concurrency={"limit": 1})
    send_many(world, 20)
    override(world, {"concurrency": {"limit": 6}})
    world.run_for(1)
    assert list(world.running) == [f"job{number}" for number in range(6)]
    override(world, {"concurrency": {"limit": 2}})
    world.finish_all()
    world.run_for(1)
    assert len(world.running) == 2


@pytest.mark.parametrize(("guards", "pace"), [({"rate": "5/s"}, 19), ({"concurrency": {"limit": 2}}, 20)])
@pytest.mark.parametrize("partners", [PARTNERS, ("globex",) * 9 + ("acme",)], ids=["half", "most"])
def test_a_paused_partner_takes_nothing_from_a_shared_limit(simulate, guards, pace, partners):
    world = simulate(**guards)
    send_many(world, 30 * len(partners), partners)
    pause(TASK, "globex")
    world.learn_the_controls()
    starts = world.run_for(4, body_takes=0.3)
    assert {start.partner for start in starts} == {"acme"}
    assert len(starts) >= pace - 1


def test_a_half_open_breaker_finds_a_probe_behind_paused_jobs(simulate):
    world = simulate(breaker={"min_calls": 1, "window": 1, "open_for": "1s", "probes": 1}, max_attempts=1)
    send_many(world, 1)
    world.finish("job0", OSError())
    send_many(world, 21, ("globex",) * 20 + ("acme",))
    pause(TASK, "globex")
    world.learn_the_controls()
    assert [start.task_id for start in world.run_for(1.2)] == ["job21"]


def test_a_resume_wakes_its_jobs_in_order_and_then_forgets_the_pause(simulate):
    world = simulate()
    pause(TASK)
    world.learn_the_controls()
    for _ in range(12):
        send_many(world, 1)
    assert ({job.kind for job in world.parked()}, world.run_for(3)) == ({WaitKind.PAUSE}, [])
    resume(TASK, rate=4)
    world.learn_the_controls()
    starts = world.run_for(6, body_takes=0)
    assert [start.task_id for start in starts] == [f"job{number}" for number in range(12)]
    assert starts[-1].at - starts[0].at == pytest.approx(11 / 4, abs=0.3)
    assert world.runtime.controls.store.read(["pause"]) == []


class Model:
    """Takes random steps, and checks after each what must always hold."""

    def __init__(self, world, chance, limits):
        self.world, self.chance, self.limits, self.own_limits = world, chance, limits, limits
        self.paused, self.is_open, self.last_start = set(), False, None

    def step(self):
        weights = {
            self.send: 10,
            self.deliver: 14,
            self.finish: 5,
            self.world.tick: 4,
            self.change_a_limit: 1.5,
        }
        weights |= {self.toggle_a_pause: 1.5, self.toggle_the_breaker: 0.2, self.cancel: 1, self.run_now: 0.5}
        weights |= {self.revoke: 0.7, self.finish_all: 1}
        self.chance.choices(list(weights), list(weights.values()))[0]()
        assert self.world.whereabouts() == dict.fromkeys(self.world.partners, 1), "a job is lost or doubled"

    def send(self):
        self.world.send(self.chance.choice(PARTNERS), self.chance.choice([None, None, 0.5, 3]))

    def deliver(self):
        world = self.world
        if world.broker and (start := world.deliver(self.chance.randrange(len(world.broker)))):
            assert start.partner not in self.paused
            assert not self.is_open
            assert len(world.running) <= self.concurrency
            # A start may be 15 ms early.
            assert (
                self.last_start is None
                or start.at - self.last_start >= self.interval - 0.015
                or not self.interval
            )
            self.last_start = start.at if self.interval else None

    def finish(self):
        if running := sorted(self.world.running):
            self.world.finish(self.chance.choice(running), self.chance.choice([None, None, OSError()]))

    def finish_all(self):
        self.world.finish_all()
        self.settle()

    def change_a_limit(self):
        options = {"rate": ["2/s", "8/s", "1/m"], "concurrency": [{"limit": limit} for limit in (1, 2, 5)]}
        changes = {
            name: self.chance.choice(some) for name, some in options.items() if self.chance.random() < 0.4
        }
        if ("rate" in self.own_limits | changes) != ("rate" in self.limits):
            self.last_start = None
        if "concurrency" not in self.limits:  # a limit that is added cannot count the jobs that run already
            self.world.finish_all()
        self.limits = self.own_limits | changes
        override(self.world, changes)
        if self.chance.random() < 0.6:
            self.settle()

    def toggle_a_pause(self):
        partner = self.chance.choice(PARTNERS)
        resume(TASK, partner, rate=1000) if partner in self.paused else pause(TASK, partner)
        self.paused ^= {partner}
        self.world.learn_the_controls()

    def toggle_the_breaker(self):
        self.is_open = not self.is_open
        force_breaker(TASK, "open" if self.is_open else "closed")

    def cancel(self):
        if jobs := sorted(waiting_jobs(), key=lambda job: job.task_id):
            assert self.chance.choice(jobs).cancel()

    def run_now(self):
        if jobs := sorted(waiting_jobs(), key=lambda job: job.task_id):
            assert self.chance.choice(jobs).run_now()

    def revoke(self):
        if self.world.broker:
            self.world.revoke_on_the_broker(self.chance.randrange(len(self.world.broker)))

    def settle(self):
        """After two seconds, no capacity lies idle while a job that could use it waits."""
        for _ in range(round(2 / TICK)):
            self.world.tick()
            while self.world.broker:
                self.deliver()
        able = [job for job in self.world.parked() if self.world.partners[job.task_id] not in self.paused]
        if able and not self.is_open and len(self.world.running) < self.concurrency:
            assert self.interval, able
            assert time.time() - self.world.starts[-1].at <= self.interval * 1.05 + 4 * TICK, able

    @property
    def concurrency(self):
        return self.limits.get("concurrency", {"limit": 10**6})["limit"]

    @property
    def interval(self):
        count, period = count_and_period(self.limits["rate"]) if "rate" in self.limits else (1, 0)
        return period / count


@pytest.mark.parametrize("seed", range(8))
def test_no_job_is_lost_or_doubled_no_limit_is_passed_and_no_capacity_is_idle(simulate, seed):
    limits = [
        {},
        {"rate": "4/s"},
        {"concurrency": {"limit": 2}},
        {"rate": "4/s", "concurrency": {"limit": 2}},
    ][seed % 4]
    world = simulate(breaker={"min_calls": 1000, "window": 1000}, **limits)
    model = Model(world, random.Random(seed), limits)
    for _ in range(150):
        model.step()
    for partner in model.paused:
        resume(TASK, partner, rate=1000)
    force_breaker(TASK, "closed")
    override(world, {"rate": "1000/s"})
    world.finish_all()
    world.run_for(4, body_takes=0)
    assert (world.parked(), {len(ends) for ends in world.ends.values()}) == ([], {1})
    assert not world.runtime.redis.exists(*world.runtime.redis_parking.redis_keys)
