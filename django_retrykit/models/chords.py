"""The tables behind celery_retrykit/stores/chords.py."""

from django.db import models

from django_retrykit.models.quiet import QuietModel


class ChordRecord(QuietModel):
    #: A digest of the group id.
    key = models.CharField(max_length=32, primary_key=True)
    group_id = models.TextField()
    revision = models.PositiveIntegerField()
    environment = models.CharField(max_length=64, blank=True)
    due = models.FloatField(db_index=True)
    #: JSON with its format version.
    data = models.TextField()

    class Meta:
        default_permissions = ()


class ChordPart(QuietModel):
    #: The chord's key, and then the part's name.
    key = models.CharField(max_length=64, primary_key=True)
    chord = models.CharField(max_length=32)
    has_succeeded = models.BooleanField()
    data = models.TextField()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("chord", "has_succeeded"), name="retrykit_parts_of_chord"),)
