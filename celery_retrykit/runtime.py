"""Everything that retrykit needs for one Celery app: its settings, stores and publisher."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

from celery import Celery, current_app

from celery_retrykit.guards.kinds import RedisGuards, local_guards
from celery_retrykit.guards.script import GuardState
from celery_retrykit.messages.brokers.base import Broker
from celery_retrykit.messages.codec import Codec
from celery_retrykit.messages.publisher import Publisher
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.settings import Settings, get_settings
from celery_retrykit.stores.activity import Activity, RedisActivity
from celery_retrykit.stores.alerts import Announcer
from celery_retrykit.stores.batches import BatchStore
from celery_retrykit.stores.chords import ChordStore, RedisChords
from celery_retrykit.stores.continuity import Identity
from celery_retrykit.stores.control_cache import ControlCache
from celery_retrykit.stores.controls import Controls, ControlStore, RedisControls
from celery_retrykit.stores.dispatchers import Dispatchers, RedisDispatchers
from celery_retrykit.stores.facts import Facts, FactStore
from celery_retrykit.stores.failures import FailureStore
from celery_retrykit.stores.items import ItemStore, RedisItems
from celery_retrykit.stores.outbox import Outbox
from celery_retrykit.stores.parking import ParkingStore, ParkingTable
from celery_retrykit.stores.progress import ProgressStore
from celery_retrykit.stores.redis import client as redis_client
from celery_retrykit.stores.redis import cluster as redis_cluster
from celery_retrykit.stores.redis.batches import RedisBatches
from celery_retrykit.stores.redis.facts import RedisFacts
from celery_retrykit.stores.redis.failures import RedisFailures
from celery_retrykit.stores.redis.parking import RedisParking
from celery_retrykit.stores.redis.progress import RedisProgress
from celery_retrykit.stores.redis.starts import RedisStarts
from celery_retrykit.stores.redis.unique import RedisUniqueKeys
from celery_retrykit.stores.scrubbing import Scrub
from celery_retrykit.stores.starts import Starts, Workers
from celery_retrykit.stores.tracked import Reporters, TrackedJobs
from celery_retrykit.stores.tracked_search import TrackedSearch
from celery_retrykit.stores.trends import RedisTrends, Trends
from celery_retrykit.stores.turns import Turns
from celery_retrykit.stores.unique import MergedSends, UniqueKeys


class Database(Protocol):
    """What the Django app gives the core."""

    alias: str
    #: Its connections come from a pool, and a thread gives its own back as soon as it can.
    is_pooled: bool
    #: It is SQLite, where one open transaction keeps every other connection from writing.
    has_one_writer: bool

    @property
    def failures(self) -> FailureStore: ...
    @property
    def parking(self) -> ParkingTable: ...
    @property
    def identity(self) -> Identity: ...
    @property
    def facts(self) -> FactStore: ...
    @property
    def starts(self) -> Starts: ...
    @property
    def workers(self) -> Workers: ...
    @property
    def dispatchers(self) -> Dispatchers: ...
    @property
    def tracked(self) -> TrackedJobs: ...
    @property
    def tracked_search(self) -> TrackedSearch: ...
    @property
    def reporters(self) -> Reporters: ...
    @property
    def batches(self) -> BatchStore: ...
    @property
    def outbox(self) -> Outbox: ...
    @property
    def unique_keys(self) -> UniqueKeys: ...
    @property
    def merged_sends(self) -> MergedSends: ...

    @property
    def items(self) -> ItemStore: ...
    @property
    def chords(self) -> ChordStore: ...
    @property
    def progress(self) -> ProgressStore: ...
    @property
    def turns(self) -> Turns: ...
    @property
    def activity(self) -> Activity: ...
    @property
    def trends(self) -> Trends: ...
    @property
    def controls(self) -> ControlStore: ...
    @property
    def alerts(self) -> Announcer: ...

    def duties(self) -> dict[str, Callable[[], float]]:
        """What the app adds to the leader's housekeeping."""

    def detached(self) -> "Database":
        """The same stores, with each call committed by itself and given up after a deadline."""

    def before_fork(self) -> None:
        """Close the connections of the detached stores, which a child must not inherit."""

    def closer(self) -> Callable[[], None]:
        """A function that closes the calling thread's connection, from any thread."""

    def scrub(self, scrub: Scrub) -> None:
        """Rewrite the texts that only Django has: incidents' samples, the admin's log, and tasks' results."""

    def can_be_written_by_a_test(self) -> bool:
        """Now, on the test's own connection."""

    def unapplied_migrations(self) -> list[str]: ...


_database_for: Callable[[Settings], Database] | None = None


def use_database(factory: Callable[[Settings], Database]) -> None:
    global _database_for
    _database_for = factory


class Runtime:
    def __init__(self, app: Celery, settings: Settings, publisher: Publisher) -> None:
        self.app = app
        self.settings = settings
        self.publisher = publisher
        self.scope = settings.scope
        self.codec = Codec(app, self.scope.keyring)
        self.database_for = _database_for
        #: Only a worker opens a pickle.
        self.is_worker = False
        #: For a detached runtime, the one that it was made from.
        self.origin = self
        #: `jobs/tracking.py` makes it.
        self.update_buffer: Any = None
        #: The scheduler fills this in. See `wake`.
        self.wakers: dict[object, Callable[[], None]] = {}
        #: When this process last could not send or end a job that another may be able to, by `time.monotonic`.
        self.left_a_job_at = -math.inf

    @property
    def broker(self) -> Broker:
        return self.publisher.broker

    @cached_property
    def detached(self) -> "Runtime":
        """For a worker or a dispatcher. Any other code uses the database within its own transaction."""
        twin = Runtime(self.app, self.settings, self.publisher)
        twin.redis, twin.database = self.redis, self.database and self.database.detached()
        twin.origin = self.origin
        return twin

    @cached_property
    def tracks_jobs(self) -> bool:
        return bool(self.settings.TRACK) and self.database is not None

    @cached_property
    def database(self) -> Database | None:
        return self.database_for(self.settings) if self.database_for else None

    @cached_property
    def redis(self) -> redis_client.Client | None:
        if self.settings.REDIS_URL:
            return redis_client.from_url(self.settings.REDIS_URL, self.prefix)
        return redis_client.from_broker(self.broker.connection) if self.broker.is_redis else None

    @cached_property
    def prefix(self) -> str:
        shared = self.app.conf.broker_transport_options.get("global_keyprefix", "")
        prefix = self.settings.KEY_PREFIX or f"{shared}retrykit:{self.app.main or 'celery'}"
        is_cluster = (self.settings.REDIS_URL or "").startswith(redis_cluster.SCHEMES)
        return redis_cluster.tagged(prefix) if is_cluster else prefix

    @cached_property
    def failures(self) -> FailureStore | None:
        if self.database:
            return self.database.failures
        return RedisFailures(self.redis, self.prefix, self.scope) if self.redis else None

    @cached_property
    def batches(self) -> BatchStore:
        failures = self.need_failures()
        if isinstance(failures, RedisFailures):
            return RedisBatches(failures, self.prefix)
        assert self.database
        return self.database.batches

    @cached_property
    def activity(self) -> Activity | None:
        if self.database:
            return self.database.activity
        return RedisActivity(self.redis, self.prefix) if self.redis else None

    @cached_property
    def trends(self) -> Trends | None:
        if self.database:
            return self.database.trends
        return RedisTrends(self.redis, self.prefix) if self.redis else None

    @cached_property
    def dispatchers(self) -> Dispatchers | None:
        if self.database:
            return self.database.dispatchers
        return RedisDispatchers(self.redis, self.prefix, self.scope) if self.redis else None

    @cached_property
    def controls(self) -> Controls | None:
        if self.database:
            return Controls(self.database.controls, self.scope)
        return Controls(RedisControls(self.redis, self.prefix), self.scope) if self.redis else None

    @cached_property
    def control_cache(self) -> ControlCache:
        return ControlCache(self.controls)

    @cached_property
    def redis_parking(self) -> RedisParking | None:
        return RedisParking(self.redis, self.prefix, self.scope) if self.redis else None

    @cached_property
    def parking(self) -> list[ParkingStore]:
        """Every store that may hold parked jobs, the chosen one first. The other takes over in an outage."""
        stores: list[ParkingStore | None] = [
            self.redis_parking,
            self.database.parking if self.database else None,
        ]
        if self.settings.PARKING == "database":
            stores.reverse()
        return [store for store in stores if store is not None]

    @cached_property
    def facts(self) -> Facts:
        if self.database and (self.settings.PARKING == "database" or not self.redis):
            return Facts(self.database.facts)
        return Facts(RedisFacts(self.redis, self.prefix) if self.redis else None)

    @cached_property
    def starts(self) -> Starts | None:
        """They are kept where the facts are."""
        if isinstance(self.facts.store, RedisFacts):
            return RedisStarts(self.redis, self.prefix)
        return self.database.starts if self.database else None

    @cached_property
    def workers(self) -> Workers | None:
        if isinstance(self.starts, RedisStarts):
            return self.starts.workers
        return self.database.workers if self.database else None

    @cached_property
    def items(self) -> ItemStore | None:
        if self.database and (self.settings.PARKING == "database" or not self.redis):
            return self.database.items
        return RedisItems(self.redis, self.prefix) if self.redis else None

    @cached_property
    def chords(self) -> ChordStore | None:
        """They are kept where the rows are."""
        if self.database:
            return self.database.chords
        return RedisChords(self.redis, self.prefix, self.scope) if self.redis else None

    @cached_property
    def progress(self) -> ProgressStore | None:
        if self.database:
            return self.database.progress
        return RedisProgress(self.redis, self.prefix, self.scope) if self.redis else None

    @cached_property
    def unique_keys(self) -> UniqueKeys | None:
        if self.database:
            return self.database.unique_keys
        return RedisUniqueKeys(self.redis_parking, self.prefix) if self.redis_parking else None

    @cached_property
    def redis_guards(self) -> RedisGuards | None:
        return RedisGuards(self.redis_parking, self.prefix) if self.redis_parking else None

    @property
    def guards(self) -> Mapping[str, GuardState]:
        """Those that all processes share; none without Redis."""
        return self.redis_guards.by_kind if self.redis_guards else {}

    @cached_property
    def local_guards(self) -> dict[str, GuardState]:
        return local_guards()

    def wake(self, subject: object) -> None:
        """Run the duty that looks after this, such as a parking store, if this process or its parent has one."""
        if wake := self.wakers.get(subject):
            wake()

    def task_named(self, name: str) -> Any:
        """The task that runs a message of this name, or None if this process has none."""
        return self.app.tasks.get(self.settings.ALIASES.get(name, name))

    def need_controls(self) -> Controls:
        if self.controls is None:
            raise PolicyError(f"there is nowhere to keep pauses and overrides. {HOW_TO_STORE}")
        return self.controls

    def need_items(self) -> ItemStore:
        if self.items is None:
            raise PolicyError(f"there is nowhere to keep the progress of a map. {HOW_TO_STORE}")
        return self.items

    def need_unique_keys(self) -> UniqueKeys:
        if self.unique_keys is None:
            raise PolicyError(f"there is nowhere to keep its keys. {HOW_TO_STORE}", "unique")
        return self.unique_keys

    def need_failures(self) -> FailureStore:
        if self.failures is None:
            raise PolicyError(f"there is nowhere to store failed jobs. {HOW_TO_STORE}")
        return self.failures


HOW_TO_STORE = "Add 'django_retrykit' to INSTALLED_APPS, or set REDIS_URL in retrykit's settings."


def get_runtime(app: Celery | None = None) -> Runtime:
    real: Any = (app or current_app).amqp.app  # the app itself, where a proxy was given
    settings = get_settings(real)
    runtime: Runtime | None = getattr(real, "retrykit_runtime", None)
    if runtime is None or runtime.settings is not settings or runtime.database_for is not _database_for:
        # The publisher outlives a change of settings, so that its connections do.
        runtime = real.retrykit_runtime = Runtime(
            real, settings, runtime.publisher if runtime else Publisher(real)
        )
    return runtime
