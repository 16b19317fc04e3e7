"""A lane for each parked job, and one more reason to give up. No table is rewritten, and no writer waits."""

from django.db import migrations, models

from django_retrykit.migrations._resumable import AddIndexBesideWriters, ResumableMigration

REASONS = (
    "exhausted",
    "not_retryable",
    "gave_up",
    "crashed",
    "expired",
    "held_too_long",
    "unknown_task",
    "undecodable",
    "unroutable",
)


class Migration(ResumableMigration):
    atomic = False
    dependencies = [("django_retrykit", "0002_search_index")]
    operations = [
        migrations.AddField("parkedjob", "lane", models.CharField(max_length=8, null=True)),
        AddIndexBesideWriters("parkedjob", models.Index(fields=["lane", "due"], name="retrykit_by_lane")),
        migrations.AlterField(
            "failedjob",
            "reason",
            models.CharField(max_length=32, choices=[(r, r.replace("_", " ").capitalize()) for r in REASONS]),
        ),
    ]
