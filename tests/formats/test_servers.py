import json
from pathlib import Path

from celery_retrykit.stores.continuity import read_history
from celery_retrykit.tracking.continuity import continuity_of
from celery_retrykit.tracking.markers import markers_of


def test_the_history_of_the_servers_and_its_marker(make_site):
    sample = json.loads((Path(__file__).parent / "3/servers.json").read_text())
    with make_site() as site:
        runtime = site.runtime
        runtime.controls.store.write("servers", "history", 0, json.dumps(sample["history"]))
        runtime.redis.set(f"{runtime.prefix}:{sample['marker']['key']}", sample["marker"]["value"])
        history = read_history(runtime.controls)
        assert continuity_of(runtime)[:3] == (1789990000, 1789995000, 1789995000)
        assert continuity_of(runtime).broker_restarted == (1789994990, 1789995000)
        assert (history.held_before, history.doubt.decision, history.losses[0].server) == (
            1789995001,
            "send",
            "Redis",
        )
        assert markers_of(runtime)[0].read(history.token).count == history.count == 8
