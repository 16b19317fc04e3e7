"""A lane for each parked job, and one more reason to give up. No table is rewritten, and no writer waits."""

from typing import Any

from django.db import migrations, models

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


class AddIndexBesideWriters(migrations.AddIndex):
    def database_forwards(self, app_label: str, editor: Any, from_state: Any, to_state: Any) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if editor.connection.vendor != "postgresql" or editor.connection.in_atomic_block:
            super().database_forwards(app_label, editor, from_state, to_state)
        elif self.allow_migrate_model(editor.connection.alias, model):
            editor.add_index(model, self.index, concurrently=True)


class Migration(migrations.Migration):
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
