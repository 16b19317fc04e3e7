"""A deployment in one process, on a real Redis and a clock that the test moves. Only the broker is a list."""

import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import NamedTuple

from celery_retrykit.execution import admission
from celery_retrykit.execution.carry_out import carry_out
from celery_retrykit.execution.executor import Executor
from celery_retrykit.execution.job import Job, Mode
from celery_retrykit.execution.outcomes import GaveUp, Succeeded
from celery_retrykit.guards.leases import keeper
from celery_retrykit.jobs import revocations, rows
from celery_retrykit.messages.compose import compose
from celery_retrykit.stores.control_cache import KINDS
from celery_retrykit.waiting.dispatcher import dispatch_due
from celery_retrykit.waiting.guard_timers import GuardTimers
from celery_retrykit.waiting.resuming import Resumes
from tests.project import tasks

TASK = "by.settings"
#: The dispatcher's duties run this often.
TICK = 0.1


class Start(NamedTuple):
    task_id: str
    partner: str
    at: float


class Simulation:
    def __init__(self, site, clock, monkeypatch):
        self.runtime, self.clock = site.runtime.detached, clock
        self.runtime.is_worker = True
        self.broker, self.running, self.starts = [], {}, []
        #: By task id: its partner, and each way in which it has ended.
        self.partners, self.ends = {}, {}
        self._napped, self._renewals = 0.0, set()
        self._use_the_clock_in_redis(monkeypatch)
        monkeypatch.setattr(
            self.runtime.publisher, "publish", lambda envelope, *_: self.broker.append(envelope)
        )
        monkeypatch.setattr(admission, "time", SimpleNamespace(time=time.time, sleep=self._nap))
        monkeypatch.setattr(keeper, "keep", self._renewals.add)
        monkeypatch.setattr(keeper, "drop", self._renewals.discard)
        self.mode = Mode(
            guards=self.runtime.guards, send=lambda sent: self.broker.append(sent.envelope), in_worker=True
        )
        timers = GuardTimers(self.runtime, self.runtime.redis_guards)
        self.duties = [timers.follow_overrides, timers.tick, Resumes(self.runtime)]

    def _use_the_clock_in_redis(self, monkeypatch):
        client, self._clock_key = self.runtime.redis, f"{self.runtime.prefix}:now"
        register, now = client.register_script, f"{{redis.call('GET', '{self._clock_key}'), 0}}"
        monkeypatch.setattr(
            client, "register_script", lambda text: register(text.replace("redis.call('TIME')", now))
        )
        monkeypatch.setattr(client, "time", lambda: (time.time(), 0))
        client.set(self._clock_key, time.time())

    def _advance(self, seconds):
        self.clock.shift(seconds)
        self.runtime.redis.set(self._clock_key, time.time())

    def _nap(self, seconds):
        self._napped += seconds

    def send(self, partner, expires_in=None):
        task_id = f"job{len(self.partners)}"
        expires = expires_in and datetime.fromtimestamp(time.time() + expires_in, UTC)
        self.partners[task_id], self.ends[task_id] = partner, []
        self.broker.append(compose(tasks.by_settings, task_id, (), {"partner": partner}, expires=expires))
        return task_id

    def learn_the_controls(self):
        self.runtime.control_cache.post(self.runtime.controls.store.read(KINDS))

    def deliver(self, position=0):
        """A worker takes one message. Returns the job's start, if its body begins."""
        self._advance(0.00001)  # so that no two jobs have the same place
        envelope, self._napped = self.broker.pop(position), 0.0
        if revocations.is_notice(envelope.header()):
            return self.ends[envelope.task_id].append("revoked")
        executor = Executor(Job.of(self.runtime, tasks.by_settings, envelope, self.mode))
        if (outcome := executor.admit()) or executor._obstacle:
            return self._end(executor, outcome or executor.execute(None))
        assert envelope.task_id not in self.running
        self.running[envelope.task_id] = executor
        self.starts.append(
            Start(envelope.task_id, self.partners[envelope.task_id], time.time() + self._napped)
        )
        return self.starts[-1]

    def revoke_on_the_broker(self, position):
        """As a worker's main process ends a job that it knows to be revoked."""
        envelope = self.broker.pop(position)
        rows.reopen(self.runtime, envelope)
        self.ends[envelope.task_id].append("revoked")

    def finish(self, task_id, error=None):
        def body():
            if error:
                raise error

        executor = self.running.pop(task_id)
        self._end(executor, executor.execute(body))

    def _end(self, executor, outcome):
        with carry_out(executor.job, outcome), suppress(AttributeError):
            executor.attempts.gate.leave()
        if isinstance(outcome, Succeeded | GaveUp):
            self.ends[executor.job.envelope.task_id].append(type(outcome).__name__)

    def tick(self):
        self._advance(TICK)
        for call in (*self._renewals, *self.duties):
            call()
        while dispatch_due(self.runtime, self.runtime.redis_parking) == 0:
            pass

    def run_for(self, seconds, body_takes=None):
        """With workers that keep up. Returns the starts. Without `body_takes`, no body ends."""
        first = len(self.starts)
        for _ in range(round(seconds / TICK)):
            self.tick()
            while self.broker:
                self.deliver()
                if body_takes == 0:
                    self.finish_all()
            for start in self.starts if body_takes else ():
                if start.task_id in self.running and start.at + body_takes <= time.time() + 1e-6:
                    self.finish(start.task_id)
        return self.starts[first:]

    def finish_all(self):
        for task_id in list(self.running):
            self.finish(task_id)

    def parked(self):
        return list(self.runtime.redis_parking.waiting())

    def whereabouts(self):
        """How many times each job is found: on the broker, parked, running or ended."""
        ended = [task_id for task_id, ends in self.ends.items() for _ in ends]
        return Counter([*(each.task_id for each in self.broker + self.parked()), *self.running, *ended])
