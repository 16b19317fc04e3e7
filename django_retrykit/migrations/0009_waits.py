"""The kind of each parked job's wait, and what holds it. No table is rewritten, and no writer waits."""

from django.db import migrations, models

from django_retrykit.migrations._resumable import AddIndexBesideWriters, ResumableMigration


class Migration(ResumableMigration):
    atomic = False
    dependencies = [("django_retrykit", "0008_start_marks")]
    operations = [
        migrations.AddField("parkedjob", "kind", models.CharField(max_length=16, null=True)),
        migrations.AddField("parkedjob", "holder", models.CharField(max_length=64, null=True)),
        migrations.AddField("parkedjob", "place", models.FloatField(null=True)),
        AddIndexBesideWriters(
            "parkedjob", models.Index(fields=["holder", "place"], name="retrykit_by_holder")
        ),
    ]
