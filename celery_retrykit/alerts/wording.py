"""One message for any number of alerts."""

from collections.abc import Callable, Sequence

from celery_retrykit.stores.alerts import Alert
from celery_retrykit.text import count_of

MOST_LISTED = 15


def subject(alerts: Sequence[Alert]) -> str:
    if len(alerts) == 1:
        return alerts[0].title
    return (
        count_of(len(alerts), "all-clear" if alerts[0].news == "cleared" else "alert")
        + f": {largest(alerts)[0].title}, and more"
    )


def largest(alerts: Sequence[Alert]) -> list[Alert]:
    return sorted(alerts, key=lambda alert: -alert.count)[:MOST_LISTED]


def body(alerts: Sequence[Alert], quote: Callable[[str], str] = str) -> str:
    """`quote` is given each text that comes from a job."""
    blocks = []
    for alert in largest(alerts):
        lines = [quote(alert.title), alert.detail and quote(alert.detail)]
        if alert.news != "cleared" and alert.kind != "missed":
            lines.append(f"{'Failed jobs' if alert.kind == 'incident' else 'Jobs'} now: {alert.count:,}")
        lines += [f"Fingerprint: {alert.ref}" * (alert.kind == "incident"), alert.link or ""]
        blocks.append("\n".join(filter(None, lines)))
    rest = len(alerts) - len(blocks)
    return "\n\n".join(blocks + [f"And {rest:,} more."] * bool(rest))
