"""The records of chords, and the reason for the row of a step that never ran. No table is rewritten."""

from importlib import import_module

from django.db import migrations, models

from django_retrykit.migrations._resumable import ResumableMigration

REASONS = (*import_module("django_retrykit.migrations.0007_privacy").REASONS, "lost", "never_ran")


class Migration(ResumableMigration):
    dependencies = [("django_retrykit", "0013_tracking")]
    operations = [
        migrations.CreateModel(
            "ChordRecord",
            [
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("group_id", models.TextField()),
                ("revision", models.PositiveIntegerField()),
                ("environment", models.CharField(max_length=64, blank=True)),
                ("due", models.FloatField(db_index=True)),
                ("data", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            "ChordPart",
            [
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("chord", models.CharField(max_length=32)),
                ("has_succeeded", models.BooleanField()),
                ("data", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.AddIndex(
            "chordpart", models.Index(fields=["chord", "has_succeeded"], name="retrykit_parts_of_chord")
        ),
        migrations.AlterField(
            "failedjob",
            "reason",
            models.CharField(max_length=32, choices=[(r, r.replace("_", " ").capitalize()) for r in REASONS]),
        ),
    ]
