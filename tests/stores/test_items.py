"""The progress of a map's items, in Redis and in the database."""

import json
from pathlib import Path

import pytest

from celery_retrykit.execution.items import End
from django_retrykit.models import TaskRecord

SAMPLES = Path(__file__).parents[1] / "formats/1"


@pytest.mark.parametrize("database", [None, "sqlite", "postgresql", "mariadb"])
@pytest.mark.slow
def test_the_first_to_add_wins(make_site, database):
    with make_site("memory://" if database else "redis", database) as site:
        store = site.runtime.items
        assert [store.add("a", "0.begun", text) for text in ("first", "second")] == ["first", "first"]
        for chunk, text in (("a", "old"), ("a", "né"), ("ab", "other")):
            store.put(chunk, "0.end", text)
        assert store.read("a") == {"0.begun": "first", "0.end": "né"}
        store.expire("a", 0)
        if database:
            site.runtime.database.duties()["expired items of maps"]()
        assert (store.read("a"), store.read("ab")) == ({}, {"0.end": "other"})


def test_the_sample_opens(local):
    TaskRecord.objects.create(id="items:a:0.end", changed=0, data=(SAMPLES / "item_record.json").read_text())
    text = local.runtime.items.read("a")["0.end"]
    assert json.loads(text) == json.loads((SAMPLES / "item_end.json").read_text())
    end = End.load(local.runtime, text)
    assert (local.runtime.codec.load_result(end.result), end.error) == ([1, 2], ("builtins.OSError", "boom"))
