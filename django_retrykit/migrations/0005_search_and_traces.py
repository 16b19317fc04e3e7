"""The index of arguments, batches' fates, the log of actions and trends. No table is rewritten, and no writer waits.

Workers index the rows and the parked jobs that are there already.
"""

from importlib import import_module

from django.db import migrations, models

from django_retrykit.migrations._resumable import AddIndexBesideWriters, ResumableMigration

REASONS = (*import_module("django_retrykit.migrations.0003_lanes").REASONS, "cancelled")
_PLAIN = {"default_permissions": ()}


def _id() -> tuple[str, models.BigAutoField]:
    return "id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


class Migration(ResumableMigration):
    atomic = False
    dependencies = [("django_retrykit", "0004_outbox")]
    operations = [
        migrations.AddField("failedjob", "running_since", models.FloatField(null=True, blank=True)),
        migrations.AddField("failedjob", "preview", models.TextField(null=True, blank=True)),
        migrations.AddField("failedjob", "part", models.CharField(max_length=255, null=True, blank=True)),
        migrations.AlterField(
            "failedjob",
            "reason",
            models.CharField(max_length=32, choices=[(r, r.replace("_", " ").capitalize()) for r in REASONS]),
        ),
        migrations.AddField("parkedjob", "since", models.FloatField(null=True)),
        migrations.AddField("parkedjob", "about", models.TextField(null=True)),
        migrations.AddField("parkedjob", "number", models.BigIntegerField(null=True)),
        migrations.AddField("batchmember", "fate", models.CharField(max_length=16, null=True)),
        migrations.AddField("batchmember", "exception_type", models.CharField(max_length=255, null=True)),
        AddIndexBesideWriters(
            "failedjob", models.Index(fields=["part", "failed_at"], name="retrykit_by_part")
        ),
        AddIndexBesideWriters(
            "failedjob",
            models.Index(
                fields=["status", "fingerprint", "part", "failed_at"], name="retrykit_parts_of_cause"
            ),
        ),
        AddIndexBesideWriters("parkedjob", models.Index(fields=["number"], name="retrykit_by_number")),
        migrations.CreateModel(
            "RowTerm",
            [
                _id(),
                (
                    "job",
                    models.ForeignKey(
                        "django_retrykit.failedjob", models.DO_NOTHING, db_constraint=False, related_name="+"
                    ),
                ),
                ("digits", models.BigIntegerField()),
                ("path", models.CharField(max_length=100)),
            ],
            options={
                **_PLAIN,
                "indexes": [models.Index(fields=["digits", "job"], name="retrykit_row_terms")],
            },
        ),
        migrations.CreateModel(
            "ParkedTerm",
            [_id(), ("job", models.BigIntegerField(db_index=True)), ("digits", models.BigIntegerField())],
            options={
                **_PLAIN,
                "indexes": [models.Index(fields=["digits", "job"], name="retrykit_parked_terms")],
            },
        ),
        migrations.CreateModel(
            "Trend",
            [
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("hour", models.IntegerField(db_index=True)),
                ("task", models.CharField(max_length=255)),
                ("kind", models.SmallIntegerField()),
                ("count", models.PositiveBigIntegerField(default=0)),
            ],
            options={**_PLAIN},
        ),
        migrations.CreateModel(
            "LoggedAction",
            [
                _id(),
                ("at", models.FloatField(db_index=True)),
                ("by", models.CharField(max_length=255)),
                ("verb", models.CharField(max_length=64)),
                ("subject", models.TextField()),
                ("detail", models.TextField()),
                ("ref", models.CharField(max_length=64, db_index=True)),
                ("format_version", models.PositiveSmallIntegerField(default=1)),
            ],
            options={**_PLAIN},
        ),
    ]
