"""Rewriting the texts that only Django keeps."""

from django.apps import apps

from celery_retrykit.settings import get_settings
from celery_retrykit.stores.scrubbing import Scrub
from django_retrykit.models import Incident


def scrub_incidents(alias: str, scrub: Scrub) -> None:
    incidents, seal = Incident.objects.using(alias), get_settings().scope.keyring.seal
    for pk, old in list(incidents.values_list("pk", "exception_message")):
        new = "" if pk in scrub.fingerprints else scrub.error(old)
        if scrub.note("Incidents", [old], [new]):
            incidents.filter(pk=pk).update(exception_message=seal(new))


def scrub_admin_log(scrub: Scrub) -> None:
    """Scrub the admin log's entries about rows, and its entries with no model, which only retrykit writes."""
    if not apps.is_installed("django.contrib.admin") or scrub.is_for_all:
        return
    log = apps.get_model("admin", "LogEntry").objects
    entries = log.filter(content_type__app_label="django_retrykit") | log.filter(content_type=None)
    for pk, old in entries.values_list("pk", "object_repr").iterator():
        if scrub.note("The admin's log", [old], [new := scrub.title(old)]):
            log.filter(pk=pk).update(object_repr=new[:200])
