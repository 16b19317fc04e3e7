import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from celery_retrykit import force_breaker
from tests import tasks
from tests.support.needs import free_port


def test_metrics_add_up_over_children_that_come_and_go_and_the_worker_prunes(make_site, key):
    port = free_port()
    settings = {
        "METRICS": str(port),
        "POLICIES": {"x": {"breaker": {"name": "bank", "key": "k"}}},
        "RETENTION": "1s",
    }
    with make_site(retrykit=settings) as site:
        site.worker("--max-tasks-per-child", "3", concurrency=2).wait_for("Serving metrics")
        for number in range(4):
            site.ended(tasks.play.delay(f"{key}{number}", ["fail", "ok"]))
            force_breaker("bank", "open", number)
        site.job(tasks.play.delay(key, ["giveup"]).id).discard()
        tasks.play.delay(f"{key}parked", ["later:1h"])

        def scrape():
            text = (
                urllib.request.build_opener(urllib.request.ProxyHandler({}))
                .open(f"http://127.0.0.1:{port}")
                .read()
            )
            samples = [s for family in text_string_to_metric_families(text.decode()) for s in family.samples]
            return {
                (s.name.removeprefix("retrykit_"), *sorted(s.labels.values())): s.value
                for s in samples
                if s.value
            }

        expected = {
            ("attempts_total", "play", "succeeded"): 4,
            ("attempts_total", "failed", "play"): 6,
            ("retries_total", "play"): 5,
            ("give_ups_total", "gave_up", "play"): 1,
            ("successes_after_retry_total", "2", "play"): 4,
            ("waiting_jobs",): 1,
            ("breakers", "bank", "open"): 4,
        }
        site.until(lambda: scrape() == expected)
        site.until(lambda: site.rows() == [])
        site.until(lambda: sum(site.runtime.database.statistics.series(["retries"], 60, 1)["retries"]) == 5)


def test_a_folder_that_is_named_after_the_import(make_site, key):
    port = free_port()
    with make_site(retrykit={"METRICS": port}, include=["tests.late_metrics"]) as site:
        site.worker().wait_for("Serving metrics")
        site.ended(tasks.play.delay(key, ["ok"]))
        text = (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(f"http://127.0.0.1:{port}")
            .read()
        )
        assert b'retrykit_attempts_total{outcome="succeeded",task="play"} 1.0' in text
