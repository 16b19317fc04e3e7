"""Named policies, and which task has which."""

from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from celery_retrykit.policy.backoff import Backoff, kind_of, to_backoff
from celery_retrykit.policy.errors import PolicyError, blame, brief, suggest
from celery_retrykit.policy.guards import as_ordered_fields, as_rate_fields
from celery_retrykit.policy.model import Model, keywords
from celery_retrykit.policy.retry_policy import WORKER_ONLY, RetryPolicy

#: A policy's name, its fields, or the policy itself.
PolicyLike = str | Mapping[str, Any] | RetryPolicy

#: By the name of a policy or of a task, the fields that are changed.
Overrides = Mapping[str, Mapping[str, Any]]

DEFAULT = "default"


class Registry:
    """Builds policies from the POLICIES and TASKS settings. What it returns has its paths loaded."""

    def __init__(
        self, policies: Mapping[str, Any], tasks: Mapping[str, PolicyLike], overrides: Overrides | None = None
    ) -> None:
        self.policies = {DEFAULT: {}, **policies}
        self.tasks, self.overrides = tasks, overrides or {}
        self._live: Registry | None = None
        self._named: dict[str, RetryPolicy] = {}
        self._for_senders: dict[str, tuple[object, RetryPolicy]] = {}
        self._by_task: dict[str, tuple[object, RetryPolicy]] = {}

    def under(self, overrides: Overrides) -> "Registry":
        if self._live is None or self._live.overrides != overrides:
            self._live = Registry(self.policies, self.tasks, overrides)
        return self._live

    def named(self, name: str) -> RetryPolicy:
        if name not in self._named:
            self._named[name] = self._build(name, inline=False)
        return self._named[name]

    def resolve(self, policy: PolicyLike) -> RetryPolicy:
        return self.named(policy) if isinstance(policy, str) else self._build(policy, inline=False)

    def resolve_inline(self, policy: PolicyLike) -> RetryPolicy:
        """As `resolve`, but worker-only fields are not inherited from "default" unless it is named."""
        return self._build(policy, inline=True)

    def choice_for(self, task_name: str, own: PolicyLike | None) -> PolicyLike:
        """A task's policy as it was written."""
        if task_name in self.tasks:
            return self.tasks[task_name]
        if own is not None:
            return own
        globs = [glob for glob in self.tasks if fnmatchcase(task_name, glob)]
        return self.tasks[max(globs, key=len)] if globs else DEFAULT

    def for_task(self, task_name: str, own: PolicyLike | None) -> RetryPolicy:
        cached = self._by_task.get(task_name)
        if cached is None or cached[0] is not own:
            with blame(f"Task {task_name!r}"):
                choice = self.choice_for(task_name, own)
                if task_name in self.overrides and task_name not in self.policies:
                    choice = {"extends": None, **self._overridden(task_name, self._fields(choice, (), False))}
                cached = self._by_task[task_name] = own, self.resolve(choice)
        return cached[1]

    def for_sender(self, task_name: str, own: PolicyLike | None) -> RetryPolicy:
        """Only `unique` and `ordered`. A sender may be unable to import what the rest of the policy names."""
        cached = self._for_senders.get(task_name)
        if cached is None or cached[0] is not own:
            fields: dict[str, Any] = {}
            with suppress(PolicyError):  # no worker starts with such a policy
                fields = self._fields(self.choice_for(task_name, own), (), False)
            with blame(f"Task {task_name!r}"):
                policy = RetryPolicy(unique=fields.get("unique"), ordered=fields.get("ordered")).loaded()
            cached = self._for_senders[task_name] = own, policy
        return cached[1]

    def problems(self) -> list[PolicyError]:
        """What is wrong with the policies in settings."""
        found = []
        for owner, policy in [*(("", name) for name in self.policies), *self.tasks.items()]:
            try:
                with blame(f"TASKS[{owner!r}]"):
                    self.resolve(policy)
            except PolicyError as error:
                found.append(error)
        return found

    def _build(self, policy: PolicyLike, inline: bool) -> RetryPolicy:
        fields = self._fields(policy, (), inline)
        with blame(f"Policy {policy!r}" if isinstance(policy, str) else ""):
            return RetryPolicy(**fields).loaded()

    def _default_line(self) -> list[object]:
        """The default and the policies that it extends, which cannot extend it in turn."""
        line: list[object] = []
        name: object = DEFAULT
        while isinstance(name, str) and name not in line:
            line.append(name)
            policy = self.policies.get(name)
            name = policy.get("extends") if isinstance(policy, Mapping) else policy
        return line

    def _fields(self, policy: object, trail: tuple[str, ...], inline: bool) -> dict[str, Any]:
        """A policy's fields, merged over those of the policies that it extends."""
        if isinstance(policy, RetryPolicy):
            return policy.written()
        if isinstance(policy, str):
            name = policy.strip()
            if name in trail:
                raise PolicyError(f"a cycle: {' -> '.join((*trail, name))}. Remove one link.")
            if name not in self.policies:
                raise PolicyError(f"no policy is named {brief(name)}. {suggest(name, self.policies)}")
            with blame(f"Policy {name!r}"):
                return self._overridden(name, self._fields(self.policies[name], (*trail, name), inline))
        if not isinstance(policy, Mapping):
            raise PolicyError(
                f"{brief(policy)} is not a policy. Give a name, or a dict such as {{'max_attempts': 3}}."
            )
        own = keywords(policy)
        implied = "extends" not in own
        parent = own.pop("extends", DEFAULT)
        if parent is None or (implied and trail and trail[-1] in self._default_line()):
            return own
        with blame(key="extends"):
            inherited = self._fields(parent, trail, inline)
        if inline and implied:
            inherited = {key: value for key, value in inherited.items() if key not in WORKER_ONLY}
        return _over(inherited, own)

    def _overridden(self, name: str, fields: dict[str, Any]) -> dict[str, Any]:
        changes = self.overrides.get(name, {})
        if "backoff" in changes and "backoff" in fields:  # so that `30` and its dict take the same change
            fields = fields | {"backoff": to_backoff(fields["backoff"])}
        return _over(fields, changes)


def _over(inherited: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    return inherited | {key: _merged(key, inherited.get(key), value) for key, value in own.items()}


def _merged(key: str, inherited: object, own: object) -> object:
    if as_fields := {"rate": as_rate_fields, "ordered": as_ordered_fields}.get(key):
        inherited, own = as_fields(inherited), as_fields(own)
    if isinstance(inherited, Backoff):
        inherited = {"type": inherited.kind, **inherited.written()}
    elif isinstance(inherited, Model):
        inherited = inherited.written()
    if isinstance(inherited, Mapping) and own is True:
        return inherited
    if not (isinstance(inherited, Mapping) and isinstance(own, Mapping)):
        return own
    if key == "backoff" and "type" in own and kind_of(own) != kind_of(inherited):
        return own
    return {**inherited, **own}
