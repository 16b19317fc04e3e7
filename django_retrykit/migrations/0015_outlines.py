"""The columns by which the jobs of one workflow are found. No table is rewritten."""

from django.db import migrations, models

from django_retrykit.migrations._resumable import AddIndexBesideWriters, ResumableMigration


class Migration(ResumableMigration):
    atomic = False

    dependencies = [
        ("django_retrykit", "0014_chords"),
    ]

    operations = [
        migrations.AddField("failedjob", "outline", models.TextField(blank=True, null=True)),
        migrations.AddField("failedjob", "workflow", models.CharField(blank=True, max_length=32, null=True)),
        migrations.AddField(
            "failedjob", "workflow_group", models.CharField(blank=True, max_length=32, null=True)
        ),
        migrations.AddField("trackedjob", "workflow", models.CharField(max_length=32, null=True)),
        migrations.AddField("trackedjob", "workflow_group", models.CharField(max_length=32, null=True)),
        AddIndexBesideWriters(
            "failedjob", models.Index(fields=["workflow", "workflow_group"], name="retrykit_by_workflow")
        ),
        AddIndexBesideWriters(
            "trackedjob",
            models.Index(fields=["workflow", "workflow_group"], name="retrykit_tracked_by_workflow"),
        ),
    ]
