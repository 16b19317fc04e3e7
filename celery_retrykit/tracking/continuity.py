"""What is known of the servers' pasts: whether one was seen to lose its data, and whether this database is a copy."""

from typing import NamedTuple

from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.continuity import read_history
from celery_retrykit.stores.tracked import Record

WHAT_TO_DO = "Decide on the overview, or with the command `retrykit confirm`."


class Continuity(NamedTuple):
    """The times are by the database's clock, and zero means never."""

    #: When the broker was last seen to have lost its data, or a person confirmed that it has or that it is new.
    broker_lost_at: float = 0.0
    #: When the Redis that has retrykit's keys last lost its data or some of it, or may have, as at a failover.
    redis_changed_at: float = 0.0
    #: What the database said of a job before this time may be out of date, or be about another deployment.
    unsure_before: float = 0.0
    #: Why, and what to do, in sentences for the rows of such jobs.
    why_unsure: str = ""
    #: It changes each time that the leader has looked at the servers.
    looks: int = 0
    #: The broker has last restarted and kept its data. It may lack only what it was sent between these two times.
    broker_restarted: tuple[float, float] = (0.0, 0.0)

    def explains_the_loss_of(self, queued: Record) -> bool:
        """If not, the job may have been purged on purpose."""
        after, before = self.broker_restarted
        was_on_its_way = after < queued.since and queued.sent_at < before
        return was_on_its_way or queued.sent_at < max(self.broker_lost_at, self.unsure_before)


def continuity_of(runtime: Runtime) -> Continuity:
    """`server_watch.py` finds it out."""
    if (history := read_history(runtime.need_controls())) is None:
        return Continuity()
    known = Continuity(
        history.broker_lost_at,
        history.redis_changed_at,
        looks=history.count,
        broker_restarted=history.broker_restarted,
    )
    if (doubt := history.doubt or history.declined) is None:
        return known
    why = f"{doubt.explanation} {WHAT_TO_DO if history.doubt else 'A person has decided not to send such jobs.'}"
    return known._replace(unsure_before=doubt.at_in_database, why_unsure=why)
