import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from celery_retrykit import force_breaker
from celery_retrykit.operations import trends
from django_retrykit.admin import overview
from tests.project import tasks
from tests.support.needs import free_port


def served(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"http://127.0.0.1:{port}").read().decode()


def test_metrics_add_up_over_children_that_come_and_go_and_agree_with_the_pages(make_site, key):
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
        site.ended(tasks.play.delay(f"{key}snoozed", ["snooze:100ms", "ok"]))
        tasks.play.delay(f"{key}parked", ["later:1h"])

        def scrape():
            samples = [s for family in text_string_to_metric_families(served(port)) for s in family.samples]
            return {
                (s.name.removeprefix("retrykit_"), *sorted(s.labels.values())): s.value
                for s in samples
                if s.value and not s.name.endswith(("_alive_seconds", "_per_minute"))  # they change with time
            }

        expected = {
            ("attempts_total", "play", "succeeded"): 5,
            ("attempts_total", "failed", "play"): 6,
            ("retries_total", "play"): 5,
            ("give_ups_total", "gave_up", "play"): 1,
            ("successes_after_retry_total", "2", "play"): 4,
            ("waiting_jobs",): 1,
            ("breakers", "bank", "open"): 4,
            ("queue_readers", site.queue): 1,
            ("worker_slots", site.until(site.runtime.dispatchers.workers)[0].name): 2,
        }
        site.until(lambda: scrape() == expected)
        site.until(lambda: site.rows() == [])
        counts = trends.Counts(retries=5, give_ups=1, by_attempt={2: 4})
        site.until(lambda: trends.by_task(site.runtime, trends.first_hour(7200)) == {"play": counts})
        for span in ("hour", "day", "week"):
            assert [total for _, total, *_ in overview._chart(span)["series"]] == [5, 1]


def test_a_folder_that_is_named_after_the_import(make_site, key):
    port = free_port()
    with make_site(retrykit={"METRICS": port}, include=["tests.tweaks.late_metrics"]) as site:
        site.worker().wait_for("Serving metrics")
        site.ended(tasks.play.delay(key, ["ok"]))
        assert 'retrykit_attempts_total{outcome="succeeded",task="play"} 1.0' in served(port)


def test_workers_that_share_a_folder_count_each_attempt_once(make_site, monkeypatch, tmp_path, key):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    ports = {}
    with make_site() as site:
        for jobs in (1, 2):
            site.queue = f"{key}{jobs}"
            ports[jobs] = site.config["retrykit"]["METRICS"] = free_port()
            site.worker().wait_for("Serving metrics")
            for _ in range(jobs):
                site.ended(tasks.play.apply_async((key, ["ok"]), queue=site.queue))
        for jobs, port in ports.items():
            line = f'retrykit_attempts_total{{outcome="succeeded",task="play"}} {jobs}.0'
            site.until(lambda line=line, port=port: line in served(port))
    assert len(list(tmp_path.glob("counter_*.db"))) == 2  # where an exporter of the project's own finds them
