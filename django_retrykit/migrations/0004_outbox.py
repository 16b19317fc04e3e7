"""The outbox, unique jobs and the results of Django's tasks. No table is rewritten, and no writer waits."""

from django.db import migrations, models

from django_retrykit.migrations._resumable import AddIndexBesideWriters, ResumableMigration


class Migration(ResumableMigration):
    atomic = False
    dependencies = [("django_retrykit", "0003_lanes")]
    operations = [
        migrations.AddField("parkedjob", "unsent_since", models.FloatField(null=True)),
        AddIndexBesideWriters("parkedjob", models.Index(fields=["unsent_since"], name="retrykit_unsent")),
        migrations.CreateModel(
            "UniqueKey",
            [
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("job", models.CharField(max_length=32)),
                ("task_id", models.TextField()),
                ("token", models.CharField(max_length=32)),
                ("expires", models.FloatField(db_index=True)),
                ("format_version", models.PositiveSmallIntegerField(default=1)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            "TaskRecord",
            [
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("changed", models.FloatField(db_index=True)),
                ("is_finished", models.BooleanField(default=False)),
                ("data", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
    ]
