"""The end of a job: its row is written and Celery reports its result, now or after an outage."""

import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from celery import Task

from celery_retrykit.capture import ErrorText, capture, rebuild
from celery_retrykit.jobs import rows
from celery_retrykit.jobs.envelope import Envelope
from celery_retrykit.jobs.feedback import report_first_attempt
from celery_retrykit.jobs.header import Ending, Header, Report, Verdict
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.jobs.results import dump_result, load_result
from celery_retrykit.jobs.sending import Outgoing
from celery_retrykit.log import error_line, logger, warn_rarely
from celery_retrykit.policy.context import RetryContext
from celery_retrykit.policy.decision import Reason
from celery_retrykit.stores.failures import Status
from celery_retrykit.task import workflow
from celery_retrykit.text import clean

# What a verdict may carry, so that the header stays inside one AMQP frame.
_MESSAGE_LIMIT = 1024
_TRACEBACK_LIMIT = 6 * 1024
_LINKED_LIMIT = 100

_LONGEST_DELAY = 60
_MOST_DOUBTFUL = 3
#: The key of a result that travels in a message's body.
_RESULT = "retrykit_result"
_NOTHING = object()


class Outage(NamedTuple):
    """Celery could not report a result for want of a server."""

    next_steps_sent: bool
    #: It could report that as a failure, so the server may be refusing this one result for good.
    is_doubtful: bool


class Conclusion:
    """Whatever cannot be done now goes back to the broker as a verdict, so the body does not run again."""

    def __init__(self, kit: Kit, task: Task, envelope: Envelope, header: Header) -> None:
        self.kit, self.task, self.envelope, self.header = kit, task, envelope, header
        self.verdict = header.verdict
        #: The change to the row that is still to be written.
        self.ending = self.verdict.ending if self.verdict else None
        self.result: Any = _NOTHING
        self.error: BaseException | None = None
        #: False where the job runs inside its caller, whose transaction the row then belongs to.
        self.in_worker = True
        self.statuses_kept: tuple[str, ...] = (Status.FAILED, Status.RECOVERED)
        #: The message has been sent again as it came.
        self.is_repeating = False
        self._store_is_down = False

    @property
    def is_overdue(self) -> bool:
        """Whether this message only carries the end of a job that is over."""
        return self.verdict is not None and self.verdict.crash is None

    def repeat(self) -> Any:
        """Return or raise what the job did."""
        assert self.verdict
        assert self.verdict.report
        self._write()
        if error := self.verdict.report.error:
            raise self.fails(rebuild(error.type, error.message))
        return self.returns(load_result(self.kit.app, self.envelope.payload(trusted=True)[2][_RESULT]))

    def returns(self, result: Any) -> Any:
        self.result = result
        return result

    def fails(self, error: BaseException) -> BaseException:
        self.error = error
        return error

    def keep_row(self, header: Header, **ending: Any) -> None:
        if ending["status"] in self.statuses_kept:
            self.header = header
            self.ending = Ending(**ending, linked_ids=workflow.linked_ids(self.envelope))
            self._write()

    def close_row(self, status: Status) -> None:
        """End the row of a requeued job. Any other job has none."""
        if self.header.generation:
            self.ending = Ending(status=status)
            if not workflow.continues(self.task):  # or else not before the next step is sent
                self._write()

    def abandon(self, crash: ErrorText, attempts: int) -> None:
        """Leave nothing to do but write a row."""
        crashed = Ending(status=Status.FAILED, reason=Reason.CRASHED, error=crash, attempts=attempts)
        self.ending = self.ending or crashed
        self.verdict = Verdict(ending=self.ending)

    def finish(
        self, context: RetryContext, problem: BaseException | None, outage: Outage | None
    ) -> Outgoing | None:
        report, delays = None, self.verdict.delays if self.verdict else 0
        if outage and delays >= (
            _MOST_DOUBTFUL if outage.is_doubtful else context.policy.max_hold / _LONGEST_DELAY + 120
        ):
            outage = None
        if problem and outage:
            warn_rarely("Cannot report a job's result; it will be reported later", problem)
            if self.error is None and self.result is _NOTHING:  # the run has not begun
                self.is_repeating = True
                return self._later(self.envelope.header(), self.verdict)
            report = self._report(outage)
        if problem and not report and self.error is None and context.policy.on_give_up == "store":
            self._backstop(context, problem)
        self._write()
        if self.ending is None and report is None:
            return None
        return self._later(self.header, Verdict(ending=self.ending and _portable(self.ending), report=report))

    def _backstop(self, context: RetryContext, problem: BaseException) -> None:
        """Celery failed the job outside its attempt: in `before_start`, or while sending the next step."""
        logger.error(
            "%s[%s]: failed outside its body: %s", self.task.name, context.task_id, error_line(problem)
        )
        report_first_attempt(self.kit, self.header, problem)
        if self.ending is None or self.ending.status != Status.FAILED:
            self.ending = Ending(
                status=Status.FAILED,
                reason=Reason.NOT_RETRYABLE,
                error=capture(problem),
                attempts=context.attempt,
                linked_ids=workflow.linked_ids(self.envelope),
                overrules=self.result is not _NOTHING,
            )

    def _write(self) -> None:
        if self.ending is None or self._store_is_down:
            return
        try:
            if self.kit.failures:
                with self.kit.own_transaction() if self.in_worker else nullcontext():
                    rows.record(self.kit, self.envelope.with_headers(self.header), self.ending)
        except Exception as error:
            self._store_is_down = True
            then = "it will be written later" if self.in_worker else "the caller has the outcome"
            warn_rarely(f"Cannot write a job's row; {then}", error)
        else:
            self.ending = None

    def _report(self, outage: Outage) -> Report | None:
        if self.error is not None:
            return Report(error=shortened(capture(self.error), traceback_limit=100))
        if (result := dump_result(self.kit.app, self.result)) is None:
            return None
        self.envelope = self.envelope.with_workflow(**{_RESULT: result})
        sent_before = bool(self.verdict and self.verdict.report and self.verdict.report.next_steps_sent)
        return Report(next_steps_sent=sent_before or outage.next_steps_sent)

    def _later(self, header: Header, verdict: Verdict | None) -> Outgoing:
        delays = self.verdict.delays if self.verdict else 0
        if verdict:
            verdict = verdict.model_copy(update={"delays": delays + 1})
        envelope = self.envelope.with_headers(header.but(verdict=verdict))
        return Outgoing(envelope, time.time() + min(1 + delays / 2, _LONGEST_DELAY), "outage")


def _portable(ending: Ending) -> Ending:
    errors = {
        name: shortened(error) for name in ("error", "recover_error") if (error := getattr(ending, name))
    }
    return ending.model_copy(update={**errors, "linked_ids": ending.linked_ids[:_LINKED_LIMIT]})


def shortened(error: ErrorText, traceback_limit: int = _TRACEBACK_LIMIT) -> ErrorText:
    message, traceback = clean(error.message, _MESSAGE_LIMIT), clean(error.traceback, traceback_limit)
    return replace(error, message=message, traceback=traceback)
