from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from uuid import uuid4

from django.db import models
from django.utils import timezone

from celery_retrykit.operations import batches
from celery_retrykit.operations.requeue import ONE_BY_ONE, Requeuer
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import get_runtime
from celery_retrykit.settings import get_settings
from celery_retrykit.stores.failures import ROW_FORMAT, Status
from celery_retrykit.stores.parking import PARKED_FORMAT
from celery_retrykit.stores.unique import UNIQUE_FORMAT

#: The most rows that are requeued inside the call.
AT_ONCE = 1000
_PAGE = 500


def _choices(words: type[Status] | type[Reason]) -> list[tuple[str, str]]:
    return [(word.value, word.value.replace("_", " ").capitalize()) for word in words]


def new_job_id() -> str:
    return uuid4().hex


class Requeued(int):
    """How many jobs a requeue took."""

    #: The batch that is sending them, if one is.
    batch: batches.RequeueBatch | None = None


class FailedJobQuerySet(models.QuerySet["FailedJob"]):
    def requeue(
        self, rate: float | None = None, *, by: str = "", title: str = "", queue: str | None = None
    ) -> Requeued:
        """Requeue the failed rows among these, and return how many that is.

        With a `rate`, in jobs a second, or with more than 1,000 rows, a dispatcher does it as a batch.
        """
        runtime, rate = get_runtime(), None if rate is None else batches.check_rate(rate)
        is_large = self.unsliced().filter(status=Status.FAILED).order_by()[AT_ONCE:].exists()
        if (rate or is_large) and not runtime.app.conf.task_always_eager:
            batch, count = batches.start(runtime, Selection(self), rate, by, title or "From code", queue)
        else:
            requeuer = Requeuer(runtime, by, queue=queue)
            batch, count = (
                None,
                sum(requeuer.requeue(job.job_id, job.generation) for job in self.with_status()),
            )
        requeued = Requeued(count)
        requeued.batch = batch
        return requeued

    def discard(self, *, by: str = "") -> int:
        """Discard the failed rows among these, and return how many that was."""
        requeuer = Requeuer(get_runtime(), by)
        return sum(requeuer.discard(job.job_id, job.generation) for job in self.with_status())

    def with_status(self, statuses: Sequence[str] = (Status.FAILED,)) -> Iterator["FailedJob"]:
        """Page by page, and each row once, however soon it fails again."""
        rows = self.unsliced().filter(status__in=statuses).order_by("pk")
        names = ("pk", "job_id", "generation", "task_name", "task_id")
        last = 0
        while page := list(rows.filter(pk__gt=last).values(*names)[:_PAGE]):
            yield from (FailedJob(**values) for values in page)
            last = page[-1]["pk"]

    def unsliced(self) -> "FailedJobQuerySet":
        """The same rows, in a queryset that can be filtered."""
        if not self.query.is_sliced:
            return self
        return FailedJobQuerySet(self.model, using=self.db).filter(
            pk__in=list(self.values_list("pk", flat=True))
        )

    requeue.alters_data = discard.alters_data = True  # type: ignore[attr-defined]


@dataclass
class Selection:
    """The failed rows of a queryset, as a batch's members. The database copies them by itself."""

    jobs: FailedJobQuerySet

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return ((job.job_id, job.generation) for job in self.jobs.with_status())


class OnOwnDatabase(models.Manager[Any]):
    """Reads and writes where the DATABASE setting says."""

    def get_queryset(self) -> Any:
        rows = super().get_queryset()
        return rows if self._db else rows.using(get_settings().DATABASE)


class FailedJob(models.Model):
    """A job that gave up: one row, however often it is requeued."""

    job_id = models.CharField(max_length=32, unique=True, default=new_job_id)
    generation = models.PositiveIntegerField(default=0)
    revision = models.PositiveIntegerField(default=1)
    task_id = models.CharField(max_length=255, db_index=True)
    task_name = models.CharField("task", max_length=255)
    queue = models.CharField(max_length=255, blank=True)
    status = models.CharField(max_length=16, choices=_choices(Status), default=Status.FAILED.value)
    reason = models.CharField(max_length=32, choices=_choices(Reason))
    attempts = models.PositiveIntegerField(default=0)
    exception_type = models.CharField("error class", max_length=255)
    exception_message = models.TextField("error message", blank=True)
    traceback = models.TextField(blank=True)
    fingerprint = models.CharField(max_length=32)
    failed_at = models.DateTimeField(default=timezone.now)
    changed_at = models.DateTimeField(default=timezone.now)
    history = models.JSONField(default=list)
    send_at = models.FloatField(null=True, blank=True, db_index=True)
    holds_chord = models.BooleanField(default=False)
    linked_ids = models.JSONField(default=list)
    parameters = models.JSONField(default=list)
    redact = models.JSONField(default=list)
    format_version = models.PositiveSmallIntegerField(default=ROW_FORMAT)
    #: The message, or its start if it goes on in MessageParts.
    message = models.BinaryField(default=b"")

    objects: ClassVar[FailedJobQuerySet] = OnOwnDatabase.from_queryset(FailedJobQuerySet)()  # type: ignore[assignment]

    class Meta:
        ordering = ("-failed_at", "-id")
        default_permissions = ("view", "change")
        permissions = (
            ("requeue_failedjob", "Can requeue failed job"),
            ("discard_failedjob", "Can discard failed job"),
            ("reveal_failedjob", "Can reveal the secrets of failed job"),
            ("force_breaker", "Can force a breaker open or closed"),
        )
        indexes = (
            models.Index(fields=("failed_at", "id"), name="retrykit_by_time"),
            models.Index(fields=("status", "failed_at"), name="retrykit_by_status"),
            models.Index(fields=("status", "changed_at"), name="retrykit_by_change"),
            models.Index(fields=("status", "fingerprint", "failed_at"), name="retrykit_by_cause"),
            models.Index(fields=("task_name", "failed_at"), name="retrykit_by_task"),
            models.Index(fields=("exception_type", "failed_at"), name="retrykit_by_error"),
            models.Index(fields=("queue", "failed_at"), name="retrykit_by_queue"),
            models.Index(fields=("reason", "failed_at"), name="retrykit_by_reason"),
        )

    def __str__(self) -> str:
        return f"{self.task_name}[{self.task_id}]"

    def requeue(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        by: str = "",
        force: bool = False,
        queue: str | None = None,
    ) -> bool:
        """Send the job again once the current transaction commits, with other arguments if any are given.

        False if the row is not failed or recovered, or was requeued since this object was loaded.
        `force` also sends a job that is requeued already, for when the broker has lost its message.
        `queue` moves it to another queue.
        """
        allowed = ONE_BY_ONE if force else (Status.FAILED, Status.RECOVERED)
        return self._refreshed(
            Requeuer(get_runtime(), by, queue=queue).requeue(
                self.job_id, self.generation, args, kwargs, allowed
            )
        )

    def discard(self, *, by: str = "") -> bool:
        """Give the job up for good. False if the row is closed, or was requeued since it was loaded."""
        return self._refreshed(Requeuer(get_runtime(), by).discard(self.job_id, self.generation, ONE_BY_ONE))

    def _refreshed(self, changed: bool) -> bool:
        if changed:
            self.refresh_from_db()
        return changed

    requeue.alters_data = discard.alters_data = True  # type: ignore[attr-defined]


class MessagePart(models.Model):
    """The rest of a long message, in pieces that fit MySQL's packet limit."""

    job = models.ForeignKey(FailedJob, models.CASCADE, related_name="message_parts")
    data = models.BinaryField()

    class Meta:
        default_permissions = ()


class ParkedJob(models.Model):
    key = models.CharField(max_length=64, primary_key=True)
    token = models.CharField(max_length=32)
    task_id = models.CharField(max_length=255)
    task_name = models.CharField(max_length=255)
    why = models.CharField(max_length=255)
    #: When the job is due or, while it is leased, when its lease ends. In seconds since the epoch.
    due = models.FloatField(db_index=True)
    lease = models.CharField(max_length=32, blank=True)
    format_version = models.PositiveSmallIntegerField(default=PARKED_FORMAT)
    message = models.BinaryField()
    #: Stands for the job's queue. The first release parks jobs without one.
    lane = models.CharField(max_length=8, null=True)
    #: For a message in the outbox: when the broker should have had it.
    unsent_since = models.FloatField(null=True)

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=("lane", "due"), name="retrykit_by_lane"),
            models.Index(fields=("unsent_since",), name="retrykit_unsent"),
        )


class UniqueKey(models.Model):
    key = models.CharField(max_length=32, primary_key=True)
    job = models.CharField(max_length=32)
    task_id = models.TextField()
    token = models.CharField(max_length=32)
    expires = models.FloatField(db_index=True)
    format_version = models.PositiveSmallIntegerField(default=UNIQUE_FORMAT)

    class Meta:
        default_permissions = ()


class TaskRecord(models.Model):
    """What Django's tasks API can be asked about one job."""

    id = models.CharField(max_length=64, primary_key=True)
    changed = models.FloatField(db_index=True)
    is_finished = models.BooleanField(default=False)
    #: JSON with its format version, as text, since PostgreSQL's own type refuses some of it.
    data = models.TextField()

    class Meta:
        default_permissions = ()


class Mark(models.Model):
    key = models.CharField(max_length=128, primary_key=True)
    count = models.PositiveBigIntegerField()
    expires = models.FloatField(db_index=True)

    class Meta:
        default_permissions = ()


class StoredBatch(models.Model):
    id = models.CharField(max_length=32, primary_key=True)
    revision = models.PositiveBigIntegerField()
    status = models.CharField(max_length=16, db_index=True)
    created = models.FloatField()
    #: The rest of a stores.batches.Batch, with its format version.
    data = models.JSONField()
    ok = models.PositiveIntegerField(default=0)
    failed = models.PositiveIntegerField(default=0)
    throttled = models.PositiveIntegerField(default=0)
    last_error = models.TextField(blank=True)

    class Meta:
        default_permissions = ()


class BatchMember(models.Model):
    # With no constraints, a hundred thousand are inserted at once, and a row is pruned without a look here.
    batch_id = models.CharField(max_length=32)
    job = models.ForeignKey(
        FailedJob, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
    )
    generation = models.PositiveIntegerField()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("batch_id", "job"), name="retrykit_by_batch"),)


class Incident(models.Model):
    """A cause of failures, described by its first one, and what has been announced of it."""

    fingerprint = models.CharField(max_length=32, primary_key=True)
    task_name = models.CharField(max_length=255)
    queue = models.CharField(max_length=255)
    exception_type = models.CharField(max_length=255)
    exception_message = models.TextField()
    is_open = models.BooleanField(default=False)
    is_mailed = models.BooleanField(default=False)
    was_cleared = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()


class Tally(models.Model):
    """How many retries, failures, or failures of one cause there were in one minute since the epoch."""

    key = models.CharField(max_length=32)
    minute = models.IntegerField(db_index=True)
    count = models.PositiveBigIntegerField(default=0)

    class Meta:
        default_permissions = ()
        constraints = (models.UniqueConstraint(fields=("key", "minute"), name="retrykit_one_tally"),)


class Overview(Incident):
    """Gives the console's first page its place in the admin's menu."""

    class Meta:
        proxy = True
        default_permissions = ()
        verbose_name_plural = "overview"
