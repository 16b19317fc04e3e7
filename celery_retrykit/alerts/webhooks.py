"""Alerts as JSON, of which Slack and Mattermost show the `text`. An address is a secret, and is never logged."""

import html
import json
import urllib.request
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from urllib.parse import urlsplit

from celery_retrykit.alerts import wording
from celery_retrykit.capture import digest
from celery_retrykit.outages.threads import Threads
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.alerts import Alert, Channel

TIMEOUT = 5.0
_threads = Threads("webhooks")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One would be followed with a GET and no body, and taken for a delivery."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def channels(runtime: Runtime) -> list[Channel]:
    return [
        Channel(f"the webhook at {urlsplit(url).hostname} ({digest(url)[:6]})", partial(_send, url))
        for url in dict.fromkeys(runtime.settings.ALERT_WEBHOOKS)
    ]


def _quoted(text: str) -> str:
    """As code, in which neither takes anything for a mention, a link or a format."""
    return "`" + html.escape(text, quote=False).replace("`", "'").replace("@", "@\u200b") + "`"


def _send(url: str, alerts: Sequence[Alert]) -> None:
    listed = [asdict(alert) for alert in wording.largest(alerts)]
    data = json.dumps({"text": wording.body(alerts, _quoted), "alerts": listed, "total": len(alerts)})
    request = urllib.request.Request(url, data.encode(), {"Content-Type": "application/json"})
    _threads.run(
        2 * TIMEOUT, lambda: urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT).close()
    )
