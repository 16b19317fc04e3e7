"""The leader's duty, on a thread of its own. Each channel is told in order, and again until it has taken it."""

import time
from contextlib import suppress
from itertools import islice

from celery_retrykit.alerts import conditions, silence, webhooks
from celery_retrykit.alerts.tracking import Superseded, Tracker
from celery_retrykit.capture import digest
from celery_retrykit.log import warn_rarely
from celery_retrykit.operations.fleet import Fleet
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.alerts import Alert, Channel, Progress

#: A channel gets one message of bad news in so many seconds, and one of all-clears.
BETWEEN_MESSAGES = 60.0
_EVERY = 2.0
_LONGEST_RETRY = 60.0
#: If the leader dies while it sends a message, the next leader sends it after this long.
_SENT_WITHIN = 30.0
#: An alert that a channel has not taken for so long is dropped.
_KEPT_FOR = 86400.0


def _channels(runtime: Runtime) -> list[Channel]:
    return [*(runtime.database.alerts.channels() if runtime.database else ()), *webhooks.channels(runtime)]


def watch_for_silence(runtime: Runtime) -> float:
    """Even with no channel, since `health` shows these alerts too."""
    with suppress(Superseded):
        tracker = Tracker(runtime)
        tracker.look(silence.SOURCES, Fleet(runtime, may_ask_workers=True))
        _deliver(tracker, _channels(runtime))
    return silence.LOOK_EVERY


def send_alerts(runtime: Runtime) -> float:
    channels = _channels(runtime)
    if not (channels or runtime.database):
        return 3600.0
    began = time.monotonic()
    with suppress(Superseded):
        tracker = Tracker(runtime)
        tracker.look(conditions.SOURCES, runtime)
        cost = min(time.monotonic() - began, 1)
        _deliver(tracker, channels)
        return max(_EVERY, 10 * cost)
    return _EVERY


def _deliver(tracker: Tracker, channels: list[Channel]) -> None:
    alerts = sorted(
        (alert for state in tracker.states.values() for alert in state.alerts), key=lambda a: a.at
    )
    known = {progress.id: progress for progress in tracker.controls.all(Progress)} if alerts else {}
    progresses = [
        _tell(tracker, channel, known.get(digest(channel.name)) or Progress(id=digest(channel.name)), alerts)
        for channel in channels
    ]
    for state in list(tracker.states.values()):
        owed = (
            a
            for a in state.alerts
            if time.time() - a.at < _KEPT_FOR and any(_is_owed(p, a) for p in progresses)
        )
        tracker.save(state.but(alerts=tuple(owed)))


def _tell(tracker: Tracker, channel: Channel, progress: Progress, alerts: list[Alert]) -> Progress:
    while progress.retry_at <= time.time() and (due := _due(channel, progress, alerts)):
        # Of two leaders only one can store this, so only one sends the message.
        progress = tracker.store(progress.but(retry_at=time.time() + _SENT_WITHIN))
        try:
            channel.send(due)
        except Exception as error:  # a receiver is the project's own code
            warn_rarely(f"Cannot send an alert to {channel.name}; it will be tried again", error)
            wait = min(2.0 ** min(progress.failures, 10), _LONGEST_RETRY)
            return tracker.store(progress.but(failures=progress.failures + 1, retry_at=time.time() + wait))
        side = "good" if due[0].news == "cleared" else "bad"
        rest = 0 if channel.is_one_by_one else BETWEEN_MESSAGES
        progress = tracker.store(
            progress.but(**{side: (due[-1].at, time.time() + rest)}, failures=0, retry_at=0.0)
        )
    return progress


def _is_owed(progress: Progress, alert: Alert) -> bool:
    return alert.at > (progress.good if alert.news == "cleared" else progress.bad)[0]


def _due(channel: Channel, progress: Progress, alerts: list[Alert]) -> list[Alert]:
    """The alerts of its next message, which are all bad or all good. None overtakes an earlier one on its subject."""
    owed = (alert for alert in alerts if _is_owed(progress, alert))
    if channel.is_one_by_one:
        return list(islice(owed, 1))
    sides: dict[bool, list[Alert]] = {False: [], True: []}
    last_side, is_stopped = dict[tuple[str, str], bool](), set[bool]()
    for alert in owed:
        is_good = alert.news == "cleared"
        if last_side.get(state := (alert.kind, alert.ref), is_good) != is_good:
            is_stopped.add(is_good)
        last_side[state] = is_good
        if is_good not in is_stopped:
            sides[is_good].append(alert)
    turns = {False: progress.bad[1], True: progress.good[1]}
    return next((due for is_good, due in sides.items() if due and turns[is_good] <= time.time()), [])
