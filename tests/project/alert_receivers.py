"""A record of the alerts that a worker sends."""

from django_retrykit.signals import incident_cleared, incident_opened
from tests.support import ledger


def note(signal, incident, **details):
    news = "cleared" if signal is incident_cleared else "returned" if details["returned"] else "opened"
    ledger.write(f"{incident.queue}.alerts", news=news, message=incident.exception_message)


incident_opened.connect(note)
incident_cleared.connect(note)
