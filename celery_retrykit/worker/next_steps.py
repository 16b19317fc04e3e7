"""What Celery sends once an attempt is over: a chain's next step, callbacks, errbacks and a chord's body."""

from dataclasses import replace
from functools import partial

from celery_retrykit.jobs.outbox import Letter
from celery_retrykit.jobs.sending import Outgoing, first_that_works
from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import ParkingStore


class NextSteps:
    """Of one run. Celery would take a failed publish for the failure of the job, or of its chord."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.met_an_outage = False
        #: Those that nothing has taken, for the main process to keep.
        self.unsent: list[Outgoing] = []

    def send(self, letter: Letter) -> None:
        try:
            letter.publish(self.runtime)
            return
        except Exception as error:
            warn_rarely("Cannot send a job's next step now; it is kept until it can be", error)
            self.met_an_outage = True
        try:
            first_that_works([partial(self._park, store, letter) for store in self.runtime.parking])
        except Exception:
            self.unsent.append(replace(letter, declare=()))

    def _park(self, store: ParkingStore, letter: Letter) -> None:
        store.ping()  # as in jobs/sending.py
        store.park(*letter.to_park(self.runtime))
