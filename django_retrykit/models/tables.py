"""The tables behind the other stores."""

from django.db import models

from celery_retrykit.stores.activity import ACTION_FORMAT
from celery_retrykit.stores.starts import START_FORMAT
from django_retrykit.models.fields import SealedText
from django_retrykit.models.jobs import FailedJob
from django_retrykit.models.quiet import QuietModel


class ParkedJob(QuietModel):
    key = models.CharField(max_length=64, primary_key=True)
    token = models.CharField(max_length=32)
    task_id = models.CharField(max_length=255)
    task_name = models.CharField(max_length=255)
    #: A stores.waits.WaitKind, which format 1 lacks, and the same in words.
    kind = models.CharField(max_length=16, null=True)
    why = models.CharField(max_length=255)
    #: While a pause holds the job: the pause, and the job's place among its jobs.
    holder = models.CharField(max_length=64, null=True)
    place = models.FloatField(null=True)
    #: When the job is due or, while it is leased, when its lease ends. In seconds since the epoch.
    due = models.FloatField(db_index=True)
    lease = models.CharField(max_length=32, blank=True)
    format_version = models.PositiveSmallIntegerField(default=1)
    message = models.BinaryField()
    #: Stands for the job's queue. A job that version 0.1 parked has none.
    lane = models.CharField(max_length=8, null=True)
    #: For a message in the outbox: when the broker should have had it.
    unsent_since = models.FloatField(null=True)
    since = models.FloatField(null=True)
    #: A stores.index.About, and the number that its terms lead to. Both are null until the job is indexed.
    about = models.TextField(null=True)
    number = models.BigIntegerField(null=True)
    environment = models.CharField(max_length=64, null=True)

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=("lane", "due"), name="retrykit_by_lane"),
            models.Index(fields=("unsent_since",), name="retrykit_unsent"),
            models.Index(fields=("number",), name="retrykit_by_number"),
            models.Index(fields=("holder", "place"), name="retrykit_by_holder"),
        )


class ParkedTerm(QuietModel):
    job = models.BigIntegerField(db_index=True)
    digits = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("digits", "job"), name="retrykit_parked_terms"),)


class UniqueKey(QuietModel):
    key = models.CharField(max_length=32, primary_key=True)
    job = models.CharField(max_length=32)
    task_id = models.TextField()
    token = models.CharField(max_length=32)
    expires = models.FloatField(db_index=True)
    format_version = models.PositiveSmallIntegerField(default=1)
    #: The job that is in an attempt: this one, or the one that had the key before it.
    running = models.CharField(max_length=32, null=True)

    class Meta:
        default_permissions = ()


class MergedSend(QuietModel):
    """A send whose task id was known before it was merged with a unique job."""

    #: A digest of `task_id`.
    key = models.CharField(max_length=32, primary_key=True)
    task_id = models.TextField()
    #: The task id of the job that runs for it.
    into = models.TextField()
    task_name = models.TextField()
    environment = models.CharField(max_length=64, blank=True)
    since = models.FloatField()
    #: When to look for the job's result again. Null for one of Django's tasks, whose result is not copied.
    due = models.FloatField(null=True, db_index=True)

    class Meta:
        default_permissions = ()


class TaskRecord(QuietModel):
    """What Django's tasks API can be asked about one job."""

    id = models.CharField(max_length=64, primary_key=True)
    changed = models.FloatField(db_index=True)
    is_finished = models.BooleanField(default=False)
    #: JSON with its format version, as text, since PostgreSQL's own type refuses some of it.
    data = models.TextField()

    class Meta:
        default_permissions = ()


class Mark(QuietModel):
    key = models.CharField(max_length=128, primary_key=True)
    count = models.PositiveBigIntegerField()
    expires = models.FloatField(db_index=True)

    class Meta:
        default_permissions = ()


class Start(QuietModel):
    """A stores.starts.StartMark."""

    key = models.CharField(max_length=64, primary_key=True)
    state = models.CharField(max_length=16)
    #: Null once the job is no longer running. Its message is then empty, and the mark can expire.
    worker = models.CharField(max_length=32, null=True, db_index=True)
    token = models.CharField(max_length=32, blank=True)
    message = models.BinaryField()
    expires = models.FloatField(null=True, db_index=True)
    format_version = models.PositiveSmallIntegerField(default=START_FORMAT)

    class Meta:
        default_permissions = ()


class LiveWorker(QuietModel):
    name = models.CharField(max_length=32, primary_key=True)
    beats = models.PositiveBigIntegerField()

    class Meta:
        default_permissions = ()


class StoredBatch(QuietModel):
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


class BatchMember(QuietModel):
    # With no constraints, a hundred thousand are inserted at once, and a row is pruned without a look here.
    batch_id = models.CharField(max_length=32)
    job = models.ForeignKey(
        FailedJob, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
    )
    generation = models.PositiveIntegerField()
    #: A stores.batches.Fate, and for a job that failed again, its error's class.
    fate = models.CharField(max_length=16, null=True)
    exception_type = models.CharField(max_length=255, null=True)

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("batch_id", "job"), name="retrykit_by_batch"),)


class Incident(QuietModel):
    """A cause of failures, described by its first one, and what has been announced of it."""

    fingerprint = models.CharField(max_length=32, primary_key=True)
    task_name = models.CharField(max_length=255)
    queue = models.CharField(max_length=255)
    exception_type = models.CharField(max_length=255)
    exception_message = SealedText()
    is_open = models.BooleanField(default=False)
    was_cleared = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()


class Tally(QuietModel):
    """How many retries, failures, or failures of one cause there were in one minute since the epoch."""

    key = models.CharField(max_length=32)
    minute = models.IntegerField(db_index=True)
    count = models.PositiveBigIntegerField(default=0)

    class Meta:
        default_permissions = ()
        constraints = (models.UniqueConstraint(fields=("key", "minute"), name="retrykit_one_tally"),)


class Trend(QuietModel):
    """The count of a stores.trends.Point."""

    #: Stands for the other three.
    key = models.CharField(max_length=32, primary_key=True)
    hour = models.IntegerField(db_index=True)
    task = models.CharField(max_length=255)
    kind = models.SmallIntegerField()
    count = models.PositiveBigIntegerField(default=0)

    class Meta:
        default_permissions = ()


class LoggedAction(QuietModel):
    """A stores.activity.Action."""

    at = models.FloatField(db_index=True)
    by = models.CharField(max_length=255)
    verb = models.CharField(max_length=64)
    subject = models.TextField()
    detail = models.TextField()
    ref = models.CharField(max_length=64, db_index=True)
    format_version = models.PositiveSmallIntegerField(default=ACTION_FORMAT)

    class Meta:
        default_permissions = ()


class Control(QuietModel):
    """A stores.controls.Record."""

    kind = models.CharField(max_length=16)
    name = models.CharField(max_length=128)
    revision = models.PositiveBigIntegerField()
    #: JSON, with its format version.
    data = models.TextField()

    class Meta:
        default_permissions = ()
        constraints = (models.UniqueConstraint(fields=("kind", "name"), name="retrykit_one_control"),)


class Overview(Incident):
    """Gives the console's first page its place in the admin's menu."""

    class Meta:
        proxy = True
        default_permissions = ()
        verbose_name_plural = "overview"
