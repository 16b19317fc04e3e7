"""Whatever a body raises, on whichever pool, its job ends in a row and the worker goes on."""

import signal

import pytest

from tests.project import escaping_tasks, tasks
from tests.support import ledger

OPTIONS = {"include": ["tests.project.escaping_tasks"], "retrykit": {"PROTECT": ["escape.*"]}}


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_any_base_exception_ends_in_a_row(make_site, key, pool):
    with make_site(**OPTIONS) as site:
        worker = site.worker("-P", pool, concurrency=2)
        cases = [(escaping_tasks.by_policy, kind, 2) for kind in escaping_tasks.KINDS]
        cases += [(escaping_tasks.plain, kind, 1) for kind in escaping_tasks.KINDS]
        cases += [(escaping_tasks.limited, "timeout", 2)]
        results = [task.delay(f"{key}{n}", kind) for n, (task, kind, _) in enumerate(cases)]
        for n, (result, case) in enumerate(zip(results, cases, strict=True)):
            assert site.row(result.id, timeout=120).reason == "crashed", case
            assert type(site.ended(result)).__name__ == "WorkerLostError", case
            assert ledger.count(f"{key}{n}") == case[2], case
        assert "gevent.timeout.Timeout" in site.row(results[-1].id).exception_message

        quoting = escaping_tasks.by_policy.apply_async((key, "quoting", "hunter2-secret"), argsrepr="()")
        assert "Halt: refused" in site.row(quoting.id).exception_message
        assert "hunter2-secret" not in worker.log()
        assert site.ended(tasks.plain.delay(7)) == 7
        worker.stop()
        assert worker.process.returncode == 0


@pytest.mark.parametrize("handler", escaping_tasks.HANDLERS)
def test_a_signal_handler_that_raises_inside_a_body_stops_the_worker(make_site, key, handler):
    with make_site(**OPTIONS) as site:
        worker = site.worker("-P", "solo")
        escaping_tasks.awaits_a_signal.delay(key, handler)
        site.until(lambda: ledger.count(key))
        worker.process.send_signal(signal.SIGINT)
        worker.process.wait(60)
        assert "crashed" not in worker.log()
        assert ledger.count(key) == 1
