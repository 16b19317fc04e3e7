"""A worker that imports this notes each job whose run has ended, once its message is acknowledged."""

from celery_retrykit.worker.requests.request import RetryRequest
from tests.support import ledger

acknowledge = RetryRequest.acknowledge


def and_note(self):
    acknowledge(self)
    if self._is_settled and self.message.acknowledged:
        ledger.write(f"{self.id}.settled")


RetryRequest.acknowledge = and_note
