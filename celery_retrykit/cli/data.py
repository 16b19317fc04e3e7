"""The commands on jobs' data: to take it elsewhere, to run it here, to encrypt it, and to erase it."""

import os
import pdb
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import chain, islice
from typing import Any

import click
from celery import Celery
from kombu.serialization import prepare_accept_content
from tqdm import tqdm

from celery_retrykit.cli.failed import argument_option, filter_options, where
from celery_retrykit.cli.output import (
    dry_run_option,
    environment_option,
    json_option,
    say,
    say_json,
    user,
)
from celery_retrykit.jobs.signatures import own_secret_names, parameters_of
from celery_retrykit.messages.envelope import UnopenedMessage, UnreadableMessage
from celery_retrykit.operations import activity, exports, replaying
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.exports import StoredJob
from celery_retrykit.operations.privacy import erasing, rotation
from celery_retrykit.operations.search import query as search
from celery_retrykit.policy.decision import Reason
from celery_retrykit.redaction import by_name
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.failures import RowFilter
from celery_retrykit.text import count_of

_yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


def _ask(question: str, yes: bool) -> None:
    try:
        is_wanted = yes or click.confirm(question, err=True)
    except click.Abort:
        is_wanted = False
    if not is_wanted:
        raise click.ClickException("Nothing was done. To go on with no question, pass --yes.")


@click.command()
@filter_options
@click.option("--reveal", is_flag=True, help="Leave secrets as they are. This is logged.")
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False), help="A file, in place of the standard output."
)
@click.option("--limit", type=click.IntRange(min=0), default=0, help="At most so many, the newest first.")
@click.pass_obj
def export(app: Celery, /, reveal: bool, output: str | None, limit: int, **filters: Any) -> None:
    """Write failed jobs as lines of JSON, for `replay --file` and `load_job`."""
    runtime = get_runtime(app)
    filters["ids"] = search.whole_ids(runtime, filters["ids"])
    rows = runtime.need_failures().find(where(runtime, filters))
    found = (row for row in rows if row.reason not in (Reason.ERASED, Reason.NEVER_RAN))
    if (first := next(found, None)) is None:
        raise click.ClickException("No job matches.")
    if reveal:
        activity.note(runtime, user(), "exported", "jobs with their secrets")
    left: Counter[str] = Counter()
    with ExitStack() as stack:
        try:
            file = (
                stack.enter_context(open(output, "w", opener=partial(os.open, mode=0o600)))
                if output
                else None
            )
        except OSError as error:
            raise click.ClickException(f"Cannot write {output}: {error.strerror}.") from None
        for row in islice(chain([first], found), limit or None):
            try:
                click.echo(exports.line_for(runtime, row, reveal), file)
            except UnreadableMessage as error:
                left[str(error)] += 1
    if left:
        raise click.ClickException(
            " ".join(f"{count_of(count)} left out. {why}" for why, count in left.items())
        )


@click.command()
@click.argument("id_", metavar="[ID]", required=False, type=str.strip)
@click.option("--file", "path", metavar="PATH", help="Take the job, or with no ID every job, from an export.")
@click.option("--pdb", "debug", is_flag=True, help="Stop in the debugger at the error.")
@click.option("--trust-pickle", is_flag=True, help="Open a pickle, which can run any code.")
@_yes_option
@click.pass_obj
def replay(
    app: Celery, /, id_: str | None, path: str | None, debug: bool, trust_pickle: bool, yes: bool
) -> None:
    """Run one attempt of a job in this process. It changes no row, and sends no next step."""
    runtime = get_runtime(app)
    if not (id_ or path):
        raise click.UsageError("Name a job by its id, or give --file.")
    jobs = exports.read(path, id_, trust_pickle) if path else [_stored(runtime, id_ or "", trust_pickle)]
    names = ", ".join(sorted({replaying.task_of(runtime, job).name for job in jobs}))
    if any(job.is_masked for job in jobs):
        say("Some values are masks, and the task gets those. `export --reveal` has the real ones.", err=True)
    _ask(f"Run {count_of(len(jobs))} of {names} here? Whatever its body does is really done.", yes)
    failures = sum(not _replay(runtime, job, debug) for job in jobs)
    if failures:
        raise click.ClickException(f"{count_of(failures)} raised.")


def _stored(runtime: Runtime, id_: str, trust_pickle: bool) -> StoredJob:
    found = list(runtime.need_failures().find(RowFilter(ids=search.whole_ids(runtime, [id_]))))
    if len(found) != 1 or found[0].reason == Reason.ERASED:
        several = f"Several jobs have that task id. Name one: {', '.join(row.job_id for row in found)}"
        raise RequeueError(
            several if found[1:] else "Its data has been erased." if found else f"No row has the id {id_!r}."
        )
    if found[0].reason == Reason.NEVER_RAN:
        raise RequeueError(
            "This step of a workflow never ran, so it has no arguments and cannot be replayed."
        )
    try:
        kind = runtime.codec.load(runtime.need_failures().message(found[0].job_id)).content_type
        is_accepted = kind in prepare_accept_content(runtime.app.conf.accept_content)
        return exports.stored_job(runtime, found[0], trust_pickle or is_accepted)
    except UnreadableMessage as error:
        raise RequeueError(
            f"{error}{' If you trust it, pass --trust-pickle.' if isinstance(error, UnopenedMessage) else ''}"
        ) from None


def _replay(runtime: Runtime, job: StoredJob, debug: bool) -> bool:
    named = by_name(parameters_of(replaying.task_of(runtime, job)), job.args, job.kwargs)
    redactor = (
        runtime.settings.redactor(own_secret_names(runtime, job.task_name)).learn(named).learn(job.headers)
    )
    replayed, name = replaying.replay(runtime, job), f"{job.task_name}[{job.task_id}]"
    if (error := replayed.error) is None:
        say(f"{name} returned {redactor.text(repr(replayed.result))}")
        return True
    say(f"{name} raised:\n{redactor.text(''.join(traceback.format_exception(error)))}")
    if debug:
        pdb.post_mortem(error.__traceback__)
    return False


@click.command()
@argument_option
@environment_option
@_yes_option
@dry_run_option
@json_option
@click.pass_obj
def erase(
    app: Celery,
    /,
    arguments: tuple[tuple[str, str], ...],
    any_environment: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove what is stored of the jobs that have these arguments. It shows a dry run first, and asks."""
    if len(named := dict(arguments)) != len(arguments) or not named:
        raise click.UsageError("Name the jobs with --arg NAME=VALUE, and each name once.")
    erased = erasing.erase(named, dry_run=True, any_environment=any_environment, app=app)
    if not as_json:
        say(
            "\n  ".join(
                [
                    f"{erased.words} would be erased.",
                    *(f"{n:,} of {task}" for task, n in erased.tasks.items()),
                    *erased.quotes,
                ]
            )
        )
    for caution in () if as_json else erased.cautions:
        say(caution, err=True)
    if not dry_run:
        _ask("Erase them, for good?", yes)
        erased = erasing.erase(named, by=user(), any_environment=any_environment, app=app)
    if as_json:
        say_json({"dry_run": dry_run, **asdict(erased), "cautions": erased.cautions})
    elif not dry_run:
        say(f"{erased.words} erased.")
    if erased.left:
        raise click.ClickException(erased.left)


@click.command("rotate-keys")
@dry_run_option
@json_option
@click.pass_obj
def rotate_keys(app: Celery, /, dry_run: bool, as_json: bool) -> None:
    """Encrypt all that is stored with the first of ENCRYPTION_KEYS. It can be interrupted, and run again."""
    runtime, counts = get_runtime(app), Counter[str]()
    try:
        for outcome in tqdm(
            rotation.rotate(runtime, user(), dry_run), unit=" jobs", delay=0.5, mininterval=1
        ):
            counts[outcome] += 1
    except KeyboardInterrupt:
        raise click.ClickException(
            f"Stopped after {count_of(counts[rotation.DONE])}. Run it again to go on."
        ) from None
    done, current = counts.pop(rotation.DONE, 0), counts.pop(rotation.CURRENT, 0)
    if as_json:
        say_json(
            {
                "dry_run": dry_run,
                "key": runtime.scope.keyring.id,
                "encrypted": done,
                "current": current,
                "left": counts,
            }
        )
    else:
        say(
            f"{count_of(done)} {'would be ' if dry_run else ''}{rotation.DONE}, and {current:,} {rotation.CURRENT}."
        )
    if counts:
        left = (f"{count_of(count)} left: {why}" for why, count in counts.most_common(10))
        raise click.ClickException("\n".join([*left, "Keep the old keys until that is mended."]))


COMMANDS = (export, replay, erase, rotate_keys)
