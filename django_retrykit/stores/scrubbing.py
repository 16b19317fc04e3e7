"""Rewriting the texts that only Django keeps. Each function returns how many it has changed."""

from django.apps import apps

from celery_retrykit.stores.scrubbing import Scrub
from django_retrykit.models import Incident


def scrub_incidents(alias: str, scrub: Scrub) -> int:
    count = 0
    for incident in Incident.objects.using(alias).iterator():
        old = incident.exception_message
        incident.exception_message = "" if incident.pk in scrub.fingerprints else scrub.error(old)
        count += incident.exception_message != old
        if (incident.exception_message != old or scrub.is_for_all) and not scrub.is_dry:
            incident.save(update_fields=["exception_message"])
    return count


def scrub_admin_log(scrub: Scrub) -> int:
    """Its entries for rows, and those for what is no model, which only retrykit writes."""
    if not apps.is_installed("django.contrib.admin") or scrub.is_for_all:
        return 0
    log = apps.get_model("admin", "LogEntry").objects
    entries = log.filter(content_type__app_label="django_retrykit") | log.filter(content_type=None)
    count = 0
    for pk, old in entries.values_list("pk", "object_repr").iterator():
        if (new := scrub.title(old)) != old:
            count += scrub.is_dry or log.filter(pk=pk).update(object_repr=new[:200])
    return count
