"""The command on requeues that run as batches."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import click
from celery import Celery

from celery_retrykit.cli.output import (
    from_now,
    json_option,
    say,
    say_json,
    say_table,
    user,
    warn_of_obstacles,
)
from celery_retrykit.operations.requeue.batches import RequeueBatch
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.batches import Batch

_SHOWN = 50


def _summary(batch: Batch) -> dict[str, Any]:
    fields = {
        name: getattr(batch, name)
        for name in ("id", "status", "note", "title", "by", "rate", "sent", "total")
    }
    return fields | {"created_at": datetime.fromtimestamp(batch.created, UTC)}


@click.command()
@click.argument("batch_id", metavar="[ID]", required=False, type=str.strip)
@click.argument(
    "action", required=False, type=click.Choice(["pause", "resume", "cancel"], case_sensitive=False)
)
@json_option
@click.pass_obj
def batches(app: Celery, /, batch_id: str | None, action: str | None, as_json: bool) -> None:
    """List paced requeues; show the receipt of one; or pause, resume or cancel it."""
    runtime = get_runtime(app)
    if batch_id is None:
        found = [_summary(batch) for batch in runtime.batches.latest(_SHOWN)]
        if as_json:
            say_json(found)
        else:
            rows = (
                (
                    b["id"],
                    b["status"],
                    f"{b['sent']}/{b['total']}",
                    from_now(b["created_at"]),
                    b["note"] or b["title"],
                )
                for b in found
            )
            say_table(("ID", "STATUS", "SENT", "STARTED", "NOTE"), rows)
        return
    handle = RequeueBatch(runtime, batch_id)
    if action and not getattr(handle, action)(user()):
        raise click.ClickException(f"Cannot {action} a batch that is {handle.whereabouts()}.")
    if action == "resume" and not as_json:
        warn_of_obstacles(runtime)
    receipt = handle.receipt()
    facts = _summary(handle.load()) | asdict(receipt) | {"sent": receipt.sent}
    if as_json:
        say_json(facts)
    else:
        say("\n".join(f"{name}: {value}" for name, value in facts.items()))


COMMANDS = (batches,)
