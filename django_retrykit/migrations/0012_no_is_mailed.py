"""Drops a column of the incidents that only version 0.1 read."""

from django_retrykit.migrations._resumable import RemoveFieldIfPresent, ResumableMigration


class Migration(ResumableMigration):
    dependencies = [("django_retrykit", "0011_unique_jobs")]
    operations = [RemoveFieldIfPresent("incident", "is_mailed")]
