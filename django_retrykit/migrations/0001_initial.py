import django.db.models.deletion
from django.db import migrations, models

import django_retrykit.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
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
                ("failed_at", models.DateTimeField()),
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
                ),
                "default_permissions": ("view", "change"),
                "indexes": [
                    models.Index(fields=["failed_at", "id"], name="retrykit_by_time"),
                    models.Index(fields=["status", "failed_at"], name="retrykit_by_status"),
                ],
            },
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
    ]
