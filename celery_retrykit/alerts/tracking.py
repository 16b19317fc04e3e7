"""Turning what is wrong into alerts: one as it begins, one each time that it grows tenfold, and one as it ends."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from celery_retrykit.alerts.conditions import Condition, has_jobs
from celery_retrykit.log import logger
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.alerts import Alert, AlertState
from celery_retrykit.stores.controls import R
from celery_retrykit.text import one_line

#: For at most so long, growth is taken for a part of the start.
_SURGE = 300.0
_TITLES = {
    "incident": {
        "opened": "Incident opened",
        "returned": "Incident is back",
        "grown": "Incident has grown",
        "cleared": "Incident cleared",
    },
    "breaker": {"opened": "Breaker stays open", "cleared": "Breaker no longer open"},
    "batch": {"opened": "Requeue paused", "cleared": "Requeue no longer paused"},
    "data_loss": {"opened": "A server has lost data", "cleared": "No more data was lost"},
    "held_back": {"opened": "Jobs are held back", "cleared": "Jobs are no longer held back"},
    "late": {"opened": "Jobs are late", "cleared": "Jobs are on time again"},
    "unread": {"opened": "Queue has no reader", "cleared": "Queue no longer waits for a reader"},
    "stalled": {"opened": "Queue is not moving", "cleared": "Queue is no longer stalled"},
    "stuck": {"opened": "Worker is stuck", "cleared": "Worker is no longer stuck"},
    "missed": {"opened": "Task has not succeeded in time", "cleared": "Task is no longer overdue"},
    "overrun": {"opened": "Task runs too long", "cleared": "Task no longer runs too long"},
}
T = TypeVar("T")


class Superseded(Exception):
    """Another process has changed what this one has read. It may be a second leader, so this pass stops."""


class Tracker:
    """The leader makes one for each pass."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.controls = runtime, runtime.need_controls()
        self.announcer = runtime.database.alerts if runtime.database else None
        self.states = {state.id: state for state in self.controls.all(AlertState)}
        self._last_at = max((alert.at for each in self.states.values() for alert in each.alerts), default=0.0)

    def look(self, sources: Mapping[str, Callable[[T], Iterable[Condition]]], subject: T) -> None:
        """Each source finds the conditions of one kind in the subject."""
        for kind, source in sources.items():
            try:
                found = {f"{kind}:{each.ref}": each for each in source(subject)}
            except Exception as error:  # which is no all-clear
                report_failure(f"Cannot look for alerts of the kind {kind!r}", error)
                continue
            new = [
                each.ref
                for id_, each in found.items()
                if not (id_ in self.states and self.states[id_].is_open)
            ]
            history = self.announcer.history_of(new) if self.announcer and kind == "incident" and new else {}
            for id_, condition in found.items():
                self._follow(id_, kind, condition, *history.get(condition.ref, (False, False)))
            for state in [
                each for each in self.states.values() if each.about == kind and each.id not in found
            ]:
                if not (kind == "incident" and state.is_open and has_jobs(self.runtime, state.ref)):
                    self._end(state)

    def _follow(self, id_: str, kind: str, now: Condition, is_announced: bool, was_cleared: bool) -> None:
        old = self.states.get(id_) or AlertState(
            id=id_, about=kind, ref=now.ref, subject="", since=time.time()
        )
        if not old.is_open:
            since = old.since or time.time()
            if is_announced or (now.after is not None and time.time() - since >= now.after):
                if not ((words := now.describe()) or is_announced):
                    return
                subject, detail = words or (now.ref, "")
                new = old.but(
                    is_open=True,
                    subject=one_line(subject, 600),
                    since=time.time(),
                    count=now.count,
                    is_surging=now.is_growing,
                )
                self.save(
                    new
                    if is_announced
                    else self._told(new, "returned" if was_cleared else "opened", detail, now.count)
                )
                self._mark(new)
            elif now.after:
                self.save(old.but(since=since))
        elif kind != "incident":
            return
        elif old.is_surging:
            is_surging = now.is_growing and time.time() - old.since < _SURGE
            self.save(old.but(count=max(old.count, now.count), is_surging=is_surging))
        elif now.count >= 10 * max(old.count, 1) and (words := now.describe()):
            grown = old.but(count=now.count, since=time.time(), is_surging=now.is_growing)
            self.save(self._told(grown, "grown", words[1], now.count))

    def _end(self, state: AlertState) -> None:
        new = state.but(is_open=False, since=0.0)
        self.save(self._told(new, "cleared", "", 0) if state.is_open else new)
        if state.is_open:
            self._mark(new)

    def _mark(self, state: AlertState) -> None:
        if self.announcer and state.about == "incident":
            self.announcer.mark([state.ref], state.is_open)

    def _told(self, state: AlertState, news: str, detail: str, count: int) -> AlertState:
        self._last_at = max(time.time(), self._last_at + 0.00001)  # a channel's progress is one such time
        title = one_line(f"{_TITLES[state.about][news]}: {state.subject}", 200)
        link = self.announcer.link(state.about, state.ref) if self.announcer else None
        logger.warning("%s", title)
        alert = Alert(
            kind=state.about,
            news=news,
            ref=state.ref,
            title=title,
            detail=one_line(detail, 500 if state.about == "incident" else 1000),
            count=count,
            link=link,
            at=self._last_at,
        )
        return state.but(alerts=(*state.alerts[-19:], alert))

    def store(self, record: R) -> R:
        if (stored := self.controls.save(record)) is None:
            raise Superseded
        return stored

    def save(self, state: AlertState) -> None:
        if state == self.states.get(state.id):
            return
        if state.is_open or state.alerts or state.since:
            self.states[state.id] = self.store(state)
        else:
            self.controls.delete(self.states.pop(state.id, state))
