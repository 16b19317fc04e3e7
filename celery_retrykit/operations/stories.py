"""A tracked job's story, in words."""

from celery_retrykit.jobs.updates import Event

_WORDS = {
    "started": "Attempt {attempt} began on {detail}",
    "copy": (
        "The copy in the queue {detail} reached a worker. Other queues may have copies too, "
        "and the state that is shown is of only one of them"
    ),
    "retry": "The attempt failed with {detail}, and is to be retried",
    "snooze": "Snoozed",
    "scheduled": "Parked until its time",
    "unsent": "Kept until the broker can take it",
    "outage": "Put off, since a server that it needs was down",
    "guard": "Held by a guard",
    "pause": "Held by a pause",
    "order": "Held until the earlier jobs of its key have ended",
    "put_back": "Lost from where it was waiting, and put back",
    "sent_again": "Lost by the broker, and sent again",
    "turned_up": "Turned up after it was taken for lost",
    "failed": "Gave up, and got a row",
}


def in_words(event: Event) -> str:
    if words := _WORDS.get(event.what):
        return words.format(attempt=event.attempt, detail=event.detail)
    return event.what.replace("_", " ").capitalize()
