"""A job's history, as its page tells it."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from celery_retrykit.jobs.rows import LATE_END
from celery_retrykit.policy.durations import in_words
from celery_retrykit.redaction import MASK, Redactor

_TITLES = {
    "attempt": "Attempt {number} failed",
    "gave_up": "Gave up: {reason}",
    "recover_failed": "recover() failed too",
    "renamed": "Given a new task id, because {old_task_id} was revoked",
    "not_sent": "Could not be sent",
    "revealed": "Secrets revealed",
    "edited": "Arguments edited",
    "cancelled": "Cancelled",
    "revoked": "The run was revoked",
    "run_now": "Made due",
    "resolved": "Succeeded",
    "stopped": "Stopped before it could run",
    LATE_END: "The run that was under way {outcome}",
}
_ADDITIONS = {"queue": "to the queue", "by": "by"}


def entries(history: list[dict[str, Any]], redactor: Redactor) -> Iterator[dict[str, Any]]:
    last_number, last_error = 0, None
    runs = [event for event in history if event["event"] != "run_now"]
    following = {id(event): after for event, after in zip(runs, [*runs[1:], None], strict=False)}
    for event in history:
        name, number = event["event"], event.get("number", 0)
        if number > last_number + 1:
            yield {"kind": "gap", "title": f"{number - last_number - 1:,} more attempts, which are not kept"}
        error = event.get("error_type"), event.get("message", "")
        if name == "gave_up" and error == last_error:
            error = None, ""
        if name != "run_now":
            last_number, last_error = number, error
        words = {
            "number": number,
            "old_task_id": "",
            **event,
            "reason": event.get("reason", "").replace("_", " "),
        }
        words["outcome"] = {"resolved": "succeeded"}.get(words.get("outcome", ""), words.get("outcome"))
        title = _TITLES[name].format_map(words) if name in _TITLES else name.replace("_", " ").capitalize()
        title += "".join(f" {word} {event[key]}" for key, word in _ADDITIONS.items() if event.get(key))
        yield {
            "kind": name,
            "title": title + ", while a run was under way" * bool(event.get("under_way")),
            "batch": event.get("batch"),
            "at": datetime.fromisoformat(event["at"]),
            "error_type": error[0],
            "message": redactor.text(error[1]),
            "changes": list(_changes(event, redactor)),
            "wait": _wait(event, following.get(id(event))),
        }


def _changes(event: dict[str, Any], redactor: Redactor) -> Iterator[str]:
    for name in event.get("changed", ()):
        if name not in event.get("values", {}):
            yield name
            continue
        old, new = (
            text and (MASK if redactor.is_secret(name) else redactor.text(text))
            for text in event["values"][name]
        )
        yield f"{name}: {old or '(not given)'} \u2192 {new or '(removed)'}"


def _wait(event: dict[str, Any], following: dict[str, Any] | None) -> str | None:
    if (planned := event.get("wait")) is None:
        return None
    if following is None:
        return f"A wait of {in_words(planned)} began"
    # No wait is longer than the time to the next entry, which is all that an earlier release has kept.
    gap = (datetime.fromisoformat(following["at"]) - datetime.fromisoformat(event["at"])).total_seconds()
    waited = event.get("waited", planned if gap > planned - 1 or gap < 0 else gap)
    return f"Waited {in_words(waited)}" + f" ({in_words(planned)} was planned)" * (
        in_words(waited) != in_words(planned)
    )
