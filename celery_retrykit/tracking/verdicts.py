"""What the markers say of the servers and of the database. There is no I/O here."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from celery_retrykit.stores.continuity import Cause, DatabaseIdentity, ServerHistory
from celery_retrykit.tracking.markers import BROKER, Marker, Reading

#: A database that has lost no more counts than this has failed over. That is about half a minute.
LOST_IN_A_FAILOVER = 15


class Finding(Enum):
    #: There has never been such a marker, or its server does not say.
    NOTHING = auto()
    IN_STEP = auto()
    #: It is in step, but its server has restarted or failed over, and may have lost its last writes.
    RESTARTED = auto()
    BEHIND = auto()
    GONE = auto()
    AHEAD = auto()


class Evidence(NamedTuple):
    history: ServerHistory
    #: Of the markers whose servers have answered.
    readings: Mapping[Marker, Reading]
    broker_addresses: tuple[str, ...]
    database: DatabaseIdentity = DatabaseIdentity()
    #: The history at this process's last verdict.
    known: ServerHistory | None = None

    @property
    def is_witness(self) -> bool:
        """This process has known this database and these servers together, and the database has not gone back."""
        slack = LOST_IN_A_FAILOVER if self.database.can_fail_over else 0
        return self.known is not None and self.history.continues(self.known, slack)

    def finding(self, marker: Marker) -> Finding:
        reading, sightings = self.readings[marker], self.history.sightings.get(marker.role, {})
        if reading.count is None:
            return Finding.GONE if sightings else Finding.NOTHING
        if reading.count > self.history.count:
            return Finding.AHEAD
        # At an address that is new, it is the same server only if it has the latest count.
        last = sightings.get(marker.place) or max(sightings.values(), key=lambda s: s.count, default=None)
        if last and reading.count < last.count - marker.slack:
            return Finding.BEHIND
        has_restarted = last and last.run_id and reading.run_id and last.run_id != reading.run_id
        return Finding.RESTARTED if has_restarted else Finding.IN_STEP

    @property
    def findings(self) -> dict[Marker, Finding]:
        return {marker: self.finding(marker) for marker in self.readings}

    @property
    def highest_count(self) -> int:
        return max([self.history.count, *(each.count or 0 for each in self.readings.values())])

    @property
    def has_new_tables(self) -> bool:
        before, now = self.history.database_tables, self.database.tables
        return bool(before and now) and before != now

    @property
    def has_new_database_address(self) -> bool:
        return self.history.database_address != self.database.address

    @property
    def has_new_broker(self) -> bool:
        return not set(self.history.broker_addresses) & set(self.broker_addresses)

    def cause_for_doubt(self) -> Cause | None:
        found = set(self.findings.values())
        if Finding.AHEAD in found:
            is_little = self.highest_count - self.history.count <= LOST_IN_A_FAILOVER
            is_the_same = self.is_witness or not (self.has_new_tables or self.has_new_broker)
            if not (is_little and is_the_same and self.database.can_fail_over):
                return Cause.RESTORED
        if self.is_witness:
            return None
        if self.known and self.known.token == self.history.token:
            return Cause.RESTORED
        if not found & {Finding.IN_STEP, Finding.RESTARTED, Finding.AHEAD}:  # no server knows this database
            if self.has_new_tables:
                return Cause.COPIED
            if self.has_new_broker or (self.has_new_database_address and found - {Finding.NOTHING}):
                return Cause.MOVED
        of_the_broker = next((f for m, f in self.findings.items() if m.role == BROKER), Finding.NOTHING)
        if Finding.GONE in found or (self.has_new_broker and of_the_broker == Finding.NOTHING):
            return Cause.UNSEEN
        return None
