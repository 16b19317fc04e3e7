"""The tables of tracking. `celery_retrykit.stores.tracked` says what the columns mean."""

from itertools import islice
from typing import ClassVar, Self

from django.db import models

from django_retrykit.models.quiet import QuietModel, QuietQuerySet


class _WithTheirTerms(QuietQuerySet["TrackedJob"]):
    def delete(self) -> tuple[int, dict[str, int]]:
        """The terms go first, so that an interruption leaves none behind."""
        terms = TrackedTerm.objects.using(self.db)
        keys = self.values_list("key", flat=True).iterator()
        for page in [*iter(lambda: list(islice(keys, 500)), [])]:
            terms.filter(job__in=page).delete()
        return super().delete()


class TrackedJob(QuietModel):
    key = models.CharField(max_length=32, primary_key=True)
    format_version = models.PositiveSmallIntegerField()
    environment = models.CharField(max_length=64)
    task_id = models.CharField(max_length=255)
    task_name = models.CharField(max_length=255)
    parent_id = models.CharField(max_length=255, null=True)
    version = models.BigIntegerField()
    state = models.CharField(max_length=12)
    since = models.FloatField()
    queue = models.CharField(max_length=255)
    priority = models.SmallIntegerField(null=True)
    due = models.FloatField(null=True)
    wait = models.TextField()
    message = models.BinaryField()
    #: It stays when the worker lets go of the job, until the job's next message.
    worker = models.CharField(max_length=32)
    story = models.TextField()
    about = models.TextField(null=True)
    arrived = models.BigIntegerField(null=True)
    #: The sequence number of the last message that had begun to run when its worker let go of it.
    begun = models.BigIntegerField(null=True)
    replaced = models.BigIntegerField(null=True)
    lost_job = models.CharField(max_length=32, null=True)
    unconfirmed_wait = models.TextField(null=True)
    workflow = models.CharField(max_length=32, null=True)
    workflow_group = models.CharField(max_length=32, null=True)

    objects: ClassVar["models.Manager[Self]"] = _WithTheirTerms.as_manager()  # type: ignore[assignment]

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=("state", "since"), name="retrykit_tracked_by_state"),
            models.Index(fields=("state", "queue", "since"), name="retrykit_tracked_by_queue"),
            models.Index(fields=("workflow", "workflow_group"), name="retrykit_tracked_by_workflow"),
        )


class TrackedTerm(QuietModel):
    """One of the values by which a tracked job is found (django_retrykit.stores.tracked_terms)."""

    pk = models.CompositePrimaryKey("job", "digits")
    #: The key of its record.
    job = models.CharField(max_length=32)
    digits = models.BigIntegerField()
    #: That of the job's first message, which puts the jobs that have a common value in order.
    sequence = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("digits", "sequence"), name="retrykit_tracked_terms"),)


class Cancellation(QuietModel):
    """No worker runs the messages of this tracked job, up to this sequence number."""

    job = models.CharField(max_length=32)
    sequence = models.BigIntegerField()
    at = models.FloatField(db_index=True)

    class Meta:
        default_permissions = ()


class RecentErasure(QuietModel):
    """It is kept for as long as a process may still write a job that was sent before it."""

    environment = models.CharField(max_length=64)
    #: Each is a stores.index.Wanted, which has a hash of the value.
    arguments = models.JSONField()
    at = models.FloatField()

    class Meta:
        default_permissions = ()


class TrackingReport(QuietModel):
    """A stores.tracked.Reporter. Each environment also has a row named "leader", for its `check_before`."""

    name = models.CharField(max_length=32, primary_key=True)
    environment = models.CharField(max_length=64)
    hostname = models.CharField(max_length=255, default="")
    queues = models.JSONField(default=list)
    written_until = models.FloatField(default=0)
    received_until = models.FloatField(default=0)
    check_before = models.BigIntegerField(default=0)
    gone_at = models.FloatField(null=True)

    class Meta:
        default_permissions = ()
