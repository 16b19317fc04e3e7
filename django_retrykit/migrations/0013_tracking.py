"""The tables of tracking, and the reason "lost". No table is rewritten."""

from importlib import import_module
from typing import Any

from django.db import migrations, models

from django_retrykit.migrations._resumable import ResumableMigration

REASONS = (*import_module("django_retrykit.migrations.0007_privacy").REASONS, "lost")


def _without_an_index_for_patterns(apps: Any, editor: Any) -> None:
    """On PostgreSQL, Django gives a text key a second index, for LIKE. No query needs it."""
    editor.deferred_sql[:] = [
        sql for sql in editor.deferred_sql if not ("_trackedjob_key_" in str(sql) and "_like" in str(sql))
    ]


class Migration(ResumableMigration):
    dependencies = [
        ("django_retrykit", "0012_no_is_mailed"),
    ]

    operations = [
        migrations.AddField("livedispatcher", "status", models.JSONField(null=True)),
        migrations.CreateModel(
            name="TrackingReport",
            fields=[
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("environment", models.CharField(max_length=64)),
                ("hostname", models.CharField(default="", max_length=255)),
                ("queues", models.JSONField(default=list)),
                ("written_until", models.FloatField(default=0)),
                ("received_until", models.FloatField(default=0)),
                ("check_before", models.BigIntegerField(default=0)),
                ("gone_at", models.FloatField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="TrackedTerm",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "job", "digits", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("job", models.CharField(max_length=32)),
                ("digits", models.BigIntegerField()),
                ("sequence", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["digits", "sequence"], name="retrykit_tracked_terms")],
            },
        ),
        migrations.CreateModel(
            name="Cancellation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("job", models.CharField(max_length=32)),
                ("sequence", models.BigIntegerField()),
                ("at", models.FloatField(db_index=True)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="RecentErasure",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("environment", models.CharField(max_length=64)),
                ("arguments", models.JSONField()),
                ("at", models.FloatField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.AlterField(
            model_name="failedjob",
            name="reason",
            field=models.CharField(
                choices=[(r, r.replace("_", " ").capitalize()) for r in REASONS], max_length=32
            ),
        ),
        migrations.CreateModel(
            name="TrackedJob",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("format_version", models.PositiveSmallIntegerField()),
                ("environment", models.CharField(max_length=64)),
                ("task_id", models.CharField(max_length=255)),
                ("task_name", models.CharField(max_length=255)),
                ("parent_id", models.CharField(max_length=255, null=True)),
                ("version", models.BigIntegerField()),
                ("state", models.CharField(max_length=12)),
                ("since", models.FloatField()),
                ("queue", models.CharField(max_length=255)),
                ("priority", models.SmallIntegerField(null=True)),
                ("due", models.FloatField(null=True)),
                ("wait", models.TextField()),
                ("message", models.BinaryField()),
                ("worker", models.CharField(max_length=32)),
                ("story", models.TextField()),
                ("about", models.TextField(null=True)),
                ("arrived", models.BigIntegerField(null=True)),
                ("begun", models.BigIntegerField(null=True)),
                ("replaced", models.BigIntegerField(null=True)),
                ("lost_job", models.CharField(max_length=32, null=True)),
                ("unconfirmed_wait", models.TextField(null=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["state", "since"], name="retrykit_tracked_by_state"),
                    models.Index(fields=["state", "queue", "since"], name="retrykit_tracked_by_queue"),
                ],
            },
        ),
        migrations.RunPython(_without_an_index_for_patterns, migrations.RunPython.noop),
    ]
