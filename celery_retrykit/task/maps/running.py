"""Running the items of a map inside its job, each under its task's policy."""

import secrets
import time
from dataclasses import replace
from functools import partial
from typing import Any

from celery import Task, _state
from celery.exceptions import Reject, WorkerLostError
from kombu import serialization

from celery_retrykit.capture import capture
from celery_retrykit.execution.items import ITEM_HEADER, Item, has_ended, through_outages
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import CeleryFailed, LeftToCelery, Outcome, Succeeded
from celery_retrykit.execution.run import Run
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.header import HEADER, Header, task_digest
from celery_retrykit.messages.work import CrashToJudge, shortened
from celery_retrykit.policy.context import active_context
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import submit


class Items:
    def __init__(self, outer: Run, task: Task, chunk: str) -> None:
        self.outer, self.task, self.chunk = outer, task, chunk
        self.runtime, self.store = outer.job.runtime, outer.job.runtime.need_items()
        self.request = outer.job.task.request
        self.mode = replace(outer.job.mode, send=self._send, reads_tracebacks=False)
        #: Tells this run's starts from those of another copy of the message.
        self.token = secrets.token_hex(16)

    def run(self, calls: list[list[Any]]) -> list[Any]:
        """Begin every item that has not been begun. Returns the results of those that succeeded here."""
        before, results = self.store.read(self.chunk), []
        for number, args in enumerate(calls):
            item = Item(self.chunk, number)
            if item.entry("end") in before or item.entry("sent") in before:
                continue
            if item.entry("begun") in before:
                self._send_as_crashed(self._job(item, args))
            else:
                job = self._job(item, args)
                if (
                    through_outages(partial(self.store.add, self.chunk, item.entry("begun"), self.token))
                    != self.token
                ):
                    continue
                outcome = self._attempt(job, args)
                if has_ended(outcome):
                    if isinstance(outcome, Succeeded):
                        results.append(outcome.result)
                    continue
            through_outages(partial(self.store.put, self.chunk, item.entry("sent"), ""))
        return results

    def _job(self, item: Item, args: list[Any]) -> Job:
        outer, task_id = self.outer.job.envelope, item.task_id
        own = {HEADER: Header(job=item.job_id, task=task_digest(task_id)).dump(), ITEM_HEADER: item.header}
        envelope = compose(
            self.task,
            task_id,
            args,
            {},
            headers={**(self.request.headers or {}), **own},
            serializer=serialization.registry.type_to_name[outer.content_type],
            priority=outer.properties.get("priority"),
        )
        envelope = replace(envelope, route=outer.route).with_headers(
            root_id=self.request.root_id, parent_id=outer.task_id
        )
        return Job.of(self.runtime, self.task, envelope, self.mode)

    def _attempt(self, job: Job, args: list[Any]) -> Outcome:
        def call_task(run: Run) -> CeleryFailed | None:
            try:
                self.task(*args)
            except Exception as error:
                return None if run.outcome else CeleryFailed(error)
            return None

        # With no policy it is a direct call, as in Celery, where `self.retry()` only raises.
        self.task.push_request(**{} if job.cover.is_as_stock else self._request_of(job, args))
        _state.push_current_task(self.task)
        token = active_context.set(None)  # an item masks its own secrets, and not every value of the map
        try:
            outcome = Run(job).perform(call_task)
        finally:
            active_context.reset(token)
            _state.pop_current_task()
            self.task.pop_request()
        is_left = isinstance(outcome, LeftToCelery) and isinstance(outcome.signal, Reject)
        if is_left and not (has_ended(outcome) or outcome.next):  # no broker has this item to give back
            self._send(OutgoingMessage(job.envelope, 0))
        return outcome

    def _request_of(self, job: Job, args: list[Any]) -> dict[str, Any]:
        outer, headers = self.request, job.envelope.headers
        return {
            **{name: headers[name] for name in ("id", "task", "root_id", "parent_id")},
            "args": args,
            "kwargs": {},
            "called_directly": False,
            "hostname": outer.hostname,
            "delivery_info": {**(outer.delivery_info or {}), "redelivered": False},
            "headers": {**(outer.headers or {}), HEADER: headers[HEADER], ITEM_HEADER: headers[ITEM_HEADER]},
        }

    def _send_as_crashed(self, job: Job) -> None:
        """An earlier run of the map crashed during this item. The item's policy decides whether it runs again."""
        error = self.outer.executor.context.last_error or WorkerLostError("The worker died during this job.")
        header = job.header.but(work=CrashToJudge(crash=shortened(capture(error))), started=time.time())
        self._send(OutgoingMessage(job.envelope.with_headers(header), 0))

    def _send(self, outgoing: OutgoingMessage) -> None:
        through_outages(partial(submit, self.runtime, outgoing))
