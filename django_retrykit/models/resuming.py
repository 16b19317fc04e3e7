"""The tables behind celery_retrykit/stores/progress.py and celery_retrykit/stores/turns.py."""

from django.db import models

from celery_retrykit.stores.turns import TURN_FORMAT
from django_retrykit.models.quiet import QuietModel


class ProgressEntry(QuietModel):
    #: The job's key, and then the entry's slot.
    id = models.CharField(max_length=64, primary_key=True)
    job = models.CharField(max_length=32)
    run = models.BigIntegerField()
    environment = models.CharField(max_length=64, blank=True)
    #: When the leader looks at it.
    due = models.FloatField(db_index=True)
    #: JSON with its format version.
    data = models.TextField()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("job", "run"), name="retrykit_progress_of_job"),)


class Turn(QuietModel):
    #: In the order of the sends. It decides between turns that have the same place.
    number = models.BigAutoField(primary_key=True)
    id = models.CharField(max_length=32)
    line = models.CharField(max_length=32, null=True, blank=True)
    #: The time at which its send was seen to be committed. It is zero once its job has begun.
    place = models.FloatField()
    #: The same as `line` once its job has begun. It is unique, so only one job of a line can have begun.
    begun_line = models.CharField(max_length=32, null=True, blank=True)
    job = models.CharField(max_length=32)
    task_id = models.CharField(max_length=255)
    parked_as = models.CharField(max_length=32)
    cause = models.CharField(max_length=32, null=True, blank=True)
    changed = models.FloatField()
    environment = models.CharField(max_length=64, blank=True)
    format_version = models.PositiveSmallIntegerField(default=TURN_FORMAT)

    class Meta:
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=("id",), name="retrykit_turn_by_id"),
            models.UniqueConstraint(fields=("begun_line",), name="retrykit_one_turn_at_a_time"),
        )
        indexes = (
            models.Index(fields=("line", "place", "number"), name="retrykit_turns_of_line"),
            models.Index(fields=("cause",), name="retrykit_turns_by_cause"),
        )
