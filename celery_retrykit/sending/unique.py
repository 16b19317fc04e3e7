"""A sender's side of a unique job. waiting/unique_keys.py judges whether the job is a duplicate.

A transaction only stores the message, under a key of its own, so it waits for no other and cannot deadlock. The job
is judged after the commit: by its sender or, failing that, by a dispatcher.
"""

from dataclasses import replace
from functools import partial

from celery_retrykit.outages import is_outage
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending import outbox
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.waiting.parking import park_anywhere, to_parked
from celery_retrykit.waiting.unique_keys import Verdict, judge

_LEFT_TO_A_DISPATCHER = "Cannot take a unique job's key now; a dispatcher will"


def send_now(runtime: Runtime, message: OutgoingMessage, is_after_a_commit: bool) -> None:
    runtime = outbox.apart_from_the_sender(runtime)
    try:
        verdict = judge(runtime, message.envelope, outbox.GRACE, is_after_a_commit)
    except Exception as error:
        if not (is_after_a_commit and is_outage(error)):
            raise
        # The sender's work is committed, so an error would help nobody. Another store may keep the job.
        report_failure(_LEFT_TO_A_DISPATCHER, error)
        park_anywhere(runtime, message.envelope, Wait(message.due, WaitKind.UNSENT))
    else:
        _act_on(runtime, message, verdict)


def join(runtime: Runtime, message: OutgoingMessage) -> bool:
    parked = to_parked(runtime, message.envelope, Wait(message.due, WaitKind.UNSENT), is_indexed=False)
    # It is due soon whatever its ETA, so that a dispatcher takes its key in time.
    return outbox.store_in_transaction(
        runtime, (message, parked), outbox.GRACE, "judge", partial(_judge_stored, runtime)
    )


def _judge_stored(runtime: Runtime, stored: list[outbox.Stored]) -> None:
    """Each in a transaction of its own, which holds one key."""
    verdicts: list[Verdict] = []

    def judge_one(message: OutgoingMessage) -> int:
        verdicts.append(judge(runtime, message.envelope, outbox.GRACE, is_after_a_commit=True))
        return 1

    judged: list[tuple[OutgoingMessage, Verdict]] = []
    try:
        for message, parked in stored:
            outbox.need_database(runtime).outbox.take_out([parked], partial(judge_one, message))
            if verdicts:
                judged.append((message, verdicts.pop()))
    except Exception as error:  # the jobs are safe, so their sender is not to fail
        report_failure(_LEFT_TO_A_DISPATCHER, error)
    # Only now can any of them begin, so a transaction's sends of one key are one job.
    for message, verdict in judged:
        _act_on(runtime, message, verdict)


def _act_on(runtime: Runtime, message: OutgoingMessage, verdict: Verdict) -> None:
    assert message.when_judged
    message.when_judged(verdict.task_id)
    if verdict.unsent:
        envelope, parked = verdict.unsent
        stored = replace(message, envelope=envelope), parked
        outbox.publish_stored(runtime, runtime.need_unique_keys().take_out, [stored])
