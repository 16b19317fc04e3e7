"""The admin pages."""

from django.apps import apps
from django.contrib import admin

from django_retrykit.admin.jobs import FailedJobAdmin
from django_retrykit.admin.overview import OverviewAdmin
from django_retrykit.models import FailedJob, Overview

if apps.is_installed("django.contrib.admin"):  # the `console` command needs no admin
    admin.site.register(FailedJob, FailedJobAdmin)
    admin.site.register(Overview, OverviewAdmin)

__all__ = ["FailedJobAdmin", "OverviewAdmin"]
