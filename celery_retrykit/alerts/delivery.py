"""The dispatcher's duty, on a thread of its own. Each channel is told in order, and again until it has taken it."""

import time
from itertools import islice

from celery_retrykit.alerts import webhooks
from celery_retrykit.alerts.tracking import Tracker
from celery_retrykit.capture import digest
from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.alerts import Alert, Channel, Progress
from celery_retrykit.stores.controls import Controls

#: A channel gets one message of bad news in so many seconds, and one of all-clears.
BETWEEN_MESSAGES = 60.0
_EVERY, _TURN = 2.0, 30.0
_LONGEST_RETRY = 60.0
#: An alert that a channel has not taken for so long is dropped.
_KEPT_FOR = 86400.0


class _TurnLost(Exception):
    pass


def send_alerts(runtime: Runtime) -> float:
    channels = [
        *(runtime.database.alerts.channels() if runtime.database else ()),
        *webhooks.channels(runtime),
    ]
    if not (channels or runtime.database):
        return 3600.0
    controls, renewed = runtime.need_controls(), time.monotonic()
    if (turn := controls.take_turn("alerts", _TURN)) is None:
        return _EVERY

    def keep_turn() -> None:
        nonlocal renewed
        if time.monotonic() - renewed > _TURN / 6:
            renewed = time.monotonic()
            if not turn.last_for(_TURN):
                raise _TurnLost("another dispatcher has taken over")

    cost = 0.0
    try:
        tracker, began = Tracker(runtime, keep_turn), time.monotonic()
        tracker.look()
        cost = min(time.monotonic() - began, 1)
        _deliver(controls, tracker, channels)
    finally:
        turn.last_for(max(_EVERY - 0.1, 10 * cost))
    return _EVERY


def _deliver(controls: Controls, tracker: Tracker, channels: list[Channel]) -> None:
    alerts = sorted(
        (alert for matter in tracker.matters.values() for alert in matter.alerts), key=lambda a: a.at
    )
    known = {progress.id: progress for progress in controls.all(Progress)} if alerts else {}
    progresses = []
    for channel in channels if alerts else ():
        progress = old = known.get(digest(channel.name)) or Progress(id=digest(channel.name))
        try:
            while progress.retry_at <= time.time() and (due := _due(channel, progress, alerts)):
                tracker.keep_turn()
                channel.send(due)
                side = "good" if due[0].news == "cleared" else "bad"
                rest = 0 if channel.is_one_by_one else BETWEEN_MESSAGES
                progress = progress.but(**{side: (due[-1].at, time.time() + rest)}, failures=0)
                progress = old = controls.save(progress) or progress
        except _TurnLost:
            raise
        except Exception as error:
            warn_rarely(f"Cannot send an alert to {channel.name}; it will be tried again", error)
            wait = min(2.0 ** min(progress.failures, 10), _LONGEST_RETRY)
            controls.save(old.but(failures=progress.failures + 1, retry_at=time.time() + wait))
        progresses.append(progress)
    for matter in list(tracker.matters.values()):
        owed = (
            a
            for a in matter.alerts
            if time.time() - a.at < _KEPT_FOR and any(_is_owed(p, a) for p in progresses)
        )
        tracker.save(matter.but(alerts=tuple(owed)))


def _is_owed(progress: Progress, alert: Alert) -> bool:
    return alert.at > (progress.good if alert.news == "cleared" else progress.bad)[0]


def _due(channel: Channel, progress: Progress, alerts: list[Alert]) -> list[Alert]:
    """The alerts of its next message, which are all bad or all good. None overtakes an earlier one of its matter."""
    owed = (alert for alert in alerts if _is_owed(progress, alert))
    if channel.is_one_by_one:
        return list(islice(owed, 1))
    sides: dict[bool, list[Alert]] = {False: [], True: []}
    last_side, is_stopped = dict[tuple[str, str], bool](), set[bool]()
    for alert in owed:
        is_good = alert.news == "cleared"
        if last_side.get(matter := (alert.kind, alert.ref), is_good) != is_good:
            is_stopped.add(is_good)
        last_side[matter] = is_good
        if is_good not in is_stopped:
            sides[is_good].append(alert)
    turns = {False: progress.bad[1], True: progress.good[1]}
    return next((due for is_good, due in sides.items() if due and turns[is_good] <= time.time()), [])
