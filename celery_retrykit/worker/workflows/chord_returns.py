"""What members have returned to one chord, on its way into the chord's record; and what follows from it.

The record decides. It has the body sent once all members have succeeded, and failed once all have returned and some
have not. Celery's own verdict counts too, since a worker without retrykit tells only Celery of its members.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from celery import group, states
from celery.exceptions import ChordError

from celery_retrykit.capture import digest
from celery_retrykit.jobs import chord_counts, chords
from celery_retrykit.log import logger
from celery_retrykit.messages import canvas
from celery_retrykit.messages.canvas import Ahead, Signature
from celery_retrykit.outages import is_outage
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.chords import Chord, Part, UnreadableRecord

#: While a chord is being failed: the digests of the errbacks that it, and the chords inside it, have called.
called_errbacks: ContextVar[tuple[str, ...] | None] = ContextVar("retrykit_called_errbacks", default=None)
#: The seconds for which a record is kept once its body is sent, so that a second copy of a member finds it.
_KEPT_FOR, _KEPT_FOR_ONE = 3600.0, 86400.0
#: After so many seconds, whoever has taken on the sending of the body is taken for dead.
_CLAIM_LASTS = 120.0


@dataclass
class Returns:
    runtime: Runtime
    #: The task whose result backend counts the chord. A backend belongs to one thread.
    owner: Any
    ahead: Ahead
    #: Stands for this process in the record, should it send the body.
    sender: str = ""
    is_requeued: bool = False
    unwritten: list[Part] = field(default_factory=list)
    #: Celery's verdict, if these returns were the last by its count.
    results: list[Any] | None = None
    error: BaseException | None = None
    #: What has been done here, and may not be in the record yet.
    has_sent: bool = False
    has_reported: bool = False
    _chord: Chord | None = None
    _was_counted: bool = False

    def write(self) -> bool:
        """Returns False if Celery is not to count these, since it has counted their members' failures."""
        store, chord = chords.store_of(self.runtime), self.open()
        is_news = not (chord.is_sent and (chord.is_troubled or self.is_requeued))
        if not chord.is_sent and self.unwritten:
            if chord.is_troubled or self.is_requeued:
                is_news = not store.has(
                    chord.group_id, self.unwritten[-1].name(canvas.is_nested(chord.layout))
                )
            if not chord.is_troubled and (self.is_requeued or any(part.error for part in self.unwritten)):
                self._change(lambda now: replace(now, is_troubled=True))
                self._copy_celerys_count()
            chords.put(self.runtime, self.chord, self.unwritten)
        self.unwritten, self._was_counted = [], not is_news
        return is_news

    def open(self) -> Chord:
        store, new = chords.store_of(self.runtime), chords.new_record(self.ahead)
        chord = self._chord = store.get(new.group_id) or new
        is_anew = (chord.is_sent or chord.is_reported) and self._is_sent_anew(new)
        if is_anew and self._change(
            lambda now: replace(new, revision=now.revision) if now == chord else None
        ):
            store.clear(new.group_id)
            if not chord.is_sent:  # Celery still has the earlier results too
                chord_counts.forget(self.owner.backend, new.group_id)
        if (self.chord.size is None or self.chord.layout == []) and not self.chord.is_sent:
            self._learn_the_size()
        if not self.chord.revision:
            self._change(lambda now: None if now.revision else now)
        return self.chord

    def _is_sent_anew(self, new: Chord) -> bool:
        """A frozen chord can be sent again. A copy that was sent while the first was under way is the same chord."""
        chord = self.chord
        if self.is_requeued or self.has_sent or 0 < new.sent_at <= chord.sent_at:
            return False
        if new.sent_at > chord.claimed_at:
            return True
        return chord.is_sent and bool(chord_counts.header_of(self.owner.backend, new.group_id).size)

    @property
    def chord(self) -> Chord:
        assert self._chord
        return self._chord

    @property
    def layout(self) -> list[Any] | None:
        return (self._chord and self._chord.layout) or canvas.Stamp.of(*self.ahead).layout

    @property
    def has_verdict(self) -> bool:
        return self.results is not None or self.error is not None

    def settle(self) -> bool:
        """Write, and then send or fail the body if its time has come. After an outage, this can be called again.

        False if Celery's results must be kept, since another process has taken on the sending and may fail at it.
        """
        self._settle()
        if self.results is None or self.chord.is_sent or self.chord.sender in ("", self.sender):
            return True
        self._chord = None
        return False

    def _settle(self) -> None:
        if self.has_sent:
            self.open()
            self._close()
            return
        if self.unwritten or self._chord is None:
            self.write()
        if self.has_reported and not self.chord.is_reported:
            self._change(lambda now: replace(now, is_reported=True))
        if self.chord.is_sent:
            return
        if self._lacks_results():
            self.results = None
        if self.results is not None:
            self._send()
            return
        succeeded, failed = self._count()
        if self.chord.members is not None and succeeded >= self.chord.members:
            self._learn_the_size()  # a worker without retrykit may have added a member
            if succeeded >= self.chord.members:
                self._send()
        elif self._has_failed(succeeded, failed):
            self._report()
        elif self.chord.size is None and self.is_requeued and not self._has_run():
            self._block("The result backend no longer has the other members of its chord.")

    def follow_celery(self) -> None:
        """For when the record cannot be kept."""
        if self.results is not None and not self.has_sent:
            self._body().delay(self.results)
            self.has_sent = True
        elif self.error and not self.has_reported:
            self._fail_body(self.error, ())

    def _lacks_results(self) -> bool:
        """Celery counts the members, and then reads their results. The backend can be emptied in between."""
        is_flat = self.chord.layout != [] and not canvas.is_nested(self.chord.layout)
        return is_flat and self.results is not None and len(self.results) < (self.chord.size or 0)

    def _has_failed(self, succeeded: int, failed: int) -> bool:
        if self.error:
            # Celery still counts the failure of a member that has succeeded since. Before 5.7, it also takes the
            # size of a group inside the chord for the chord's own.
            return bool(failed) or not (self.chord.is_troubled or canvas.is_nested(self.chord.layout))
        return bool(failed) and succeeded + failed >= (self.chord.members or sys.maxsize)

    def _count(self) -> tuple[int, int]:
        store = chords.store_of(self.runtime)
        succeeded, failed = store.count(self.ahead.group_id)
        is_short = succeeded + failed < (self.chord.members or sys.maxsize)
        if is_short and (self.error or (self._was_counted and not failed)):
            self._copy_celerys_count()
            return store.count(self.ahead.group_id)
        return succeeded, failed

    def _copy_celerys_count(self) -> None:
        self._learn_the_size()
        chords.copy_celerys_count(self.runtime, self.owner.backend, self.chord)

    def _learn_the_size(self) -> None:
        header = chord_counts.header_of(self.owner.backend, self.ahead.group_id)

        def step(now: Chord) -> Chord | None:
            size, layout = now.size or header.size, now.layout or header.layout or now.layout
            learned = replace(now, size=size, layout=layout, added=max(now.added, header.added))
            return None if learned == now else learned

        self._change(step)

    def _change(self, step: Callable[[Chord], Chord | None]) -> bool:
        def remembering(now: Chord) -> Chord | None:
            self._chord = now
            return step(now)

        changed = chords.change(self.runtime, self.chord, remembering)
        self._chord = changed or self._chord
        return changed is not None

    def _body(self) -> Any:
        return self.runtime.app.signature(self.ahead.body)

    def _has_run(self) -> bool:
        return bool(self.owner.backend.get_state(self.chord.task_id) == states.SUCCESS)

    def _block(self, why: str) -> None:
        chords.block(self.runtime, self.chord, why, self.ahead.body)

    def _send(self) -> None:
        def claim(now: Chord) -> Chord | None:
            # The same member may take it again, since its first run may have been killed just here.
            is_free = now.sender in ("", self.sender) or time.time() > now.claimed_at + _CLAIM_LASTS
            return (
                replace(now, sender=self.sender, claimed_at=time.time())
                if is_free and not now.is_sent
                else None
            )

        if not self._change(claim):
            return
        try:
            results = self._own_results() if self.results is None else self.results
            if self.chord.is_reported:  # so that whoever waits for a result waits for the real one
                for part in (self.ahead.body, *(self.ahead.body["options"].get("chain") or ())):
                    for step in canvas.steps_in(part):
                        if task_id := step["options"].get("task_id"):
                            self.owner.backend.forget(task_id)
            self._body().delay(results)
        except Exception as error:  # as in Celery, whatever keeps the body from being sent fails the chord
            if is_outage(error):
                raise
            self._change(lambda now: replace(now, sender=""))
            is_known = isinstance(error, UnreadableRecord)
            self._block(str(error) if is_known else f"It could not be sent ({type(error).__name__}).")
            self.error = ChordError(f"Callback error: {error!r}")
            self._report()
            return
        self.has_sent = True
        self._close()

    def _own_results(self) -> list[Any]:
        parts = sorted(self._parts(succeeded=True), key=lambda part: (part.position or 0, part.task_id))
        by_id = {part.task_id: part for part in parts}

        def result(entry: Any) -> Any:
            if isinstance(entry, list):
                return [result(each) for each in entry]
            if (
                part := entry if isinstance(entry, Part) else by_id.get(entry)
            ) is None or part.result is None:
                raise UnreadableRecord("The result of a member of its chord is gone.")
            return self.runtime.codec.load_result(part.result)

        if (layout := self.chord.layout) == []:
            raise UnreadableRecord("The result backend no longer has the list of its chord's members.")
        return [result(entry) for entry in (layout if layout and canvas.is_nested(layout) else parts)]

    def _parts(self, succeeded: bool) -> list[Part]:
        texts = chords.store_of(self.runtime).parts(self.ahead.group_id, succeeded)
        return [Part.load(text, self.runtime.scope.keyring) for text in texts.values()]

    def _close(self) -> None:
        due = time.time() + (_KEPT_FOR_ONE if self.chord.members == 1 else _KEPT_FOR)
        was_blocked = False

        def step(now: Chord) -> Chord:
            nonlocal was_blocked
            was_blocked = bool(now.obstacle)
            return replace(
                now, is_sent=True, claimed_at=now.claimed_at or time.time(), layout=None, obstacle="", due=due
            )

        if self.results is None:
            chord_counts.forget(self.owner.backend, self.ahead.group_id)
        self._change(step)
        chords.store_of(self.runtime).clear(self.ahead.group_id)
        if was_blocked or self.chord.is_troubled:
            chords.unblock(self.runtime, self.ahead.group_id)

    def _report(self) -> None:
        if self.chord.is_reported:
            return
        failed = sorted(self._parts(succeeded=False), key=lambda part: part.position or 0)
        if not self._change(
            lambda now: (
                None
                if now.is_reported or now.sender
                else replace(now, is_reported=True, claimed_at=time.time())
            )
        ):
            return
        if (error := self.error) is None:
            error = ChordError(f"Dependency {failed[0].task_id} raised {failed[0].error}")
            logger.error("The chord %s has failed: %s", self.ahead.group_id, error)
        self._fail_body(error, tuple({each for part in failed for each in part.errbacks}))

    def _fail_body(self, error: BaseException, called: tuple[str, ...]) -> None:
        """Celery 5.7 gives a chord's errbacks to the chords inside it too. Those that they have called are left out."""
        self.has_reported, body = True, self._body().clone()
        own: list[str] = []
        for options in _options_with_errbacks(body):
            errbacks = options["link_error"]
            errbacks = [errbacks] if isinstance(errbacks, dict) else errbacks
            options["link_error"] = [each for each in errbacks if _digest_of(each) not in called]
            own += map(_digest_of, errbacks)
        # Since 5.6, Celery would revoke the tasks of a group, and no worker would run them later.
        if isinstance(body, group):
            frozen = body.freeze()
            body.freeze, frozen.revoke = lambda: frozen, lambda: None
        token = called_errbacks.set((*called, *own))
        try:
            raise error
        except Exception:  # Celery takes the traceback from here
            self.owner.backend.chord_error_from_stack(body, error)
        finally:
            called_errbacks.reset(token)


def _options_with_errbacks(body: Signature) -> Iterator[dict[str, Any]]:
    """Of the parts of a body whose errbacks Celery calls."""
    parts = [body, *canvas.steps_in(body)] if body.get("subtask_type") == "group" else [body]
    return (part["options"] for part in parts if part["options"].get("link_error"))


def _digest_of(errback: Signature) -> str:
    return digest(errback["task"], repr(list(errback["args"])), repr(errback["kwargs"]))
