"""The records of chords, in each store."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from celery_retrykit.messages.canvas import STAMP, Stamp
from celery_retrykit.stores.chords import Chord, Part, UnreadableRecord
from celery_retrykit.stores.sealing import Keyring

NEW = Chord(group_id="g", task_name="body", task_id="b", due=5, idle_since=0)


@pytest.fixture(params=["redis", "sqlite", "postgresql", "mariadb"])
def store(request, make_site):
    with make_site(*(("redis", None) if request.param == "redis" else ("memory://", request.param))) as site:
        yield site.runtime.chords


def test_a_record_and_its_parts(store):
    assert (store.save(NEW), store.save(NEW)) == (True, False)
    first = store.get("g")
    assert (store.save(replace(first, sender="one")), store.save(replace(first, sender="two"))) == (
        True,
        False,
    )
    assert (store.get("g").sender, store.due(4), store.due(5)) == ("one", [], ["g"])

    store.put("g", {"a": "result"}, {"b": "error", "c": "error"})
    store.put("g", {"b": "mended"}, {"a": "late error", "c": "second error"})
    store.rewrite("g", "a", "result", "new")
    store.rewrite("g", "b", "error", "stale")
    assert (store.parts("g", True), store.parts("g", False)) == ({"a": "new", "b": "mended"}, {"c": "error"})
    assert (store.count("g"), store.has("g", "c"), store.has("g", "d")) == ((2, 1), True, False)

    store.delete(first)
    assert store.with_parts() == ["g"]
    store.delete(store.get("g"))
    assert (store.get("g"), store.count("g"), store.due(5), store.with_parts()) == (None, (0, 0), [], [])


def test_the_stored_formats():
    sample = json.loads((Path(__file__).parents[1] / "formats/3/chord.json").read_text())
    assert Chord.load(json.dumps(sample["record"])).members == 3
    assert Part.load(json.dumps(sample["part"]), Keyring()) == (0, "a", "application/json utf-8 Nw==", "", ())
    assert Stamp.of("g", {"options": {STAMP: sample["stamp"]}}) == ("g", 1790000000.0, 3, ["a", ["b", "c"]])
    with pytest.raises(UnreadableRecord, match="format 2"):
        Chord.load(json.dumps(sample["record"] | {"v": 2}))
