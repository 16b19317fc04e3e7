"""The table of duties: what is done in the background, on which thread, how often, and by which process.

A duty with no `every` paces itself. One with no `only_if` runs in every worker, and in the `dispatch` command.
A follower is a process that hears the leader's notices (stores/notices.py).
"""

from collections.abc import Callable, Iterator
from functools import partial

from celery_retrykit.alerts.delivery import send_alerts, watch_for_silence
from celery_retrykit.background.leader import RENEW_EVERY, Election
from celery_retrykit.background.notices import NoticeDuties
from celery_retrykit.background.own_status import OwnStatus
from celery_retrykit.background.scheduler import Duty, Scheduler
from celery_retrykit.background.tracking_writes import TrackingWrites
from celery_retrykit.jobs.chord_upkeep import review_chords
from celery_retrykit.jobs.counting import FLUSH_EVERY
from celery_retrykit.jobs.resuming_upkeep import TurnReview, review_progress
from celery_retrykit.jobs.retention import prune
from celery_retrykit.jobs.tracking import buffer_of
from celery_retrykit.operations import held_back
from celery_retrykit.operations.requeue.auto_requeue import watch_incidents
from celery_retrykit.operations.requeue.batches import run_batches
from celery_retrykit.operations.requeue.receipts import review_batches
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.merged_results import share_results
from celery_retrykit.sending.unsent_requeues import send_unsent_requeues
from celery_retrykit.stores import control_cache
from celery_retrykit.tracking.crashes import clear_up_after
from celery_retrykit.tracking.deployments import sign_in
from celery_retrykit.tracking.detector import LossDetector
from celery_retrykit.tracking.heartbeat import Heartbeat, new_worker_number, worker_name
from celery_retrykit.tracking.server_watch import RedisWatch, ServerWatch
from celery_retrykit.waiting.converting import convert_older_waits
from celery_retrykit.waiting.dispatcher import dispatch_due
from celery_retrykit.waiting.guard_timers import GuardTimers
from celery_retrykit.waiting.indexing import Indexer
from celery_retrykit.waiting.parking import LONGEST_POLL
from celery_retrykit.waiting.resuming import Resumes
from celery_retrykit.worker import cancellations
from celery_retrykit.worker.host import Worker

# The threads of every process. A server that hangs delays only the threads that use it.
MESSAGES = "messages"  # uses the broker
REDIS = "parked in Redis"  # only where that Redis is not the broker
WRITES = "writes"
HEARTBEAT = "heartbeat"  # makes only short calls
METRICS = "metrics"
SERVERS = "servers"  # asks every server
# The threads that only a leader has.
PACING = "pacing"
HOUSEKEEPING = "housekeeping"  # one call may take a minute
LOST_JOBS = "lost jobs"  # asks every server
ALERTS = "alerts"  # waits for mail servers and webhooks

#: The seconds after which a follower reads what no notice has told it to, and looks for a backlog of due jobs.
READ_WITH_NO_NOTICE, HELP_WITH_SENDING = 30.0, 10.0


class Background:
    """The background work of one worker, or of the `dispatch` command."""

    def __init__(self, runtime: Runtime, worker: Worker | None = None) -> None:
        self.runtime, self.worker = runtime, worker
        self.name = worker.name if worker else worker_name(new_worker_number(), runtime.scope)
        self.election = (
            Election(runtime, worker.queues, OwnStatus(worker), worker.notices)
            if worker
            else Election(runtime)
        )
        self.notices = self.election.notices
        buffer = buffer_of(runtime)
        self.tracking = TrackingWrites(runtime, buffer, self.name, worker, self.notices) if buffer else None
        self.servers: ServerWatch | None = None
        if database := runtime.database:
            self.servers = ServerWatch(
                runtime,
                database,
                self.election.name,
                self.election.is_leader,
                partial(held_back.hold_back, runtime),
            )
        duties = list(_of_a_worker(worker)) if worker else []
        if runtime.failures:
            duties += [*self._of_every_process(), *self._of_the_leader()]
        self.scheduler = Scheduler(runtime, duties, self.notices.is_following)

    def _of_every_process(self) -> Iterator[Duty]:
        runtime = self.runtime
        if runtime.workers:
            heartbeat = Heartbeat(
                runtime.workers,
                self.name,
                runtime.scope,
                self._clear_up_after,
                self.notices.is_following_a_worker,
            )
            yield Duty("dead workers", HEARTBEAT, heartbeat)
        yield Duty("the election", HEARTBEAT, self._elect, every=RENEW_EVERY)
        yield Duty("losses of data", SERVERS, self.servers or RedisWatch(runtime, self.election.is_leader))
        if self.tracking:
            yield Duty("tracked jobs", WRITES, self.tracking)
        if runtime.redis:
            notices = NoticeDuties(runtime, self.election, self.worker)
            yield Duty("the leader's notices", HEARTBEAT, notices.listen)
            yield Duty("notices to the others", HEARTBEAT, notices.publish, only_if=self._leads_and_may_send)
        yield from self._of_sending()

    def _of_sending(self) -> Iterator[Duty]:
        runtime, sending = self.runtime, partial(Duty, as_a_follower=HELP_WITH_SENDING)
        if (parking := runtime.redis_parking) and (guards := runtime.redis_guards):
            thread, timers = REDIS if runtime.settings.REDIS_URL else MESSAGES, GuardTimers(runtime, guards)
            yield Duty("changed limits", thread, timers.follow_overrides)
            yield sending("guards", thread, timers.tick, woken_for=parking)
            yield sending(
                "jobs parked in Redis", thread, partial(dispatch_due, runtime, parking), woken_for=parking
            )
        from_the_database = partial(sending, only_if=self._may_send)
        if table := runtime.database and runtime.database.parking:
            send_due = partial(dispatch_due, runtime, table, LONGEST_POLL)
            yield from_the_database("jobs parked in the database", WRITES, send_due, woken_for=table)
        yield from_the_database("unsent requeues", WRITES, partial(send_unsent_requeues, runtime))

    def _of_the_leader(self) -> Iterator[Duty]:
        runtime, election = self.runtime, self.election
        once = partial(Duty, only_if=election.is_leader)
        once_if_it_may_send = partial(Duty, only_if=self._leads_and_may_send)
        yield once_if_it_may_send("batches", PACING, partial(run_batches, runtime))
        yield once("resumed jobs", PACING, Resumes(runtime))
        yield once("waits of older versions", PACING, partial(convert_older_waits, runtime))
        if runtime.database:
            yield once("results of merged sends", PACING, partial(share_results, runtime))
        if self.tracking:
            yield once_if_it_may_send("lost jobs", LOST_JOBS, LossDetector(runtime, self.tracking.reports))
        if servers := self.servers:

            def is_decided() -> bool:
                return (
                    election.is_leader()
                    and servers.has_verdict()
                    and bool(servers.doubt and servers.doubt.decision)
                )

            yield Duty(
                "jobs that were held back",
                LOST_JOBS,
                partial(held_back.carry_out, runtime),
                only_if=is_decided,
            )
        yield once("alerts", ALERTS, partial(send_alerts, runtime))
        yield once("silence", ALERTS, partial(watch_for_silence, runtime))
        yield once("receipts", HOUSEKEEPING, partial(review_batches, runtime))
        yield once("retention", HOUSEKEEPING, partial(prune, runtime))
        yield once("chords", HOUSEKEEPING, partial(review_chords, runtime))
        if runtime.progress:
            yield once("progress", HOUSEKEEPING, partial(review_progress, runtime, runtime.progress))
        if runtime.database:
            yield once_if_it_may_send("turns", HOUSEKEEPING, TurnReview(runtime, runtime.database))
        yield once("other deployments", HOUSEKEEPING, partial(sign_in, runtime))
        for name, run in (runtime.database.duties() if runtime.database else {}).items():
            yield once(name, HOUSEKEEPING, run)

        once_for_these_tasks = partial(Duty, only_if=election.is_leader_of_its_tasks)
        yield Duty(
            "auto-requeue",
            HOUSEKEEPING,
            partial(watch_incidents, runtime),
            only_if=lambda: election.is_leader_of_its_tasks() and self._may_send(),
        )
        yield once_for_these_tasks("the index of rows", HOUSEKEEPING, Indexer(runtime))
        for store in runtime.parking:
            yield once_for_these_tasks("the index of parked jobs", HOUSEKEEPING, Indexer(runtime, store))

    def _leads_and_may_send(self) -> bool:
        return self.election.is_leader() and self._may_send()

    def _may_send(self) -> bool:
        """Not before it is known whether the database is a copy."""
        return self.servers is None or self.servers.has_verdict()

    def _clear_up_after(self, worker: str) -> bool:
        database, servers = self.runtime.database, self.servers
        if not (database and servers and self.runtime.starts is database.starts):
            return clear_up_after(self.runtime, worker)
        may_be_a_copy = bool(servers.doubt and servers.doubt.holds_back)
        return servers.has_verdict() and clear_up_after(self.runtime, worker, only_rows=may_be_a_copy)

    def start(self) -> None:
        if self.tracking:
            self.tracking.start()
        if self.worker and self.worker.jobs:
            self.worker.jobs.cancellations.start()
        self.scheduler.start()

    def _elect(self) -> None:
        self.election.renew()
        self.scheduler.start()  # a new leader's threads

    def stop(self) -> None:
        self.scheduler.stop()

    def sign_off(self) -> None:
        """The last step of a process. Another takes the lead at its next look."""
        steps: list[Callable[[], object]] = [self.election.leave]
        if self.worker:
            steps.append(self.worker.events.flush)
        if self.tracking:
            steps.append(self.tracking.sign_off)
        if self.servers:
            steps.append(self.servers.sign_off)
        if self.runtime.workers:
            steps.append(partial(self.runtime.workers.forget, self.name))
        for step in steps:
            try:
                step()
            except Exception as error:  # nothing here may keep the process from stopping
                report_failure(
                    "Cannot leave the list of workers; the others will notice that it has gone",
                    error,
                )


def _of_a_worker(worker: Worker) -> Iterator[Duty]:
    if unacked := worker.unacked:
        yield Duty("unacknowledged messages", MESSAGES, unacked.keep, woken_for=unacked)
        yield Duty("the messages of dead workers", MESSAGES, unacked.dead_workers.heartbeat)
    if hidden := worker.hidden_messages:
        yield Duty("hidden messages", MESSAGES, hidden.renew, every=0.5)
    if worker.watch_fetch:
        yield Duty("an unanswered fetch", HEARTBEAT, worker.watch_fetch, every=RENEW_EVERY)
    on_notice, controls = partial(Duty, as_a_follower=READ_WITH_NO_NOTICE), worker.controls
    yield on_notice(
        "pauses and overrides", HEARTBEAT, controls.refresh, control_cache.POLL, woken_for=controls
    )
    yield Duty("pending writes", WRITES, worker.writes.try_due, woken_for=worker.writes)
    if worker.jobs:
        cancelled = worker.jobs.cancellations
        yield on_notice(
            "cancelled jobs", WRITES, cancelled.read, cancellations.READ_EVERY, woken_for=cancelled
        )
    if marks := worker.marks:
        yield Duty("start marks", WRITES, marks.close_due)
    yield Duty("counts", WRITES, worker.events.flush, every=FLUSH_EVERY)
    if address := worker.runtime.settings.METRICS:
        from celery_retrykit.background import metrics  # prometheus-client is optional

        yield Duty("metrics", METRICS, metrics.Endpoint(worker.runtime, *address).refresh)
