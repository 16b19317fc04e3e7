"""How a paced requeue brakes itself. No I/O: a batch and the time go in, and a batch comes out."""

import math
from dataclasses import replace

from celery_retrykit.policy.durations import in_words
from celery_retrykit.stores.batches import Batch, BatchStatus, Fate, Reports

#: A batch first sends only this many jobs, and waits to see how they do.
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
    """The batch as it starts or is resumed. It then tries a few jobs first."""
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
    """Update the batch with what its jobs have reported, and say how many jobs to send now."""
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


def was_too_hasty(batch: Batch) -> bool:
    """Whether the batch has paused itself for jobs that have since ended well, for the most part."""
    if not batch.has_paused_itself or batch.tally.get(Fate.OUT) or not batch.tally.get(Fate.SUCCEEDED):
        return False
    ended_badly = batch.tally.get(Fate.FAILED, 0) + batch.tally.get(Fate.OTHERWISE, 0)
    if sum(batch.judged) > batch.heard_before:
        # It had passed its trial. Earlier failures are not held against it, since a mistake costs only a new trial.
        ended_badly -= batch.judged[1] + batch.judged[2]
    return 2 * ended_badly < sum(batch.heard.since(batch.judged))


def _judged(batch: Batch) -> Batch:
    news: Reports = batch.heard.since(batch.judged)
    trying, reports = batch.status == BatchStatus.TRYING, sum(news)
    if reports < (TRIAL if trying else _JUDGE_AFTER):
        return batch
    failing = news.failed > news.ok and (trying or news.failed >= _JUDGE_AFTER)
    if failing or (news.ok == 0 and (trying or reports >= _JUDGE_WINDOW)):
        which = f"{reports - news.ok} of the {'first' if trying else 'latest'} {reports} jobs"
        note = f"{which} keep failing: {batch.last_error}"
        return replace(batch, status=BatchStatus.PAUSED, note=note)
    if trying or reports >= _JUDGE_WINDOW:
        return replace(batch, status=BatchStatus.RUNNING, judged=batch.heard)
    return batch


def _repaced(batch: Batch, rate: float, now: float) -> Batch:
    """Halve the pace after a 429. Raise it by 5% for each second with a success and no 429."""
    news, age = batch.heard.since(batch.paced), now - batch.paced_at
    if news.throttled and age >= 0.5:
        pace = max(batch.pace / 2, min(_SLOWEST, rate))
    elif news.ok and not news.throttled and age >= 1 and batch.pace < rate:
        pace = min(batch.pace * 1.05 + 0.05, rate)
    else:
        return batch
    return replace(batch, pace=pace, paced=batch.heard, paced_at=now)
