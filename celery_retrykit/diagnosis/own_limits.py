"""Calls of `self.retry(max_retries=...)` in a task's source, which overrule the limit of its policy."""

import ast
import inspect
import textwrap
from functools import lru_cache

from celery import Task

from celery_retrykit.text import count_of


@lru_cache(maxsize=1024)
def own_limits(task: Task) -> tuple[str, ...]:
    """What each such call allows, in words. One in a function that the task calls is not found."""
    cls = task.__class__
    try:
        source = inspect.getsource(task.run if "__wrapped__" in vars(cls) else cls)
        nodes = ast.walk(ast.parse(textwrap.dedent(source)))
    except (OSError, TypeError, SyntaxError):
        return ()
    calls = (
        node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "retry"
    )
    limits = (each.value for call in calls for each in call.keywords if each.arg == "max_retries")
    return tuple(dict.fromkeys(filter(None, map(_in_words, limits))))


def _in_words(limit: ast.expr) -> str | None:
    match limit:
        case ast.Constant(value=None):  # leaves the limit as it is
            return None
        case ast.Constant(value=int(retries)):
            attempts = count_of(retries + 1, "attempt")
        case _:
            attempts = "that many retries"
    return f"where it calls retry(max_retries={ast.unparse(limit)}), the limit is {attempts} instead"
