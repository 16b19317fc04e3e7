"""The stores in Django's database."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

from django.db import Error, connections, router
from django.db.migrations.executor import MigrationExecutor

from celery_retrykit.policy.errors import PolicyError, suggest
from celery_retrykit.settings import Settings
from celery_retrykit.stores.scrubbing import Scrub
from celery_retrykit.threads import Threads
from django_retrykit.alerts import Alerts
from django_retrykit.models import FailedJob
from django_retrykit.stores.activity import DatabaseActivity
from django_retrykit.stores.batches import DatabaseBatches
from django_retrykit.stores.census import Census
from django_retrykit.stores.controls import DatabaseControls
from django_retrykit.stores.counters import DatabaseCounters
from django_retrykit.stores.detached import Detached
from django_retrykit.stores.failures import DatabaseFailures
from django_retrykit.stores.parking import DatabaseParking
from django_retrykit.stores.records import DatabaseRecords
from django_retrykit.stores.scrubbing import scrub_admin_log, scrub_incidents
from django_retrykit.stores.statistics import Statistics
from django_retrykit.stores.trends import DatabaseTrends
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
        self.statistics = Statistics(alias)
        self.count_retry = self.statistics.count_retry
        self.failures = DatabaseFailures(alias, self.statistics, settings.scope)
        self.batches = DatabaseBatches(alias)
        self.parking = self.outbox = DatabaseParking(alias, settings.scope)
        self.unique_keys = self._own_keys = DatabaseUniqueKeys(self.parking)
        self.records = self._own_records = DatabaseRecords(
            alias, settings.RETENTION.resolved, settings.scope.keyring
        )
        self.counters = DatabaseCounters(alias)
        self.controls = DatabaseControls(alias)
        self.activity = self._own_activity = DatabaseActivity(alias)
        self.trends = self._own_trends = DatabaseTrends(alias)
        self._threads = Threads("database", self.closer)

    def duties(self) -> dict[str, Callable[[], float]]:
        return {
            "statistics": self.statistics.flush,
            "the census": Census(self.alias).take,
            "unique keys": self._own_keys.prune,
            "task results": self._own_records.prune,
            "old actions": self._own_activity.prune,
            "old trends": self._own_trends.prune,
        }

    def detached(self) -> "DjangoDatabase":
        twin: Any = copy(self)
        names = {
            "failures": "failed jobs",
            "parking": "parked jobs",
            "outbox": "unsent jobs",
            "unique_keys": "unique keys",
            "records": "task results",
            "counters": "counters",
            "batches": "batches",
            "activity": "actions",
            "trends": "trends",
            "controls": "pauses and overrides",
        }
        for store, name in names.items():
            setattr(twin, store, Detached(getattr(self, store), name, self._threads))
        return twin  # type: ignore[no-any-return]

    def scrub(self, scrub: Scrub) -> int:
        return scrub_incidents(self.alias, scrub) + scrub_admin_log(scrub) + self._own_records.scrub(scrub)

    def before_fork(self) -> None:
        self._threads.close_idle()
        if connections.settings[self.alias]["OPTIONS"].get("pool"):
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

    def unapplied_migrations(self) -> list[str]:
        executor = MigrationExecutor(connections[self.alias])
        plan = executor.migration_plan(executor.loader.graph.leaf_nodes(FailedJob._meta.app_label))
        return [migration.name for migration, _ in plan]
