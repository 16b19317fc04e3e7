"""Pauses, overrides and what dispatchers have announced, with two permissions."""

from django.db import migrations, models

from django_retrykit.migrations._resumable import ResumableMigration


class Migration(ResumableMigration):
    dependencies = [("django_retrykit", "0005_search_and_traces")]
    operations = [
        migrations.CreateModel(
            "Control",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=16)),
                ("name", models.CharField(max_length=128)),
                ("revision", models.PositiveBigIntegerField()),
                ("data", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(fields=("kind", "name"), name="retrykit_one_control")
                ],
            },
        ),
        migrations.AlterModelOptions(
            "failedjob",
            {
                "default_permissions": ("view", "change"),
                "ordering": ("-failed_at", "-id"),
                "permissions": (
                    ("requeue_failedjob", "Can requeue failed job"),
                    ("discard_failedjob", "Can discard failed job"),
                    ("reveal_failedjob", "Can reveal the secrets of failed job"),
                    ("force_breaker", "Can force a breaker open or closed"),
                    ("pause_tasks", "Can pause and resume tasks"),
                    ("override_policy", "Can override a policy"),
                ),
            },
        ),
    ]
