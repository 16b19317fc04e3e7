"""Start marks that hold their message, and the lists of live workers and dispatchers. All tables are new."""

from django.db import migrations, models

from django_retrykit.migrations._resumable import ResumableMigration


class Migration(ResumableMigration):
    dependencies = [("django_retrykit", "0007_privacy")]
    operations = [
        migrations.CreateModel(
            "Start",
            [
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("state", models.CharField(max_length=16)),
                ("worker", models.CharField(max_length=32, null=True, db_index=True)),
                ("token", models.CharField(max_length=32, blank=True)),
                ("message", models.BinaryField()),
                ("expires", models.FloatField(null=True, db_index=True)),
                ("format_version", models.PositiveSmallIntegerField(default=1)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            "LiveWorker",
            [
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("beats", models.PositiveBigIntegerField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            "LiveDispatcher",
            [
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("environment", models.CharField(max_length=16, blank=True)),
                ("tasks", models.CharField(max_length=32)),
                ("is_worker", models.BooleanField()),
                ("queues", models.JSONField()),
                ("since", models.FloatField()),
                ("expires", models.FloatField()),
            ],
            options={"default_permissions": ()},
        ),
    ]
