"""What Django adds to alerts: links into the admin, mail to ADMINS, and signals."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync
from django.conf import settings as django_settings
from django.core.mail import mail_admins
from django.db.models import QuerySet
from django.dispatch import Signal
from django.urls import reverse

from celery_retrykit.alerts import wording
from celery_retrykit.operations.arguments import redactor_for
from celery_retrykit.runtime import get_runtime
from celery_retrykit.settings import Settings
from celery_retrykit.stores.alerts import Alert, Channel
from celery_retrykit.stores.failures import Status
from django_retrykit import signals
from django_retrykit.models import FailedJob, Incident

_PAGE = 500
_NEWS = {signals.incident_opened: ("opened", "returned"), signals.incident_cleared: ("cleared",)}


class Alerts:
    def __init__(self, alias: str, settings: Settings) -> None:
        self.alias, self.settings = alias, settings

    @property
    def _incidents(self) -> QuerySet[Incident]:
        return Incident.objects.using(self.alias)

    def channels(self) -> list[Channel]:
        """Each receiver is one, so that an alert is sent again to one that has raised, and to no other."""
        receivers: dict[str, dict[Signal, Any]] = {}
        for signal in (*_NEWS, signals.alert_raised):
            plain, asynchronous = signal._live_receivers(Incident)
            for receiver in (*plain, *asynchronous):
                named = receiver if hasattr(receiver, "__qualname__") else type(receiver)
                name = f"{named.__module__}.{named.__qualname__}"
                while signal in receivers.setdefault(name, {}):  # such as two lambdas
                    name += "'"
                receivers[name][signal] = async_to_sync(receiver) if receiver in asynchronous else receiver
        channels = [Channel(name, partial(self._signal, own), True) for name, own in receivers.items()]
        return channels + [Channel("ADMINS", _mail)] * self.settings.MAIL_ADMINS

    def link(self, kind: str, ref: str) -> str | None:
        page, arguments, query = {
            "incident": ("changelist", [], f"?fingerprint={ref}"),
            "breaker": ("breakers", [], ""),
            "batch": ("batch", [ref], ""),
            "data_loss": ("overview", [], ""),
            "held_back": ("overview", [], ""),
            "late": ("waiting", [], ""),
            "unread": ("queues", [], ""),
            "stalled": ("workers", [], ""),
            "stuck": ("workers", [], ""),
            "missed": ("overview", [], ""),
            "overrun": ("workers", [], ""),
        }[kind]
        hosts = (f"https://{host}" for host in django_settings.ALLOWED_HOSTS if host[:1] not in "*.")
        with suppress(Exception):  # this imports the project's URLs, and a worker's settings may have none
            path = reverse(f"admin:django_retrykit_failedjob_{page}", args=arguments)
            return f"{(self.settings.SITE_URL or next(hosts, '')).rstrip('/')}{path}{query}"
        return None

    def history_of(self, fingerprints: Sequence[str]) -> dict[str, tuple[bool, bool]]:
        pages = (fingerprints[start : start + _PAGE] for start in range(0, len(fingerprints), _PAGE))
        rows = (
            self._incidents.filter(pk__in=page).values_list("pk", "is_open", "was_cleared") for page in pages
        )
        return {pk: (is_open, was_cleared) for page in rows for pk, is_open, was_cleared in page}

    def mark(self, fingerprints: Sequence[str], is_open: bool) -> None:
        cleared = {} if is_open else {"was_cleared": True}
        self._incidents.filter(pk__in=fingerprints).update(is_open=is_open, **cleared)

    def _signal(self, receivers: dict[Signal, Any], alerts: Sequence[Alert]) -> None:
        (alert,) = alerts
        for signal, receiver in receivers.items():
            details: dict[str, Any] = {"count": alert.count, "link": alert.link}
            if signal is signals.alert_raised:
                receiver(signal=signal, sender=Incident, alert=alert, **details)
            elif alert.kind == "incident" and alert.news in _NEWS[signal]:
                incident = self._masked_incident(alert.ref)
                details |= {"returned": alert.news == "returned"} if signal is signals.incident_opened else {}
                receiver(signal=signal, sender=Incident, incident=incident, **details)

    def _masked_incident(self, fingerprint: str) -> Incident:
        """More names may be secret than when its message was stored."""
        incident = self._incidents.filter(pk=fingerprint).first() or Incident(fingerprint=fingerprint)
        rows = FailedJob.objects.using(self.alias).filter(status__in=list(Status), fingerprint=fingerprint)
        first = rows.defer("message", "traceback", "history").order_by("failed_at").first()
        redactor = redactor_for(get_runtime(), first) if first else self.settings.redactor()
        incident.exception_message = redactor.text(incident.exception_message)
        return incident


def _mail(alerts: Sequence[Alert]) -> None:
    mail_admins(wording.subject(alerts), wording.body(alerts))
