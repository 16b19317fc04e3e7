"""What Celery sends once an attempt is over: a chain's next step, callbacks, errbacks and a chord's body."""

from dataclasses import replace

from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import submit
from celery_retrykit.stores.waits import WaitKind


class NextSteps:
    """Of one run. Celery would take a failed publish for the failure of the job, or of its chord."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.met_an_outage = False
        #: Those that nothing has taken, for the main process to keep.
        self.unsent: list[OutgoingMessage] = []

    def send(self, message: OutgoingMessage) -> None:
        try:
            submit(self.runtime, message, on_failed_publish=self._note_outage)
        except Exception:  # whatever is wrong, the step must not be lost
            self.unsent.append(replace(message, kind=WaitKind.OUTAGE, delayed_route=None, declare=()))

    def _note_outage(self, error: Exception) -> None:
        warn_rarely("Cannot send a job's next step now; it is kept until it can be", error)
        self.met_an_outage = True
