"""The stores in Django's database."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from django.db import Error, connections, router
from django.db.migrations.executor import MigrationExecutor

from celery_retrykit.outages.threads import Threads
from celery_retrykit.policy.errors import PolicyError, suggest
from celery_retrykit.settings import Settings
from celery_retrykit.stores.scrubbing import Scrub
from django_retrykit.alerts import Alerts
from django_retrykit.models import FailedJob
from django_retrykit.stores import unobtrusive
from django_retrykit.stores.activity import DatabaseActivity
from django_retrykit.stores.batches import DatabaseBatches
from django_retrykit.stores.census import Census
from django_retrykit.stores.chords import DatabaseChords
from django_retrykit.stores.controls import DatabaseControls
from django_retrykit.stores.detached import Detached
from django_retrykit.stores.dispatchers import DatabaseDispatchers
from django_retrykit.stores.facts import DatabaseFacts
from django_retrykit.stores.failures import DatabaseFailures
from django_retrykit.stores.identity import IdentityOfDatabase
from django_retrykit.stores.items import DatabaseItems
from django_retrykit.stores.merged_sends import DatabaseMergedSends
from django_retrykit.stores.outbox import DatabaseOutbox
from django_retrykit.stores.parking import DatabaseParking
from django_retrykit.stores.progress import DatabaseProgress
from django_retrykit.stores.pruning import TermSweep, prune
from django_retrykit.stores.records import DatabaseRecords
from django_retrykit.stores.reporters import DatabaseReporters
from django_retrykit.stores.scrubbing import scrub_admin_log, scrub_incidents
from django_retrykit.stores.starts import DatabaseStarts, DatabaseWorkers
from django_retrykit.stores.tracked import DatabaseTrackedJobs
from django_retrykit.stores.tracked_search import DatabaseTrackedSearch
from django_retrykit.stores.trends import DatabaseTrends
from django_retrykit.stores.turns import DatabaseTurns
from django_retrykit.stores.unique import DatabaseUniqueKeys


class DjangoDatabase:
    def __init__(self, settings: Settings) -> None:
        self.alias = alias = settings.DATABASE or router.db_for_write(FailedJob)
        if alias not in connections:
            raise PolicyError(
                f"{alias!r} is not in DATABASES. {suggest(alias, connections)}", "DATABASE", "RETRYKIT"
            )
        if not connections.settings[alias].get("AUTOCOMMIT", True):
            problem = (
                f"{alias!r} has AUTOCOMMIT off, so no row would be committed. Name an alias that has it on."
            )
            raise PolicyError(problem, "DATABASE", "RETRYKIT")
        self.alerts = Alerts(alias, settings)
        self.failures = self._own_failures = DatabaseFailures(alias, settings.scope)
        self.batches = DatabaseBatches(alias)
        self.parking = DatabaseParking(alias, settings.scope)
        self.turns = self._own_turns = DatabaseTurns(self.parking)
        self.outbox = DatabaseOutbox(self.parking, self.turns)
        self.progress = self._own_progress = DatabaseProgress(alias, settings.scope)
        self.unique_keys = self._own_keys = DatabaseUniqueKeys(self.outbox)
        self.merged_sends = self._own_merged_sends = DatabaseMergedSends(alias, settings.scope)
        self.records = self._own_records = DatabaseRecords(
            alias, settings.RETENTION.resolved, settings.scope.keyring
        )
        self.facts = self._own_facts = DatabaseFacts(alias)
        self.starts = self._own_starts = DatabaseStarts(alias)
        self.workers = DatabaseWorkers(alias)
        self.dispatchers = self._own_dispatchers = DatabaseDispatchers(alias, settings.scope)
        self.items = self._own_items = DatabaseItems(alias, settings.scope.keyring)
        self.chords = DatabaseChords(alias, settings.scope)
        self.tracked = self._own_tracked = DatabaseTrackedJobs(
            alias, settings.scope, keeps_successes=bool(settings.HISTORY)
        )
        self._expired_tracked = partial(self.tracked.expired, settings.HISTORY, bool(settings.TRACK))
        self.tracked_search = self._own_search = DatabaseTrackedSearch(alias, settings.scope)
        self.reporters = self._own_reporters = DatabaseReporters(alias, settings.scope)
        self.controls = DatabaseControls(alias)
        self.identity = IdentityOfDatabase(alias)
        self.activity = self._own_activity = DatabaseActivity(alias)
        self.trends = self._own_trends = DatabaseTrends(alias)
        self.is_pooled = bool(connections.settings[alias]["OPTIONS"].get("pool"))
        self.has_one_writer = connections[alias].vendor == "sqlite"
        self._threads = Threads("database", self.closer, self.is_pooled)

    def duties(self) -> dict[str, Callable[[], float]]:
        results = self._own_records
        # For each table, what has expired in it, and the seconds between two looks.
        expiring: dict[str, tuple[Callable[[], Any], float]] = {
            "facts": (self._own_facts.expired, 60),
            "start marks": (self._own_starts.expired, 60),
            "dispatchers": (self._own_dispatchers.expired, 600),
            "unique keys": (self._own_keys.expired, 60),
            "task results": (
                results.expired,
                60 if results.kept_for is None else min(max(results.kept_for, 1), 60),
            ),
            "tracked jobs": (self._expired_tracked, 30),
            "abandoned jobs": (self._own_tracked.abandoned, 3600),
            "cancellations": (self._own_search.expired_cancellations, 3600),
            "recent erasures": (self._own_search.expired_erasures, 60),
            "tracking reports": (self._own_reporters.expired, 3600),
            "merged sends": (self._own_merged_sends.expired, 600),
            "items of maps": (self._own_items.expired, 600),
            "ends of progress": (self._own_progress.expired, 600),
            "turns": (self._own_turns.expired, 60),
            "actions": (self._own_activity.expired, 3600),
            "trends": (self._own_trends.expired, 3600),
            "tallies": (self._own_trends.expired_tallies, 3600),
            "incidents": (self._own_failures.expired_incidents, 3600),
        }
        return {
            "the census": Census(self.alias).take,
            "the terms of parked jobs that are gone": TermSweep(self.alias),
            **{f"expired {name}": partial(prune, *how) for name, how in expiring.items()},
        }

    def detached(self) -> "DjangoDatabase":
        twin: Any = copy(self)
        names = {
            "failures": "failed jobs",
            "parking": "parked jobs",
            "outbox": "unsent jobs",
            "unique_keys": "unique keys",
            "merged_sends": "merged sends",
            "records": "task results",
            "facts": "small facts",
            "starts": "start marks",
            "workers": "live workers",
            "dispatchers": "live dispatchers",
            "items": "items of maps",
            "chords": "chords",
            "progress": "steps and loops",
            "turns": "turns",
            "tracked": "tracked jobs",
            "tracked_search": "cancelled jobs",
            "reporters": "tracking reports",
            "batches": "batches",
            "activity": "actions",
            "trends": "trends",
            "controls": "pauses and overrides",
            "identity": "pauses and overrides",
        }
        for store, name in names.items():
            setattr(twin, store, Detached(getattr(self, store), name, self._threads))
        return twin  # type: ignore[no-any-return]

    def scrub(self, scrub: Scrub) -> None:
        scrub_incidents(self.alias, scrub)
        scrub_admin_log(scrub)
        self._own_records.scrub(scrub)

    def before_fork(self) -> None:
        self._threads.close_idle()
        if self.is_pooled:
            with suppress(Error):
                connections[self.alias].close_pool()  # type: ignore[attr-defined]

    def closer(self) -> Callable[[], None]:
        connection = connections[self.alias]

        def close() -> None:
            if connection.connection is None:
                return
            connection.inc_thread_sharing()
            try:
                with suppress(Error):
                    connection.close()
            finally:
                connection.dec_thread_sharing()

        return close

    def can_be_written_by_a_test(self) -> bool:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return False
        return not (unobtrusive.is_forbidden_by_a_test(self.alias) or connections[self.alias].needs_rollback)

    def unapplied_migrations(self) -> list[str]:
        executor = MigrationExecutor(connections[self.alias])
        plan = executor.migration_plan(executor.loader.graph.leaf_nodes(FailedJob._meta.app_label))
        return [migration.name for migration, _ in plan]
