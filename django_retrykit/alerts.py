"""Announcing incidents. Whichever dispatcher flips an incident's flag sends the alert, so it goes out once."""

from collections.abc import Callable

from django.core.mail import mail_admins
from django.db.models import Exists, OuterRef, Q

from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import one_line
from django_retrykit import signals
from django_retrykit.models import FailedJob, Incident

_EVERY = 3.0
_MOST_AT_ONCE = 20


def announce(alias: str, by_mail: bool) -> float:
    """The dispatcher's duty."""
    _flip(alias, "is_open", _signal)
    if by_mail:
        try:
            _flip(alias, "is_mailed", _mail)
        except OSError as error:
            warn_rarely("Cannot mail an alert; it will be tried again", error)
    return _EVERY


def _flip(alias: str, flag: str, send: Callable[[Incident, bool], None]) -> None:
    incidents = Incident.objects.using(alias)
    jobs = FailedJob.objects.filter(fingerprint=OuterRef("fingerprint"))
    failed, requeued = (Exists(jobs.filter(status=status)) for status in (Status.FAILED, Status.REQUEUED))
    opening, clearing = Q(failed, **{flag: False}), Q(~failed, ~requeued, **{flag: True})
    for incident in incidents.filter(opening | clearing)[:_MOST_AT_ONCE]:
        was = getattr(incident, flag)
        this = incidents.filter(pk=incident.pk)
        if this.filter(**{flag: was}).update(**{flag: not was}, was_cleared=incident.was_cleared or was):
            try:
                send(incident, not was)
            except Exception:
                this.update(**{flag: was})
                raise


def _signal(incident: Incident, opened: bool) -> None:
    logger.warning("%s", _subject(incident, opened))
    if opened:
        signals.incident_opened.send_robust(Incident, incident=incident, returned=incident.was_cleared)
    else:
        signals.incident_cleared.send_robust(Incident, incident=incident)


def _mail(incident: Incident, opened: bool) -> None:
    jobs = FailedJob.objects.filter(fingerprint=incident.fingerprint, status=Status.FAILED)
    lines = [
        f"Task: {incident.task_name}",
        f"Error: {incident.exception_type}: {incident.exception_message}",
        f"Failed jobs now: {jobs.count():,}",
        f"Fingerprint: {incident.fingerprint}",
    ]
    mail_admins(_subject(incident, opened), "\n".join(lines))


def _subject(incident: Incident, opened: bool) -> str:
    news = "cleared" if not opened else "is back" if incident.was_cleared else "opened"
    return one_line(f"Incident {news}: {incident.task_name}, {incident.exception_type}", 200)
