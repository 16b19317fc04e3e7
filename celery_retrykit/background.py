"""The work that every dispatcher does in the background."""

from functools import partial

from celery_retrykit.alerts.delivery import send_alerts
from celery_retrykit.jobs.dispatcher import POLL, dispatch_due, send_unsent_requeues
from celery_retrykit.jobs.indexing import Indexer
from celery_retrykit.jobs.neighbours import sign_in
from celery_retrykit.jobs.presence import Presence
from celery_retrykit.jobs.retention import prune
from celery_retrykit.jobs.sending import LONGEST_POLL
from celery_retrykit.operations.auto_requeue import watch_incidents
from celery_retrykit.operations.batches import run_batches
from celery_retrykit.operations.pauses import release_resumed
from celery_retrykit.operations.receipts import review_batches
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import ParkingStore
from celery_retrykit.ticker import Duty, Ticker


def tickers(runtime: Runtime, presence: Presence) -> list[Ticker]:
    """The dispatcher's threads. They keep one table's lock, one store's outage or a slow mail server from delaying
    the rest."""
    senders: dict[ParkingStore, dict[str, Duty]] = {}
    if (parking := runtime.redis_parking) and (guards := runtime.redis_guards):
        senders[parking] = {
            "guards": partial(guards.tick, POLL),
            "parked in Redis": partial(dispatch_due, runtime, parking),
        }
    if table := runtime.database and runtime.database.parking:
        senders[table] = {"parked in the database": partial(dispatch_due, runtime, table, LONGEST_POLL)}
    sending = {store: Ticker(runtime, duties) for store, duties in senders.items()}
    runtime.wakers = {store: ticker.wake for store, ticker in sending.items()}
    return [*sending.values(), *(Ticker(runtime, duties) for duties in _other_duties(runtime, presence))]


def _other_duties(runtime: Runtime, presence: Presence) -> list[dict[str, Duty]]:
    groups: list[dict[str, Duty]] = []
    if runtime.failures:
        groups += [
            {"requeues": partial(send_unsent_requeues, runtime), "batches": partial(run_batches, runtime)}
        ]
        groups += [
            {
                "receipts": partial(review_batches, runtime),
                "retention": partial(prune, runtime),
                **(runtime.database.duties() if runtime.database else {}),
            }
        ]
    indexers = {
        f"the index of parked jobs ({n})": Indexer(runtime, s) for n, s in enumerate(runtime.parking, 1)
    }
    if runtime.failures:
        groups += [
            {"the index of rows": Indexer(runtime), **indexers},
            {"the heartbeat": presence, "other deployments": partial(sign_in, runtime)},
        ]
    if runtime.controls:
        steering: dict[str, Duty] = {
            "paused jobs": partial(release_resumed, runtime),
            "auto-requeue": partial(watch_incidents, runtime),
        }
        groups += [steering, {"alerts": partial(send_alerts, runtime)}]
    return groups
