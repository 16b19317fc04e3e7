"""The admin pages."""

from django.contrib import admin

from django_retrykit.admin.jobs import FailedJobAdmin
from django_retrykit.admin.overview import OverviewAdmin
from django_retrykit.models import FailedJob, Overview

admin.site.register(FailedJob, FailedJobAdmin)
admin.site.register(Overview, OverviewAdmin)

__all__ = ["FailedJobAdmin", "OverviewAdmin"]
