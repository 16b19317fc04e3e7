"""The commands that say what the settings and the servers make of each task: `doctor` and `policies`."""

from collections import Counter, defaultdict
from dataclasses import asdict, replace

import click
from celery import Celery

from celery_retrykit.cli.console import how_to_reach
from celery_retrykit.cli.output import json_option, say, say_json, say_table
from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.diagnosis.coverage import Coverage, coverage
from celery_retrykit.diagnosis.doctor import Finding, examine
from celery_retrykit.runtime import get_runtime
from celery_retrykit.text import count_of
from celery_retrykit.worker import patches

#: Without --verbose, so many groups of tasks are shown, and so many names in each.
_GROUPS, _NAMES = 4, 2
_IN_TOTALS = {"protected": "protected", "policy": "with a policy", "not covered": "not covered"}


@click.command()
@json_option
@click.pass_obj
def policies(app: Celery, as_json: bool) -> None:
    """Say which policy each task has."""
    tasks = _policies(coverage(app))
    if as_json:
        say_json(tasks)
    elif tasks:
        say_table(("TASK", "POLICY", "RETRIES"), (list(task.values()) for task in tasks))
    else:
        say("No task has a policy. `doctor --verbose` lists every task.")


@click.command()
@click.option("--verbose", "-v", is_flag=True, help="Name every task, and what retrykit changes in a worker.")
@json_option
@click.pass_obj
def doctor(app: Celery, verbose: bool, as_json: bool) -> None:
    """Say what could lose or duplicate a job here. Exits with 1 on a danger."""
    findings = sorted(examine(app), key=lambda finding: finding.level != "danger")
    tasks = None if problems(app) else coverage(app)
    changes, console = ([], "") if tasks is None else (_patches(app), how_to_reach(get_runtime(app)))
    if as_json:
        about_tasks = {"tasks": _policies(tasks or []), "coverage": _covers(tasks or []), "console": console}
        say_json(about_tasks | {"patches": changes, "findings": [asdict(finding) for finding in findings]})
    else:
        say(_verdict(findings, tasks or []))
        for finding in findings:
            say(f"\n{finding.level.upper()}: {finding.problem}\n  Fix: {finding.fix}")
        if tasks is not None:
            _say_tasks(tasks, verbose)
            _say_the_rest(changes, console, verbose)
    if any(finding.level == "danger" for finding in findings):
        raise click.ClickException("This deployment can lose jobs, or leave them stuck.")


def _verdict(findings: list[Finding], tasks: list[Coverage]) -> str:
    levels = Counter(finding.level for finding in findings)
    found = " and ".join(count_of(count, level) for level, count in levels.items())
    if levels["danger"]:
        return f"Not safe: {found}. Jobs can be lost, or be left stuck."
    bare = sum(task.cover == "not covered" for task in tasks)
    verdict = f"Nothing was found that could lose a job{' of a covered task' if bare else ''}."
    verdict += f" Not covered: {count_of(bare, 'task')}, whose jobs can be lost." if bare else ""
    return verdict + (f" See the {found} below." if found else "")


def _say_tasks(tasks: list[Coverage], verbose: bool) -> None:
    covers = Counter(task.cover for task in tasks)
    totals = ", ".join(f"{covers[cover]:,} {words}" for cover, words in _IN_TOTALS.items() if covers[cover])
    say(f"\n{count_of(len(tasks), 'task')}: {totals}." if tasks else "\nNo task is registered.")
    groups = _grouped(tasks)
    for task, names in groups if verbose else groups[:_GROUPS]:
        shown = names if verbose else names[:_NAMES]
        more = f" and {len(names) - len(shown):,} more" if names != shown else ""
        kind = f"{task.cover.capitalize()} {task.policy_name}".rstrip()
        say(f"{kind}: {', '.join(shown)}{more}\n  A failure: {task.on_failure}.\n  A crash: {task.on_crash}.")
        if task.note:
            say(f"  {task.note}")
    if not verbose and (others := sum(len(names) for _, names in groups[_GROUPS:])):
        say(f"Not shown: {count_of(others, 'task')} in {count_of(len(groups) - _GROUPS, 'other group')}.")


def _grouped(tasks: list[Coverage]) -> list[tuple[Coverage, list[str]]]:
    """The tasks that behave alike. Those that are not covered come first, and then the largest groups."""
    names: defaultdict[Coverage, list[str]] = defaultdict(list)
    for task in tasks:
        names[replace(task, task="", policy=None)].append(task.task)
    return sorted(names.items(), key=lambda group: (group[0].cover != "not covered", -len(group[1])))


def _say_the_rest(changes: list[dict[str, str]], console: str, verbose: bool) -> None:
    say(f"\n{console}")
    if not verbose:
        say("`retrykit doctor --verbose` names every task, and what retrykit changes in a worker.")
        return
    say("\nWhat retrykit changes in a worker:")
    for change in changes:
        say(f"  {change['name']} ({change['state']}): {change['reason']}.")


def _policies(tasks: list[Coverage]) -> list[dict[str, str]]:
    return [{"task": t.task, "policy": t.policy_name, "description": t.on_failure} for t in tasks if t.policy]


def _covers(tasks: list[Coverage]) -> list[dict[str, str]]:
    fields = ("task", "cover", "on_failure", "on_crash", "note")
    return [{name: getattr(task, name) for name in fields} for task in tasks]


def _patches(app: Celery) -> list[dict[str, str]]:
    runtime = get_runtime(app)
    states = dict.fromkeys(patches.relevant(runtime), "off") | dict.fromkeys(patches.active(runtime), "on")
    return [
        {"name": patch.name, "state": states.get(patch, "not needed"), "reason": patch.reason}
        for patch in patches.PATCHES
    ]


COMMANDS = (policies, doctor)
