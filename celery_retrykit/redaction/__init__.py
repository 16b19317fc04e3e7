"""Keeping secrets out of what people read. The message itself is never changed."""

from celery_retrykit.redaction.names import UNNAMED, by_name, positional_names
from celery_retrykit.redaction.redactor import Redactor
from celery_retrykit.redaction.values import MASK

__all__ = ["MASK", "UNNAMED", "Redactor", "by_name", "positional_names"]
