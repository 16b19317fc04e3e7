"""Which job of a unique key is running, and a table of the sends that were merged at their commit."""

from django.db import migrations, models

from django_retrykit.migrations._resumable import ResumableMigration


class Migration(ResumableMigration):
    dependencies = [("django_retrykit", "0010_terms_constraint")]
    operations = [
        migrations.AddField("uniquekey", "running", models.CharField(max_length=32, null=True)),
        migrations.CreateModel(
            "MergedSend",
            [
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("task_id", models.TextField()),
                ("into", models.TextField()),
                ("task_name", models.TextField()),
                ("environment", models.CharField(max_length=64, blank=True)),
                ("since", models.FloatField()),
                ("due", models.FloatField(null=True, db_index=True)),
            ],
            options={"default_permissions": ()},
        ),
    ]
