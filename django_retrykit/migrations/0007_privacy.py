"""Environments, the key that a row is encrypted with, and erasing. No table is rewritten."""

from importlib import import_module

from django.db import migrations, models

from django_retrykit.migrations._resumable import ResumableMigration

REASONS = (*import_module("django_retrykit.migrations.0005_search_and_traces").REASONS, "erased")
_OPTIONS = import_module("django_retrykit.migrations.0006_controls").Migration.operations[-1].options


class Migration(ResumableMigration):
    dependencies = [("django_retrykit", "0006_controls")]
    operations = [
        migrations.AddField(
            "failedjob", "environment", models.CharField(max_length=64, null=True, blank=True)
        ),
        migrations.AddField("failedjob", "key_id", models.CharField(max_length=8, null=True, blank=True)),
        migrations.AddField("parkedjob", "environment", models.CharField(max_length=64, null=True)),
        migrations.AlterField(
            "failedjob",
            "reason",
            models.CharField(max_length=32, choices=[(r, r.replace("_", " ").capitalize()) for r in REASONS]),
        ),
        migrations.AlterModelOptions(
            "failedjob",
            {
                **_OPTIONS,
                "permissions": (*_OPTIONS["permissions"], ("erase_failedjob", "Can erase the data of jobs")),
            },
        ),
    ]
