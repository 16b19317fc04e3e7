"""A job's history, as its page tells it."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from celery_retrykit.jobs.rows import LATE_END, NOT_CRASHED
from celery_retrykit.policy.decision import Reason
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
    NOT_CRASHED: "Its worker was alive after all, and ended the attempt",
    LATE_END: "The run that was under way {outcome}",
}
_TITLES_IF_LOST = {"gave_up": "Taken for lost", NOT_CRASHED: "It turned up, and went on"}
_OF_ITS_PROGRESS = {
    "afresh": ", to start afresh",
    "run": ", to run the interrupted step again",
    "skip": ", to skip the interrupted step",
}
_ADDITIONS = {"queue": "to the queue", "by": "by"}


def entries(history: list[dict[str, Any]], redactor: Redactor) -> Iterator[dict[str, Any]]:
    last_number, last_error, is_lost = 0, None, False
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
        is_lost = event.get("reason") == Reason.LOST if name == "gave_up" else is_lost
        title = _TITLES_IF_LOST.get(name, title) if is_lost else title
        title += "".join(f" {word} {event[key]}" for key, word in _ADDITIONS.items() if event.get(key))
        title += _OF_ITS_PROGRESS.get(event.get("progress", ""), "")
        yield {
            "kind": name,
            "title": title + (", while a run was under way" if event.get("under_way") else ""),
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
            text and (MASK if any(map(redactor.is_secret, name.split("."))) else redactor.text(text))
            for text in event["values"][name]
        )
        yield f"{name}: {old or '(not given)'} \u2192 {new or '(removed)'}"


def _wait(event: dict[str, Any], following: dict[str, Any] | None) -> str | None:
    if (planned := event.get("wait")) is None:
        return None
    if following is None:
        return f"A wait of {in_words(planned)} began"
    # Without "waited", the wait was about as planned, unless the next entry came sooner than that.
    gap = (datetime.fromisoformat(following["at"]) - datetime.fromisoformat(event["at"])).total_seconds()
    waited = event.get("waited", planned if gap > planned - 1 or gap < 0 else gap)
    return f"Waited {in_words(waited)}" + (
        f" ({in_words(planned)} was planned)" if in_words(waited) != in_words(planned) else ""
    )
