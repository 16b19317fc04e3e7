"""Equal keys have one text, and different keys have two."""

import inspect
import json
import pickle
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from celery_retrykit.guards.keys import arguments_text, key_text

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


@dataclass
class Basket:
    items: object

    def __str__(self):
        return "a basket"


def text(value):
    return arguments_text(inspect.signature(lambda value: None), (value,), {})


# 0 and 8 fall in the same slot of a small set, so its order depends on which came first.
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({1: "a", "b": 2}, {"b": 2, 1: "a"}),
        (NOON, NOON.replace(tzinfo=ZoneInfo("UTC"))),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2)))),
        ({0, 8}, {8, 0}),
        (Basket({0, 8}), Basket({8, 0})),
        (re.compile("a"), re.compile("a")),
    ],
)
def test_equal_arguments(first, second):
    assert text(first) == text(second)


def test_different_arguments():
    loop = Basket(None)
    loop.items = loop
    values = [1, "1", Basket(1), Basket(2), NOON, NOON.replace(tzinfo=None), {1}, {2}, loop, len, max]
    assert len(set(map(text, values))) == len(values)


def test_a_named_key():
    assert key_text({0, 8}) == key_text({8, 0})
    assert key_text({1: "a", "b": NOON}) == '{"1": "a", "b": "2026-01-01 12:00:00+00:00"}'


def test_usual_arguments_have_the_text_that_version_0_2_gave_them():
    value = {"b": [1, 2.5, None, "é"], "a": (UUID(int=1), Decimal("1.10"), NOON, NOON.date(), b"x")}
    old = json.dumps({"value": value}, sort_keys=True, default=lambda each: pickle.dumps(each, 4).hex())
    assert text(value) == old
