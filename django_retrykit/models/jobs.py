"""The table of failed jobs, which is the one that users query."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal
from uuid import uuid4

from django.db import models
from django.utils import timezone

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.rates import check_rate
from celery_retrykit.operations.requeue import batches
from celery_retrykit.operations.requeue.actions import ONE_BY_ONE, REQUEUEABLE, Requeuer
from celery_retrykit.operations.requeue.resuming import PACED_ONLY_RESUMES, Resuming
from celery_retrykit.operations.search import query as search
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import get_runtime
from celery_retrykit.settings import get_settings
from celery_retrykit.stores.failures import ROW_FORMAT, Status
from celery_retrykit.stores.index import DIGITS, PATH_LIMIT, Wanted
from django_retrykit.models.fields import SealedHistory, SealedLabel, SealedText
from django_retrykit.models.quiet import LockingQuerySet, QuietModel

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


class FailedJobQuerySet(LockingQuerySet["FailedJob"]):
    def requeue(
        self,
        rate: float | None = None,
        *,
        by: str = "",
        title: str = "",
        queue: str | None = None,
        any_environment: bool = False,
        afresh: bool = False,
    ) -> Requeued:
        """Requeue the failed rows among these, and return how many that is.

        With a `rate`, in jobs a second, or with more than 1,000 rows, a dispatcher does it as a batch.
        Rows that an unfinished batch is to send are left to it, and those of another environment
        are left alone unless `any_environment` is set. With `afresh`, the jobs forget their progress.
        """
        if not any_environment:
            return self.of_this_environment().requeue(
                rate, by=by, title=title, queue=queue, any_environment=True, afresh=afresh
            )
        runtime, rate = get_runtime(), None if rate is None else check_rate(rate)
        is_large = self.unsliced().filter(status=Status.FAILED).order_by()[AT_ONCE:].exists()
        if rate and afresh:
            raise RequeueError(PACED_ONLY_RESUMES)
        if (rate or is_large) and not afresh and not runtime.app.conf.task_always_eager:
            batch, count = batches.start(runtime, Selection(self), rate, by, title or self.title(), queue)
        else:
            with Requeuer(
                runtime, by, queue=queue, any_environment=True, resuming=Resuming(afresh)
            ) as requeuer:
                batch, count = None, requeuer.requeue_all(Selection(self))
        requeued = Requeued(count)
        requeued.batch = batch
        return requeued

    def discard(self, *, by: str = "", any_environment: bool = False) -> int:
        """Discard the failed rows among these, and return how many that was."""
        jobs = self if any_environment else self.of_this_environment()
        with Requeuer(get_runtime(), by, any_environment=True) as requeuer:
            return sum(requeuer.discard(job.job_id, job.generation) for job in jobs.with_status())

    def of_this_environment(self) -> "FailedJobQuerySet":
        """The rows of this environment, and those that were stored with no environment."""
        return self.unsliced().filter(
            models.Q(environment=None) | models.Q(environment=get_settings().scope.environment)
        )

    def with_argument(self, /, **arguments: object) -> "FailedJobQuerySet":
        """The rows that have all these values under these names, at any depth. A secret is never matched."""
        return self.having(
            *(search.argument(get_runtime(), name, value) for name, value in arguments.items())
        )

    def having(self, *terms: Wanted) -> "FailedJobQuerySet":
        return self.filter(*(models.Q(pk__in=terms_like(wanted).values("job")) for wanted in terms))

    def title(self) -> str:
        """A title for a batch of the failed rows among these or, if there are none, of the others."""
        failed = self.unsliced().filter(status=Status.FAILED)
        kinds = (failed if failed.exists() else self.unsliced()).order_by("-failed_at")
        return batches.title_for(kinds.values_list("task_name", "exception_type", "part")[:AT_ONCE])

    def with_status(self, statuses: Sequence[str] = (Status.FAILED,)) -> Iterator["FailedJob"]:
        """Go through the rows a page at a time. Each comes once, even if it fails again meanwhile."""
        rows = self.unsliced().filter(status__in=statuses).order_by("pk")
        names = ("pk", "job_id", "generation", "status", "task_name", "task_id")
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
    """The rows of a queryset that have these statuses, as a batch's members. The database copies them by itself."""

    jobs: FailedJobQuerySet
    statuses: tuple[str, ...] = (Status.FAILED,)

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return ((job.job_id, job.generation) for job in self.jobs.with_status(self.statuses))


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
    exception_message = SealedText("error message", blank=True)
    traceback = SealedText(blank=True)
    fingerprint = models.CharField(max_length=32)
    failed_at = models.DateTimeField(default=timezone.now)
    changed_at = models.DateTimeField(default=timezone.now)
    history = SealedHistory(default=list)
    send_at = models.FloatField(null=True, blank=True, db_index=True)
    holds_chord = models.BooleanField(default=False)
    linked_ids = models.JSONField(default=list)
    parameters = models.JSONField(default=list)
    redact = models.JSONField(default=list)
    running_since = models.FloatField(null=True, blank=True)
    preview = SealedText(null=True, blank=True)
    #: Null until the row is indexed.
    part = SealedLabel(max_length=255, null=True, blank=True)
    outline = models.TextField(null=True, blank=True)
    workflow = models.CharField(max_length=32, null=True, blank=True)
    workflow_group = models.CharField(max_length=32, null=True, blank=True)
    environment = models.CharField(max_length=64, null=True, blank=True)
    key_id = models.CharField(max_length=8, null=True, blank=True)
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
            ("pause_tasks", "Can pause and resume tasks"),
            ("override_policy", "Can override a policy"),
            ("erase_failedjob", "Can erase the data of jobs"),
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
            models.Index(fields=("part", "failed_at"), name="retrykit_by_part"),
            models.Index(fields=("workflow", "workflow_group"), name="retrykit_by_workflow"),
            models.Index(
                fields=("status", "fingerprint", "part", "failed_at"), name="retrykit_parts_of_cause"
            ),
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
        any_environment: bool = False,
        afresh: bool | None = None,
        step: Literal["run", "skip"] | None = None,
        result: Any = None,
    ) -> bool:
        """Send the job again once the current transaction commits, with other arguments if any are given.

        False if the row is not failed, recovered or cancelled, or was requeued since this object was loaded.
        `force` also sends a job that is requeued already, for when the broker has lost its message.
        `queue` moves it to another queue. A row of another environment raises, unless `any_environment` is set.

        The job resumes where it stopped, unless `afresh` is true. With other arguments, a job that has made progress
        needs `afresh` to be given. `step` says whether an interrupted step runs again, or is skipped with `result`.
        """
        allowed = (*REQUEUEABLE, Status.REQUEUED) if force else REQUEUEABLE
        resuming = Resuming(afresh, step, result)
        with Requeuer(
            get_runtime(), by, queue=queue, any_environment=any_environment, resuming=resuming
        ) as requeuer:
            return self._refreshed(requeuer.requeue(self.job_id, self.generation, args, kwargs, allowed))

    def discard(self, *, by: str = "", any_environment: bool = False) -> bool:
        """Give the job up for good. False if the row is closed, or was requeued since it was loaded."""
        with Requeuer(get_runtime(), by, any_environment=any_environment) as requeuer:
            return self._refreshed(requeuer.discard(self.job_id, self.generation, ONE_BY_ONE))

    def _refreshed(self, changed: bool) -> bool:
        if changed:
            self.refresh_from_db()
        return changed

    requeue.alters_data = discard.alters_data = True  # type: ignore[attr-defined]


class MessagePart(QuietModel):
    """The rest of a long message, in pieces that fit MySQL's packet limit."""

    job = models.ForeignKey(FailedJob, models.CASCADE, related_name="message_parts")
    data = models.BinaryField()

    class Meta:
        default_permissions = ()


class RowTerm(QuietModel):
    """One of the terms by which a row is found (celery_retrykit.stores.index)."""

    job = models.ForeignKey(FailedJob, models.CASCADE, related_name="+")
    digits = models.BigIntegerField()
    path = models.CharField(max_length=PATH_LIMIT)

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("digits", "job"), name="retrykit_row_terms"),)


def starting_with(digits: str) -> models.Q:
    """The condition for the terms that start with these digits, in either table of terms."""
    return models.Q(digits__range=[int(digits.ljust(DIGITS, filler), 16) for filler in "0f"])


def terms_like(*alternatives: Wanted) -> "models.QuerySet[RowTerm]":
    condition = models.Q()
    for wanted in alternatives:
        own = models.Q(*map(starting_with, wanted.digits), _connector=models.Q.OR)
        if wanted.name:
            own &= models.Q(path=wanted.name) | models.Q(path__endswith=f".{wanted.name}")
        condition |= own & ~models.Q(path__regex=wanted.secret) if wanted.secret else own
    return RowTerm.objects.filter(condition)
