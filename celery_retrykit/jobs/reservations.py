"""Giving back what a guard has reserved for a woken job that will not use it.

The reservation travels in the job's header, so whoever has the message owns it. A run gives it back unless it asks
that guard (execution/admission.py). Outside a run, a job ends in `rows.record` or `rows.reopen`, which give it back.
If the message is lost or its worker is killed, the reservation runs out by itself.
"""

from celery_retrykit.messages.header import Reservation
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime


def give_back(
    runtime: Runtime, reservation: Reservation | None, is_dismissed: bool = False
) -> tuple[str, ...]:
    """Returns the keys of the jobs that the guard has woken in its place."""
    if reservation and runtime.redis_guards:
        with unless_down("Cannot give a guard's permit back, so the next job waits until the permit expires"):
            return runtime.redis_guards.give_back(reservation.guard, reservation.key, is_dismissed)
    return ()
