"""How a paced requeue brakes itself. No I/O: a batch and the time go in, and a batch comes out."""

import math
from dataclasses import replace

from celery_retrykit.policy.durations import in_words
from celery_retrykit.stores.batches import Batch, BatchStatus, FirstAttempts

#: How many jobs go first, alone.
TRIAL = 5
#: Each step sends this many seconds' worth of jobs, so no second has more than a tenth above the rate.
_STEP = 0.1
_MOST_AT_ONCE = 200
#: A batch gets no further ahead of its workers than this many seconds' worth, or this many jobs.
_LEAD_SECONDS, _LEAD_JOBS = 10, 20
_PATIENCE = 300.0
_JUDGE_AFTER, _JUDGE_WINDOW = 5, 20
_SLOWEST = 0.2


def restarted(batch: Batch, now: float) -> Batch:
    """At its start, and when it is resumed: try a few jobs first."""
    return replace(
        batch,
        status=BatchStatus.TRYING if batch.rate else BatchStatus.RUNNING,
        note="",
        pace=batch.rate or 0.0,
        next_at=max(batch.next_at, now),
        judged=batch.heard,
        paced=batch.heard,
        sent_before=batch.sent,
        heard_before=sum(batch.heard),
        stalled_since=None,
    )


def plan(batch: Batch, now: float) -> tuple[Batch, int]:
    """The batch in the light of what its jobs have reported, and how many to send now."""
    if batch.rate is None:
        return batch, _MOST_AT_ONCE
    batch = _judged(_repaced(batch, batch.rate, now))
    sent, heard = batch.sent - batch.sent_before, sum(batch.heard) - batch.heard_before
    if batch.status == BatchStatus.PAUSED:
        return batch, 0
    lead = max(_LEAD_JOBS, math.ceil(batch.pace * _LEAD_SECONDS))
    room = TRIAL - sent if batch.status == BatchStatus.TRYING else lead - (sent - heard)
    if room > 0:
        return replace(batch, stalled_since=None), min(room, max(1, int(batch.pace * _STEP)), _MOST_AT_ONCE)
    since = batch.stalled_since or now
    if now - since > _PATIENCE:
        note = f"No job has made an attempt for {in_words(_PATIENCE)}. Is a worker reading their queue?"
        return replace(batch, status=BatchStatus.PAUSED, note=note), 0
    return replace(batch, stalled_since=since), 0


def _judged(batch: Batch) -> Batch:
    news: FirstAttempts = batch.heard.since(batch.judged)
    trying, reports = batch.status == BatchStatus.TRYING, sum(news)
    if reports < (TRIAL if trying else _JUDGE_AFTER):
        return batch
    failing = news.failed > news.ok and (trying or news.failed >= _JUDGE_AFTER)
    if failing or (news.ok == 0 and (trying or reports >= _JUDGE_WINDOW)):
        which = f"{reports - news.ok} of the {'first' if trying else 'latest'} {reports} jobs"
        note = f"{which} failed again: {batch.last_error}"
        return replace(batch, status=BatchStatus.PAUSED, note=note)
    if trying or reports >= _JUDGE_WINDOW:
        return replace(batch, status=BatchStatus.RUNNING, judged=batch.heard)
    return batch


def _repaced(batch: Batch, rate: float, now: float) -> Batch:
    """Half the pace after a 429; then 5% more for each second with only good news."""
    news, age = batch.heard.since(batch.paced), now - batch.paced_at
    if news.throttled and age >= 0.5:
        pace = max(batch.pace / 2, min(_SLOWEST, rate))
    elif news.ok and not news.throttled and age >= 1 and batch.pace < rate:
        pace = min(batch.pace * 1.05 + 0.05, rate)
    else:
        return batch
    return replace(batch, pace=pace, paced=batch.heard, paced_at=now)
