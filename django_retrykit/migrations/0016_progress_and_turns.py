"""What jobs store in order to resume, and the turns of ordered jobs. Both tables are new."""

from django.db import migrations, models

from django_retrykit.migrations._resumable import ResumableMigration


class Migration(ResumableMigration):
    dependencies = [("django_retrykit", "0015_outlines")]
    operations = [
        migrations.CreateModel(
            "ProgressEntry",
            [
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("job", models.CharField(max_length=32)),
                ("run", models.BigIntegerField()),
                ("environment", models.CharField(max_length=64, blank=True)),
                ("due", models.FloatField(db_index=True)),
                ("data", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.AddIndex(
            "progressentry", models.Index(fields=["job", "run"], name="retrykit_progress_of_job")
        ),
        migrations.CreateModel(
            "Turn",
            [
                ("number", models.BigAutoField(primary_key=True, serialize=False)),
                ("id", models.CharField(max_length=32)),
                ("line", models.CharField(max_length=32, null=True, blank=True)),
                ("place", models.FloatField()),
                ("begun_line", models.CharField(max_length=32, null=True, blank=True)),
                ("job", models.CharField(max_length=32)),
                ("task_id", models.CharField(max_length=255)),
                ("parked_as", models.CharField(max_length=32)),
                ("cause", models.CharField(max_length=32, null=True, blank=True)),
                ("changed", models.FloatField()),
                ("environment", models.CharField(max_length=64, blank=True)),
                ("format_version", models.PositiveSmallIntegerField(default=1)),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(fields=["id"], name="retrykit_turn_by_id"),
                    models.UniqueConstraint(fields=["begun_line"], name="retrykit_one_turn_at_a_time"),
                ],
            },
        ),
        migrations.AddIndex(
            "turn", models.Index(fields=["line", "place", "number"], name="retrykit_turns_of_line")
        ),
        migrations.AddIndex("turn", models.Index(fields=["cause"], name="retrykit_turns_by_cause")),
    ]
