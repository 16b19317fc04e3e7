import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import django_retrykit.models
from django_retrykit.migrations._resumable import ResumableMigration


class Migration(ResumableMigration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Incident",
            fields=[
                ("fingerprint", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("task_name", models.CharField(max_length=255)),
                ("queue", models.CharField(max_length=255)),
                ("exception_type", models.CharField(max_length=255)),
                ("exception_message", models.TextField()),
                ("is_open", models.BooleanField(default=False)),
                ("is_mailed", models.BooleanField(default=False)),
                ("was_cleared", models.BooleanField(default=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Mark",
            fields=[
                ("key", models.CharField(max_length=128, primary_key=True, serialize=False)),
                ("count", models.PositiveBigIntegerField()),
                ("expires", models.FloatField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ParkedJob",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("token", models.CharField(max_length=32)),
                ("task_id", models.CharField(max_length=255)),
                ("task_name", models.CharField(max_length=255)),
                ("why", models.CharField(max_length=255)),
                ("due", models.FloatField(db_index=True)),
                ("lease", models.CharField(blank=True, max_length=32)),
                ("format_version", models.PositiveSmallIntegerField(default=1)),
                ("message", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StoredBatch",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("revision", models.PositiveBigIntegerField()),
                ("status", models.CharField(db_index=True, max_length=16)),
                ("created", models.FloatField()),
                ("data", models.JSONField()),
                ("ok", models.PositiveIntegerField(default=0)),
                ("failed", models.PositiveIntegerField(default=0)),
                ("throttled", models.PositiveIntegerField(default=0)),
                ("last_error", models.TextField(blank=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="FailedJob",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "job_id",
                    models.CharField(default=django_retrykit.models.new_job_id, max_length=32, unique=True),
                ),
                ("generation", models.PositiveIntegerField(default=0)),
                ("revision", models.PositiveIntegerField(default=1)),
                ("task_id", models.CharField(db_index=True, max_length=255)),
                ("task_name", models.CharField(max_length=255, verbose_name="task")),
                ("queue", models.CharField(blank=True, max_length=255)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("failed", "Failed"),
                            ("requeued", "Requeued"),
                            ("resolved", "Resolved"),
                            ("recovered", "Recovered"),
                            ("discarded", "Discarded"),
                        ],
                        default="failed",
                        max_length=16,
                    ),
                ),
                (
                    "reason",
                    models.CharField(
                        choices=[
                            ("exhausted", "Exhausted"),
                            ("not_retryable", "Not retryable"),
                            ("gave_up", "Gave up"),
                            ("crashed", "Crashed"),
                            ("expired", "Expired"),
                            ("held_too_long", "Held too long"),
                            ("unknown_task", "Unknown task"),
                            ("undecodable", "Undecodable"),
                        ],
                        max_length=32,
                    ),
                ),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("exception_type", models.CharField(max_length=255, verbose_name="error class")),
                ("exception_message", models.TextField(blank=True, verbose_name="error message")),
                ("traceback", models.TextField(blank=True)),
                ("fingerprint", models.CharField(max_length=32)),
                ("failed_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("history", models.JSONField(default=list)),
                ("send_at", models.FloatField(blank=True, db_index=True, null=True)),
                ("holds_chord", models.BooleanField(default=False)),
                ("linked_ids", models.JSONField(default=list)),
                ("parameters", models.JSONField(default=list)),
                ("redact", models.JSONField(default=list)),
                ("format_version", models.PositiveSmallIntegerField(default=1)),
                ("message", models.BinaryField(default=b"")),
            ],
            options={
                "ordering": ("-failed_at", "-id"),
                "permissions": (
                    ("requeue_failedjob", "Can requeue failed job"),
                    ("discard_failedjob", "Can discard failed job"),
                    ("reveal_failedjob", "Can reveal the secrets of failed job"),
                    ("force_breaker", "Can force a breaker open or closed"),
                ),
                "default_permissions": ("view", "change"),
                "indexes": [
                    models.Index(fields=["failed_at", "id"], name="retrykit_by_time"),
                    models.Index(fields=["status", "failed_at"], name="retrykit_by_status"),
                    models.Index(fields=["status", "changed_at"], name="retrykit_by_change"),
                    models.Index(fields=["status", "fingerprint", "failed_at"], name="retrykit_by_cause"),
                    models.Index(fields=["task_name", "failed_at"], name="retrykit_by_task"),
                    models.Index(fields=["exception_type", "failed_at"], name="retrykit_by_error"),
                    models.Index(fields=["queue", "failed_at"], name="retrykit_by_queue"),
                    models.Index(fields=["reason", "failed_at"], name="retrykit_by_reason"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name_plural": "overview",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_retrykit.incident",),
        ),
        migrations.CreateModel(
            name="MessagePart",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("data", models.BinaryField()),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="message_parts",
                        to="django_retrykit.failedjob",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.CharField(max_length=32)),
                ("minute", models.IntegerField(db_index=True)),
                ("count", models.PositiveBigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("key", "minute"), name="retrykit_one_tally")],
            },
        ),
        migrations.CreateModel(
            name="BatchMember",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("batch_id", models.CharField(max_length=32)),
                ("generation", models.PositiveIntegerField()),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_retrykit.failedjob",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["batch_id", "job"], name="retrykit_by_batch")],
            },
        ),
    ]
