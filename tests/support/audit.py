"""What an audit or search package does: it listens to every model of the project."""

from contextlib import contextmanager

from django.db.models import signals

SIGNALS = (signals.pre_save, signals.post_save, signals.pre_delete, signals.post_delete)


@contextmanager
def listening():
    """Yields the names of retrykit's models of which a receiver has heard."""
    heard = []

    def receiver(sender, **_):
        if sender._meta.app_label == "django_retrykit":
            heard.append(sender.__name__)

    for signal in SIGNALS:
        signal.connect(receiver)
    try:
        yield heard
    finally:
        for signal in SIGNALS:
            signal.disconnect(receiver)
