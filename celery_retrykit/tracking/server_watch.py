"""The duty that compares the markers with the database, and notes a loss of data or a doubt.

Every worker and dispatcher looks, since only a process that was there before can know that it is the server which
has forgotten. The leader raises the count. Each change is conditional on the record's revision, so a verdict on a
record that another process has changed meanwhile is never stored.
"""

import time
from collections.abc import Callable
from uuid import uuid4

from celery_retrykit.log import logger
from celery_retrykit.outages.reporting import longest_outage, unless_down
from celery_retrykit.runtime import Database, Runtime
from celery_retrykit.stores.continuity import Cause, Doubt, Loss, ServerHistory, Sighting, read_history
from celery_retrykit.tracking.continuity import WHAT_TO_DO
from celery_retrykit.tracking.markers import BROKER, Marker, Reading, RedisMarker, markers_of
from celery_retrykit.tracking.verdicts import Evidence, Finding

LOOK_EVERY = 2.0
#: A process with a doubt gives the others this long to say that they saw what happened.
WAIT_FOR_A_WITNESS = 6.0
_SOON = 0.2
_MOST_LOSSES = 5
#: A marker that is in step may lack the last count, so its server may lack what came since the one before.
_UNSURE_BEFORE_A_COUNT = 3 * LOOK_EVERY


class ServerWatch:
    def __init__(
        self,
        runtime: Runtime,
        database: Database,
        name: str,
        is_leader: Callable[[], bool],
        hold_back: Callable[[ServerHistory, Doubt], None],
    ) -> None:
        """`name` is on the list of dispatchers. `hold_back` is called with a new doubt, before that is stored."""
        self.runtime, self.database, self.controls = runtime, database, runtime.need_controls()
        self.name, self.is_leader, self.hold_back = name, is_leader, hold_back
        self.markers = markers_of(runtime)
        #: The history at the last verdict.
        self._known: ServerHistory | None = None
        self._has_verdict = False
        #: Nothing has been sent from the database since then, and what was stored since is this deployment's own.
        self._without_verdict_since = time.time()
        self._doubts_since: float | None = None

    def has_verdict(self) -> bool:
        """Until it has, nothing that the database holds may be sent."""
        return self._has_verdict

    @property
    def doubt(self) -> Doubt | None:
        return self._known.doubt if self._known else None

    def __call__(self) -> float:
        return self.look(must_count=self.is_leader() or self._known is None)

    def sign_off(self) -> None:
        """So that a backup from before this process's last job is behind the markers."""
        if self._has_verdict and not longest_outage():
            self.look(must_count=True)

    def look(self, must_count: bool) -> float:
        history = self._read_history()
        if (answers := self._read_markers(history.token)) is None:
            return LOOK_EVERY / 4
        readings = {marker: reading for marker, reading in answers.items() if reading}
        evidence = Evidence(history, readings, self.runtime.broker.addresses, known=self._known)
        is_as_before = set(evidence.findings.values()) <= {Finding.IN_STEP, Finding.NOTHING}
        if is_as_before and self._has_verdict and not must_count:
            self._accept(history)
            return LOOK_EVERY
        if not is_as_before and self._read_history().revision != history.revision:
            return _SOON  # the leader has counted between the two reads
        evidence = evidence._replace(database=self.database.identity.read())
        if cause := evidence.cause_for_doubt():
            self._withdraw_verdict()
            if self._waits_for_a_witness():
                return LOOK_EVERY / 4
        if (stored := self.controls.save(self._next(evidence, cause))) is None:
            return _SOON
        if cause and stored.doubt and stored.doubt.holds_back:
            logger.warning("%s Its earlier jobs are held back. %s", stored.doubt.explanation, WHAT_TO_DO)
        self._accept(stored)
        self._write_markers(stored, list(answers))
        return LOOK_EVERY

    def _read_history(self) -> ServerHistory:
        try:
            history = read_history(self.controls) or self._first_history()
        except Exception:  # what comes back may be another database
            self._has_verdict, self._without_verdict_since = False, time.time()
            raise
        if not (self._known and history.continues(self._known)):
            self._withdraw_verdict()
        return history

    def _first_history(self) -> ServerHistory:
        """Jobs with no environment belong to all, so giving a copy a name must not hide that it is a copy."""
        unnamed = self.controls.all(ServerHistory)
        tables = unnamed[0].database_tables if unnamed else ""
        return ServerHistory(
            token=uuid4().hex, broker_addresses=self.runtime.broker.addresses, database_tables=tables
        )

    def _read_markers(self, token: str) -> dict[Marker, Reading | None] | None:
        """Of the servers that are up. None if the broker is down, when nothing could be sent anyway."""
        answers = {}
        for marker in self.markers:
            with unless_down("Cannot look whether a server has lost its data"):
                answers[marker] = marker.read(token)
        return answers if self.markers[0] in answers else None

    def _waits_for_a_witness(self) -> bool:
        self._doubts_since = self._doubts_since or time.monotonic()
        is_early = time.monotonic() - self._doubts_since < WAIT_FOR_A_WITNESS
        return is_early and any(each.name != self.name for each in self.database.dispatchers.live())

    def _next(self, evidence: Evidence, cause: Cause | None) -> ServerHistory:
        old = evidence.history
        new = old.but(
            count=evidence.highest_count + 1,
            counted_at=time.time(),
            broker_addresses=evidence.broker_addresses,
            database_tables=evidence.database.tables or old.database_tables,
            database_address=evidence.database.address,
        )
        for marker, finding in evidence.findings.items():
            new = _with_reading(new, marker, evidence.readings[marker])
            if finding in (Finding.RESTARTED, Finding.BEHIND, Finding.GONE):
                new = self._with_change(new, marker, finding, old.counted_at)
            if finding in (Finding.BEHIND, Finding.GONE) and _is_a_loss(evidence, marker, cause):
                server = "Redis" if isinstance(marker, RedisMarker) else "the broker"
                new = with_loss(new, server, old.counted_at, is_whole=finding == Finding.GONE)
        return self._with_doubt(new, evidence, cause) if cause else new

    def _with_change(
        self, history: ServerHistory, marker: Marker, finding: Finding, counted_at: float
    ) -> ServerHistory:
        now = self.database.tracked.now()
        if isinstance(marker, RedisMarker):
            history = history.but(redis_changed_at=now)
        if marker.role != BROKER:
            return history
        if finding == Finding.RESTARTED:
            return history.but(
                broker_restarted=(now - (time.time() - counted_at) - _UNSURE_BEFORE_A_COUNT, now)
            )
        return history.but(broker_lost_at=now)

    def _with_doubt(self, history: ServerHistory, evidence: Evidence, cause: Cause) -> ServerHistory:
        since, earlier = (
            max(self._without_verdict_since, min(evidence.history.counted_at, time.time())),
            history.doubt,
        )
        if cause == Cause.UNSEEN and earlier and earlier.holds_back:
            cause = earlier.cause
        doubt = Doubt(
            cause=cause, at=since, at_in_database=self.database.tracked.now() - (time.time() - since)
        )
        history = history.but(doubt=doubt, redis_changed_at=doubt.at_in_database)
        is_another_database = evidence.has_new_tables or evidence.has_new_database_address
        if cause == Cause.RESTORED or (doubt.holds_back and is_another_database):
            history = history.but(token=uuid4().hex, sightings={})
        self.hold_back(evidence.history, doubt)
        return history

    def _write_markers(self, history: ServerHistory, markers: list[Marker]) -> None:
        new = history
        for marker in markers:
            with unless_down("Cannot write the marker by which a loss of data is noticed"):
                is_new = marker.place not in history.sightings.get(marker.role, {})
                if marker.write(history.token, history.count, is_new) and is_new:
                    new = _with_reading(new, marker, marker.read(history.token) or Reading(None))
        if new != history:
            self.controls.save(new)

    def _accept(self, history: ServerHistory) -> None:
        if self._known is None or history.held_before != self._known.held_before:
            self.database.parking.hold_back(history.held_before)
        had_verdict, self._has_verdict = self._has_verdict, True
        self._known, self._doubts_since = history, None
        if not had_verdict:
            self.runtime.wake(self.database.parking)

    def _withdraw_verdict(self) -> None:
        if self._has_verdict:
            self._has_verdict, self._without_verdict_since = False, time.time()


def _is_a_loss(evidence: Evidence, marker: Marker, cause: Cause | None) -> bool:
    """A server that this database has never used has lost nothing."""
    return cause in (None, Cause.UNSEEN) and marker.place in evidence.history.sightings[marker.role]


def _with_reading(history: ServerHistory, marker: Marker, reading: Reading) -> ServerHistory:
    """A marker that is gone leaves no sighting, so that its loss is noted once."""
    sighting = reading.count and Sighting(count=reading.count, run_id=reading.run_id)
    of_its_role = history.sightings.get(marker.role, {}) | {marker.place: sighting} if sighting else {}
    return history.but(sightings=history.sightings | {marker.role: of_its_role})


def with_loss(history: ServerHistory, server: str, after: float, is_whole: bool) -> ServerHistory:
    loss = Loss(server=server, after=after, before=time.time(), is_whole=is_whole)
    return history.but(losses=(*history.losses, loss)[-_MOST_LOSSES:])


class RedisWatch:
    """Without a database, the history is in Redis and is its own marker. Only a live process can miss it."""

    def __init__(self, runtime: Runtime, is_leader: Callable[[], bool]) -> None:
        self.controls, self.is_leader = runtime.need_controls(), is_leader
        self._known: ServerHistory | None = None
        self._looked_at = 0.0

    def __call__(self) -> float:
        known, old = self._known, read_history(self.controls) or ServerHistory(token=uuid4().hex)
        new = old
        is_noted = any(loss.before > self._looked_at for loss in old.losses)
        if known and not old.continues(known) and not is_noted:
            new = with_loss(old, "Redis", self._looked_at, is_whole=old.token != known.token)
        if new != old or not old.revision or self.is_leader():
            if (stored := self.controls.save(new.but(count=old.count + 1))) is None:
                return _SOON
            new = stored
        self._known, self._looked_at = new, time.time()
        return LOOK_EVERY
