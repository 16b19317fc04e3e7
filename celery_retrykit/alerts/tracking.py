"""Turning what is wrong into alerts: one as it begins, one each time that it grows tenfold, and one as it ends."""

import time
from collections.abc import Callable

from celery_retrykit.alerts.conditions import SOURCES, Condition, has_jobs
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.alerts import Alert, Matter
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
    "late": {"opened": "Jobs are late", "cleared": "Jobs are on time again"},
}


class Tracker:
    """Whoever has the turn makes one."""

    def __init__(self, runtime: Runtime, keep_turn: Callable[[], None]) -> None:
        self.runtime, self.controls, self.keep_turn = runtime, runtime.need_controls(), keep_turn
        self.announcer = runtime.database.alerts if runtime.database else None
        self.matters = {matter.id: matter for matter in self.controls.all(Matter)}
        self._last_at = max(
            (alert.at for each in self.matters.values() for alert in each.alerts), default=0.0
        )

    def look(self) -> None:
        for kind, source in SOURCES.items():
            try:
                found = {f"{kind}:{each.ref}": each for each in source(self.runtime)}
            except Exception as error:  # which is no all-clear
                warn_rarely(f"Cannot look for alerts of the kind {kind!r}", error)
                continue
            new = [
                each.ref
                for id_, each in found.items()
                if not (id_ in self.matters and self.matters[id_].is_open)
            ]
            history = self.announcer.history_of(new) if self.announcer and kind == "incident" and new else {}
            for id_, condition in found.items():
                self._follow(id_, kind, condition, *history.get(condition.ref, (False, False)))
            for matter in [
                each for each in self.matters.values() if each.about == kind and each.id not in found
            ]:
                if not (kind == "incident" and matter.is_open and has_jobs(self.runtime, matter.ref)):
                    self._end(matter)

    def _follow(self, id_: str, kind: str, now: Condition, is_announced: bool, was_cleared: bool) -> None:
        old = self.matters.get(id_) or Matter(id=id_, about=kind, ref=now.ref, subject="", since=time.time())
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

    def _end(self, matter: Matter) -> None:
        new = matter.but(is_open=False, since=0.0)
        self.save(self._told(new, "cleared", "", 0) if matter.is_open else new)
        if matter.is_open:
            self._mark(new)

    def _mark(self, matter: Matter) -> None:
        if self.announcer and matter.about == "incident":
            self.announcer.mark([matter.ref], matter.is_open)

    def _told(self, matter: Matter, news: str, detail: str, count: int) -> Matter:
        self._last_at = max(time.time(), self._last_at + 0.00001)  # a channel's progress is one such time
        title = one_line(f"{_TITLES[matter.about][news]}: {matter.subject}", 200)
        link = self.announcer.link(matter.about, matter.ref) if self.announcer else None
        logger.warning("%s", title)
        alert = Alert(
            kind=matter.about,
            news=news,
            ref=matter.ref,
            title=title,
            detail=one_line(detail, 500),
            count=count,
            link=link,
            at=self._last_at,
        )
        return matter.but(alerts=(*matter.alerts[-19:], alert))

    def save(self, matter: Matter) -> None:
        if matter == self.matters.get(matter.id):
            return
        self.keep_turn()
        if matter.is_open or matter.alerts or matter.since:
            self.matters[matter.id] = self.controls.save(matter) or matter
        else:
            self.controls.delete(self.matters.pop(matter.id, matter))
