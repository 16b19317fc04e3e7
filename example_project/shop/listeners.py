import sys

from django.dispatch import receiver

from celery_retrykit import Alert, BreakerChange, RetryContext, RetryListener
from django_retrykit.signals import alert_raised


def say(text: str) -> None:
    print(f"  {text}", file=sys.__stdout__, flush=True)  # a worker sends sys.stdout to its log


class Narrator(RetryListener):
    """Tells the terminal what becomes of the first orders. The incident's 2,000 would drown it."""

    def on_retry(self, context: RetryContext) -> None:
        self._tell(context, f"attempt {context.attempt} failed, retry in {context.next_wait:.1f} s")

    def on_success(self, context: RetryContext) -> None:
        self._tell(context, f"succeeded at attempt {context.attempt}")

    def on_give_up(self, context: RetryContext) -> None:
        self._tell(context, f"gave up at attempt {context.attempt} ({context.reason})")

    def on_breaker_change(self, change: BreakerChange) -> None:
        say(f"the breaker for {change.key} is {change.new.replace('_', '-')}")

    def _tell(self, context: RetryContext, news: str) -> None:
        if (context.task_id or "").startswith("order-"):
            say(f"{context.task_id}: {news}")


@receiver(alert_raised)
def page_whoever_is_on_call(alert: Alert, **_: object) -> None:
    say(f"ALERT  {alert.title}")
