"""The admin pages."""

from django.contrib import admin

from django_retrykit.admin.jobs import FailedJobAdmin
from django_retrykit.models import FailedJob

admin.site.register(FailedJob, FailedJobAdmin)

__all__ = ["FailedJobAdmin"]
