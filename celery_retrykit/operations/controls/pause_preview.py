"""What a pause would hold and replace, as far as the tasks and their latest jobs show that."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import chain, islice

from celery import Task

from celery_retrykit.execution.cover import cover_of, is_protected
from celery_retrykit.jobs.describing import key_sources
from celery_retrykit.jobs.signatures import is_celerys_own, signature_of
from celery_retrykit.operations.controls.fields import in_words_replaced
from celery_retrykit.operations.search.found_jobs import FoundJob
from celery_retrykit.operations.search.jobs import JobSearch
from celery_retrykit.operations.search.query import asking
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.policy.errors import brief, suggest
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import Pause
from celery_retrykit.stores.index import text_of
from celery_retrykit.text import count_of

_SAMPLE, _MOST_NAMED = 200, 10


@dataclass
class Preview:
    facts: list[str] = field(default_factory=list)
    #: Why the pause may not be what the person means.
    warnings: list[str] = field(default_factory=list)


def of(runtime: Runtime, pause: Pause) -> Preview:
    """It is empty for a plain pause of one task. The caller has imported the tasks that a worker would."""
    preview, old = Preview(), runtime.need_controls().get(Pause, pause.id)
    if old and old.is_on:
        preview.facts.append(in_words_replaced(old))
    tasks = {name: task for name, task in runtime.app.tasks.items() if not is_celerys_own(task)}
    if not (named := {name: tasks[name] for name in sorted(tasks) if pause.names(name)}):
        advice = suggest(pause.pattern, tasks) if tasks else ""
        no_task = f"No task here matches {brief(pause.pattern)}, so this may hold nothing. {advice}"
        preview.warnings.append(no_task.strip()[:1000])
        return preview
    if list(named) != [pause.pattern]:
        preview.facts.append(f"It matches {count_of(len(named), 'task')}: {_some(list(named))}.")
    if bare := [name for name, task in named.items() if not is_protected(task)]:
        preview.warnings.append(
            f"These go on running, since retrykit does not cover them (see PROTECT): {_some(bare)}."
        )
    if pause.key and (warning := _unknown_argument(pause.key, list(named.values()))):
        preview.warnings.append(warning)
    elif pause.key and runtime.failures:
        with unless_down("Cannot see which jobs a pause's key matches"):
            _try_the_key(runtime, pause.pattern, pause.key, preview)
    return preview


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if len(names) > _MOST_NAMED else "")


def _unknown_argument(key: str, tasks: list[Task]) -> str | None:
    name, is_named, _ = key.partition("=")
    known = [each for task in tasks for each in signature_of(task).parameters.values()]
    if not is_named or any(each.name == name or each.kind == each.VAR_KEYWORD for each in known):
        return None
    advice = suggest(name, [each.name for each in known])
    return f"No such task takes {brief(name)}, so this may hold nothing. {advice}".strip()


def _try_the_key(runtime: Runtime, pattern: str, key: str, preview: Preview) -> None:
    matches, others = Counter[str](), dict[str, str]()
    for job in _sample(runtime, pattern, key):
        keys = _keys_of(runtime, job)
        matches.update([keys[key]] if key in keys else [])
        others |= {each.casefold(): each for each in keys}
    ways = ", ".join(f"{count:,} by {way}" for way, count in matches.most_common(_MOST_NAMED))
    if len(matches) > 1:
        preview.warnings.append(
            f"{brief(key)} matches recent jobs in several ways: {ways}. To hold only one, write NAME={key}."
        )
    elif matches:
        preview.facts.append(f"Among recent jobs, {brief(key)} matches {ways}.")
    else:
        folded = key.casefold()
        alike = [folded] * (folded in others) or [each for each in others if each.partition("=")[2] == folded]
        near = [others[each] for each in alike or get_close_matches(folded, others, 1, 0.8)]
        advice = "".join(f" Did you mean {brief(each)}?" for each in near[:1])
        preview.warnings.append(f"No recent job has the key {brief(key)}, so this may hold nothing.{advice}")


def _sample(runtime: Runtime, pattern: str, key: str) -> Iterator[FoundJob]:
    """The latest jobs that have the key's value in any argument and letter case, and some others."""
    value = asking(runtime).value(key.partition("=")[2] or key)
    searches = [JobSearch(runtime, pattern, arguments=(value,))]
    searches += [JobSearch(runtime, pattern, state) for state in ("failed", "waiting", "held")]
    found = chain.from_iterable(islice(search.jobs(), _SAMPLE) for search in searches)
    return iter({job.identity: job for job in found}.values())


def _keys_of(runtime: Runtime, job: FoundJob) -> dict[str, str]:
    """The keys that would hold the job, as far as its masked preview and its part show them, and where each is from."""
    values = {}
    with suppress(ValueError):  # it could not be decrypted
        named = job.redactor.value(json.loads(job.about.preview or "{}"))
        values = {name: text_of(value) for name, value in named.items() if not isinstance(value, dict | list)}
    task = runtime.task_named(job.task_name)
    sources = key_sources(cover_of(task).policy) if task and is_protected(task) else []
    bare = {text: name for name, text in values.items() if name in sources or not sources}
    label = {job.redactor.text(job.about.part): "their label"} if sources and job.about.part else {}
    return label | bare | {f"{name}={text}": name for name, text in values.items()}
