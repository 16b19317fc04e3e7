"""What a job is listed and found by: a preview of its arguments, its part, and its terms. None has a secret."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import islice
from typing import Any

from kombu.serialization import prepare_accept_content

from celery_retrykit.capture import host_in
from celery_retrykit.guards.gate import shown_key
from celery_retrykit.guards.keys import key_text, key_value
from celery_retrykit.jobs.outlining import outline_of
from celery_retrykit.jobs.signatures import (
    ANY_ARGUMENTS,
    own_secret_names,
    parameters_of,
    policy_named,
    signature_of,
)
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.canvas import chords_after
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.policy.guards import HEADER_LABEL, SHARED_BY_KEY
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.redaction import MASK, UNNAMED, Redactor, by_name
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.index import (
    INCOMPLETE,
    PART_LIMIT,
    About,
    facet,
    path_of,
    spellings,
    term_of,
    text_of,
    words_in,
)
from celery_retrykit.stores.sealing import Keyring
from celery_retrykit.text import one_line

#: At most this many values of a job are indexed, starting with the least deeply nested.
MOST_VALUES = 300
_MOST_LOOKED_AT = 3000
_LONGEST_VALUE = 1000
_MOST_WORDS = 30
#: The words that are indexed inside a job's text arguments, and how many characters are read for them.
_MOST_INNER_WORDS, _MOST_TEXT = 50, 20_000
_PREVIEW_ITEMS, _PREVIEW_TEXT = 6, 60


def describe(
    runtime: Runtime, envelope: Envelope, error: str = "", trusted: bool = False, row: Row | None = None
) -> About:
    """Make a job's preview, part and search terms. This never raises.

    `trusted` says that this process has decoded the message already. `row` has the task's parameters.
    """
    keyring = runtime.scope.keyring
    words = [
        spellings(facet("word", word), keyring)[0]
        for word in words_in(f"{envelope.task_name} {error[:2000]}")[:_MOST_WORDS]
    ]
    host = one_line(envelope.header().host or host_in(error), PART_LIMIT)
    try:
        args, kwargs, embed = envelope.payload(trusted or may_open(runtime, envelope))
        task = runtime.task_named(envelope.task_name)
        named = by_name((row and row.parameters) or (parameters_of(task) if task else []), args, kwargs)
        secret = [UNNAMED, *own_secret_names(runtime, envelope.task_name), *(row.redact if row else ())]
        redactor = runtime.settings.redactor(secret).learn(named)
        ahead = chords_after(envelope.headers.get("group"), embed)
        chords = (spellings(facet("chord", each.group_id), keyring)[0] for each in ahead)
        return About(
            preview=json.dumps(_shortened(named, redactor, 3)),
            part=_label(runtime, envelope, redactor, args, kwargs) or host,
            terms=tuple(dict.fromkeys([*terms_of(named, redactor, keyring), *words, *chords])),
            outline=_outline(runtime, envelope, kwargs, embed),
        )
    except Exception as problem:
        if not isinstance(problem, UnreadableMessage):
            warn_rarely("Cannot read a job's arguments, so no search finds it by them", problem)
        return About(part=host, terms=(INCOMPLETE, *words))


def _outline(runtime: Runtime, envelope: Envelope, kwargs: dict[str, Any], embed: dict[str, Any]) -> str:
    try:
        outline = outline_of(envelope, kwargs, embed, runtime.scope.environment)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as problem:
        warn_rarely("Cannot read a job's workflow, so its page does not draw it", problem)
        return ""
    return outline.dump() if outline else ""


def may_open(runtime: Runtime, envelope: Envelope) -> bool:
    """Whether this process may decode the message. A worker decodes whatever it accepts from the broker."""
    return runtime.is_worker and envelope.content_type in prepare_accept_content(
        runtime.app.conf.accept_content
    )


def preview_text(preview: str | None, redactor: Redactor, limit: int = 160) -> str:
    """Such as `order_id=4711, token='********'`. It is masked again, for names that have become secret since."""
    if not (preview or "{").startswith("{"):
        return redactor.text(preview or "")  # it could not be decrypted
    named = json.loads(preview or "{}")
    named = redactor.learn(named).value(named)
    text = ", ".join(f"{name}={value!r}" for name, value in named.items())
    return one_line(text if len(text) <= limit else f"{text[: limit - 3]}...", 4 * limit)


def key_sources(policy: RetryPolicy) -> list[Any]:
    """Its label and then its guards' keys. Each is an argument's name, a header's, or a function."""
    specs = (getattr(policy, kind) for kind in SHARED_BY_KEY)
    return [key for key in (policy.label, *(spec.key for spec in specs if spec)) if key]


def keys_of(
    runtime: Runtime, policy: RetryPolicy, envelope: Envelope, args: list[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[object, str]]:
    """The policy's label and then its guards' keys, each with the text that it has for this job."""
    task = runtime.task_named(envelope.task_name)
    for key in key_sources(policy):
        try:
            if isinstance(key, str) and key.startswith(HEADER_LABEL):
                key = key.removeprefix(HEADER_LABEL)
                value = envelope.headers.get(key)
            else:
                value = key_value(key, signature_of(task) if task else ANY_ARGUMENTS, args, kwargs)
            text = (key_text(value) or "").strip()
        except Exception as error:
            warn_rarely("Cannot find a job's label; its guard's key or its error's host stands in", error)
            continue
        if text:
            yield key, text


def pause_keys(
    runtime: Runtime, policy: RetryPolicy | None, envelope: Envelope, args: list[Any], kwargs: dict[str, Any]
) -> set[str]:
    """Its label and its guards' keys or, with none of those, its arguments. Any argument counts as `name=value`."""
    task = runtime.task_named(envelope.task_name)
    named = by_name(parameters_of(task) if task else [], args, kwargs)
    values = {name: text_of(value) for name, value in named.items() if not isinstance(value, dict | list)}
    own = {text for _, text in keys_of(runtime, policy, envelope, args, kwargs)} if policy else set()
    return (own or set(values.values())) | {f"{name}={text}" for name, text in values.items()}


def label_of(runtime: Runtime, envelope: Envelope) -> str:
    """The job's label, or else a guard's key. It is not masked, so it must not be shown to people.

    It is empty if the job has neither, or if this process cannot open the message.
    """
    with suppress(UnreadableMessage):
        if policy := policy_named(runtime, envelope.task_name):
            args, kwargs, _ = envelope.payload(may_open(runtime, envelope))
            return next((text for _, text in keys_of(runtime, policy, envelope, args, kwargs)), "")
    return ""


def _label(
    runtime: Runtime, envelope: Envelope, redactor: Redactor, args: list[Any], kwargs: dict[str, Any]
) -> str | None:
    policy = policy_named(runtime, envelope.task_name)
    keys = keys_of(runtime, policy, envelope, args, kwargs) if policy else ()
    return next((shown_key(text, key, redactor.text, redactor) for key, text in keys), None)


def _members(value: Any) -> Mapping[Any, Any] | None:
    """The named values inside a mapping, or inside an object that a pickle or a custom serializer has made."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, str | int | float | Enum | type):
        return None
    fields = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    return {name: getattr(value, name, None) for name in fields if not name.startswith("_")} or None


def values_in(
    named: Mapping[str, Any], is_secret: Callable[[object], bool], most: float
) -> Iterator[tuple[str, Any] | None]:
    """Yield each value with its path, the least deeply nested first. A None means that some values are left out."""
    pending: deque[tuple[tuple[object, ...], Any]] = deque([((), named)])
    seen: set[int] = set()
    while pending:
        path, value = pending.popleft()
        members = _members(value)
        if members is None and not isinstance(value, list | tuple | set | frozenset):
            yield path_of(path), value
        elif id(value) not in seen:
            seen.add(id(value))
            is_pair = (
                isinstance(value, list | tuple)
                and len(value) == 2
                and isinstance(value[0], str)
                and is_secret(value[0][:40])
            )
            items = (
                []
                if is_pair
                else members.items()
                if members is not None
                else [(None, item) for item in value]
            )
            kept = [
                (path if name is None else (*path, name), item)
                for name, item in items
                if name is None or not is_secret(name)
            ]
            # A secret value is left out by its own name. One that has more inside may hide others.
            hides = any(is_secret(n) and not _is_plain(i) for n, i in items if n is not None)
            if len(kept) > most or is_pair or hides:
                yield None
            pending += kept[: int(min(most, len(kept)))]
            most -= min(most, len(kept))


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float | bytes)


def terms_of(named: Mapping[str, Any], redactor: Redactor, keyring: Keyring) -> Iterator[str]:
    count, room, texts = 0, _MOST_TEXT, list[tuple[str, str]]()
    for found in values_in(named, redactor.is_secret, _MOST_LOOKED_AT):
        if found is None:
            yield INCOMPLETE
            continue
        path, text = found[0], text_of(found[1])
        has_room, is_short = len(text) <= room, len(text) <= _LONGEST_VALUE and count < MOST_VALUES
        shown = redactor.text(text) if has_room or is_short else MASK
        if has_room and isinstance(found[1], str | bytes) and not text.isalnum():
            room -= len(text)
            texts.append((path, shown))
        if not is_short or MASK in shown:
            yield INCOMPLETE
        elif text:
            count += 1
            yield spellings(term_of(text, path), keyring)[0]
    yield from (spellings(facet("word", word) + path, keyring)[0] for word, path in _telling_words(texts))


def _telling_words(texts: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """The words of these texts, each with its argument's path. Addresses and numbers tell most, so they come first."""
    paths: dict[str, str] = {}
    for path, text in texts:
        for word in words_in(text):
            if word != text.casefold():
                paths.setdefault(word, path)
    return sorted(paths.items(), key=lambda each: (each[0].isalpha(), len(each[0]) < 3))[:_MOST_INNER_WORDS]


def _shortened(value: Any, redactor: Redactor, depth: int) -> Any:
    if (members := _members(value)) is not None:
        if not depth:
            return "..."
        return {
            one_line(redactor.text(text_of(name)), _PREVIEW_TEXT): (
                MASK if redactor.is_secret(name) else _shortened(item, redactor, depth - 1)
            )
            for name, item in islice(members.items(), _PREVIEW_ITEMS)
        }
    if isinstance(value, list | tuple | set | frozenset):
        if not depth or redactor.is_secret_pair(value):
            return "..."
        return [_shortened(item, redactor, depth - 1) for item in islice(value, 3)] + (
            ["..."] if len(value) > 3 else []
        )
    with suppress(ValueError):  # an integer that is too long to print
        # A secret that is cut in two is no longer recognised, so a long text is left out whole.
        text = "..." if len(text := text_of(value)) > 10 * _LONGEST_VALUE else redactor.text(text)
        is_plain = (value is None or isinstance(value, int | float)) and text == text_of(value)
        return value if is_plain and len(text) <= _PREVIEW_TEXT else one_line(text, _PREVIEW_TEXT)
    return "..."
