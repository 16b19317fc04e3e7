"""The tracked jobs that this worker has. One that ends before the next look is written only once, as ended."""

import time
from dataclasses import dataclass, replace
from typing import Any

from celery.worker import state

from celery_retrykit.execution.cover import next_header
from celery_retrykit.jobs import tracking
from celery_retrykit.jobs.update_buffer import UpdateBuffer
from celery_retrykit.jobs.updates import NOT_STARTED, Event, Update
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.sequence import SEQUENCE_HEADER, is_a_copy, sequence_of
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.tracked import State, record_key, version_of
from celery_retrykit.tracking.reports import Reports
from celery_retrykit.worker.cancellations import Cancellations


@dataclass(slots=True)
class _Job:
    request: Any
    #: As it arrived.
    envelope: Envelope
    #: Its sender has not tracked it, so it has got its sequence number here, and nobody has made its summary.
    is_new: bool
    is_described: bool = False
    written: State | None = None
    has_told_start: bool = False
    was_let_go: bool = False


class JobsInHand:
    def __init__(self, runtime: Runtime, name: str, buffer: UpdateBuffer, reports: Reports) -> None:
        self.runtime, self.name, self.buffer, self.reports = runtime, name, buffer, reports
        self._jobs: dict[str, _Job] = {}
        self._check_before = 0
        self.cancellations = Cancellations(runtime)

    def receive(self, request: Any) -> None:
        """Note a job that has arrived, and give whatever follows from its message the next sequence number."""
        arrival, runtime = request.arrival, self.runtime
        arrived = sequence_of((envelope := arrival.envelope).headers)
        is_only_a_report = not arrived and '"verdict"' in arrival.raw_header
        if is_only_a_report or not (header := next_header(runtime, request.task, arrived)):
            return
        if not arrived:
            envelope = envelope.with_headers(**header)
            header = next_header(runtime, request.task, sequence_of(header))
        elif arrived < self.reports.check_before():
            arrival.sequence_to_check = arrived
        arrival.envelope = arrival.envelope.with_headers(**header)
        request.request_dict.pop(SEQUENCE_HEADER, None)  # the task is not to see it, or to copy it
        if (earlier := self._jobs.get(request.id)) and earlier.request.time_start:
            # A retry can come before its run's answer.
            self.buffer.add([self._update(earlier, State.RUNNING)])
        job = self._jobs[request.id] = _Job(request, envelope, is_new=not arrived)
        if is_a_copy(runtime.app, envelope):
            update = self._update(job, State.RECEIVED)
            update.story.append(Event(time.time(), "copy", envelope.route.queue))
            self.buffer.add([update])

    def finish(self, request: Any, updates: list[Update]) -> None:
        """A run has answered, with what it has to say of its own job and of those that it has sent."""
        hold = next(
            (each for each in updates if each.task_id == request.id and each.state == State.HELD), None
        )
        if hold and request.time_start:
            # `write` may have seen the job in its child, and said that it had started.
            hold.story.append(Event(request.time_start, NOT_STARTED))
        if (job := self._jobs.get(request.id)) and job.request is request:
            running = self._update(job, State.RUNNING if request.time_start else State.RECEIVED)
            last = version_of(running.sequence, State.RUNNING)
            if any(each.task_id == request.id and each.version > last for each in updates):
                self._jobs.pop(request.id, None)
            updates = [replace(running, story=[]) if hold else running, *updates]
        self.buffer.add(updates)

    def write(self, unsettled: list[Any]) -> None:
        """Write where each job is. `unsettled` has the messages whose jobs wait for a write of this worker's."""
        # The leader may have taken this worker for dead.
        is_all_due, self._check_before = self._check_before != self.reports.last_read, self.reports.last_read
        let_go, updates, unsettled_ids = [], [], set(map(id, unsettled))
        for job in list(self._jobs.values()):
            now = State.RUNNING if job.request.time_start else State.RECEIVED
            if (job.written != now or is_all_due) and not job.request.is_duplicate:
                updates.append(self._update(job, now))
                job.written = now
            is_let_go = not (id(job.request.message) in unsettled_ids or _is_in_hand(job.request))
            # Twice, since a request passes between Celery's lists in more than one step.
            let_go += [job] if is_let_go and job.was_let_go else []
            job.was_let_go = is_let_go
        self.buffer.add(updates)
        assert self.runtime.database
        self.buffer.write(store := self.runtime.database.tracked)
        if let_go := [job for job in let_go if self._jobs.get(job.request.id) is job]:
            # The number that such a duplicate got here has replaced what the record said of the real run.
            if outdated := [job for job in let_go if job.is_new and job.request.is_duplicate]:
                store.forget(self._keys_of(outdated), self.name)
            store.give_back(self.name, self._keys_of(let_go))
            for job in let_go:
                if self._jobs.get(job.request.id) is job:
                    del self._jobs[job.request.id]

    def _keys_of(self, jobs: list[_Job]) -> list[str]:
        return [record_key(job.request.id, self.runtime.scope.environment) for job in jobs]

    def _update(self, job: _Job, now: State) -> Update:
        request = job.request
        update = tracking.update_for(job.envelope, now, worker=self.name, is_trusted=True)
        assert update
        update.arrived, update.due = update.sequence, request.eta and request.eta.timestamp()
        if job.is_new and not job.is_described:
            update.to_describe, job.is_described = job.envelope, True
        if now == State.RUNNING:
            update.at -= max(time.time() - request.time_start, 0)
            if not job.has_told_start:
                update.story.append(
                    Event(request.time_start, "started", request.hostname, job.envelope.attempt)
                )
                job.has_told_start = True
        return update


def _is_in_hand(request: Any) -> bool:
    if request in state.reserved_requests or request in state.active_requests:
        return True
    channel = request.message.channel  # it waits for its ETA, or for Celery's rate limit
    is_connected = getattr(channel, "is_open", True) and not getattr(channel, "closed", False)
    return is_connected and not (request.acknowledged or request.time_start)
