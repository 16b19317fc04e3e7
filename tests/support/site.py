"""A deployment: a broker, a database and real workers, with this process as its web server."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil
import pytest
from django.core.management import call_command
from django.db import connections
from django.test import override_settings

from celery_retrykit import runtime as runtimes
from celery_retrykit.stores.failures import RowFilter
from tests.project import app as project
from tests.project.app import READY
from tests.support.needs import until
from tests.support.servers import kill_tree

ROOT = Path(__file__).parents[2]


def sqlite(folder):
    options = {"timeout": 20, "init_command": "PRAGMA synchronous=OFF"}
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": str(folder / f"{uuid4().hex}.sqlite3"),
        "OPTIONS": options,
    }


class Process:
    def __init__(self, site, command):
        self.path = site.folder / f"{uuid4().hex[:8]}.log"
        folder = site.config.get("source", ROOT)  # Python looks for retrykit there first
        with open(self.path, "wb") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=folder, env=site.environment()
            )
        self.pid = self.process.pid

    def log(self):
        return self.path.read_text(errors="replace")

    def alive(self):
        return self.process.poll() is None

    def wait_for(self, text):
        until(lambda: text in self.log() or not self.alive(), 60, self.log)
        assert text in self.log(), self.log()
        return self

    def family(self):
        main = psutil.Process(self.pid)
        return [main, *main.children(recursive=True)]

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def kill(self):
        if self.alive():
            kill_tree(self.process)


class Site:
    """`database=None` is a project without Django. Sites nest: the innermost one is the current one."""

    def __init__(self, folder, broker="memory://", backend=None, database=None, retrykit=None, **more):
        self.folder = folder
        self.queue = f"q{uuid4().hex[:8]}"
        retrykit = {"KEY_PREFIX": f"retrykit:{self.queue}", **(retrykit or {})}
        self.config = {"broker": broker, "backend": backend, "database": database, "retrykit": retrykit}
        self.config |= {"queue": self.queue, **more}
        self.processes = []
        self._undo = ExitStack()

    def __enter__(self):
        from celery import _state

        self._undo.callback(_state._set_current_app, _state.get_current_app())
        self._undo.callback(_state.set_default_app, _state.default_app)
        self._undo.enter_context(override_settings(RETRYKIT=self.config["retrykit"]))
        self._undo.callback(runtimes.use_database, runtimes._database_for)
        if database := self.config["database"]:
            from django_retrykit.stores import DjangoDatabase

            runtimes.use_database(DjangoDatabase)
            self._undo.callback(_use_default_database, connections.settings["default"])
            _use_default_database(connections.configure_settings({"default": dict(database)})["default"])
            if not self.config.get("is_migrated"):
                call_command("migrate", verbosity=0, skip_checks=True)
        else:
            runtimes.use_database(None)
        self.app = project.build(self.config)
        self.app.set_default()
        if not self.config.get("subscribes") and (
            consumer := getattr(self.app.backend, "result_consumer", None)
        ):
            # Celery subscribes to each result, and spends 20 s on each that outlives its Redis.
            self.app.backend.on_task_call = consumer.cancel_for = lambda *_: None
        self._undo.callback(self._close)
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _close(self):
        for process in self.processes:
            process.kill()
        if buffer := getattr(getattr(self.app, "retrykit_runtime", None), "update_buffer", None):
            buffer.take_all()  # they would be written to the next site's database
            buffer.close()
        with suppress(Exception):
            self.app.backend.result_consumer.stop()
        self.app.close()

    @property
    def runtime(self):
        return runtimes.get_runtime(self.app)

    def environment(self):
        env = os.environ | {
            "RETRYKIT_TEST_SITE": json.dumps(self.config),
            "C_FORCE_ROOT": "1",
            "PYTHONUNBUFFERED": "1",
        }
        env["DJANGO_SETTINGS_MODULE"] = "tests.project.settings"
        if not self.config["database"]:
            del env["DJANGO_SETTINGS_MODULE"]
        return env

    @contextmanager
    def configured(self, **changes):
        """For the processes that are started inside this block."""
        before, self.config = self.config, self.config | changes
        try:
            yield
        finally:
            self.config = before

    def without_protection(self):
        return self.configured(retrykit=self.config["retrykit"] | {"PROTECT": False})

    def without_retrykit(self):
        return self.configured(database=None, retrykit={}, tasks=["tests.project.stock_tasks"], include=[])

    def start_marks(self):
        """The keys of those that are stored, ended ones too."""
        if (starts := self.runtime.starts) is getattr(self.runtime.database, "starts", None):
            return list(starts._marks.values_list("key", flat=True))
        return list(self.runtime.redis.scan_iter(f"{starts.prefix}*", 1000))

    def spawn(self, *words):
        self.processes.append(Process(self, [sys.executable, *words]))
        return self.processes[-1]

    def celery(self, *words):
        return self.spawn("-m", "celery", "-A", "tests.project.app", *words)

    def worker(self, *options, concurrency=1, queues=(), wait=True, loglevel="INFO"):
        quick = (
            "--without-mingle",
            "--without-gossip",
            "--without-heartbeat",
            "-n",
            f"{uuid4().hex[:8]}@test",
        )
        queues = ",".join([self.queue, *queues])
        pool = () if "-P" in options else ("-P", os.environ.get("RETRYKIT_TEST_POOL", "prefork"))
        worker = self.celery(
            "worker", "-l", loglevel, "-c", str(concurrency), "-Q", queues, *quick, *pool, *options
        )
        return worker.wait_for(READY) if wait else worker

    def logs(self):
        return "\n".join(process.log()[-6000:] for process in self.processes)

    def until(self, condition, timeout=30):
        try:
            return until(condition, timeout)
        except (AssertionError, pytest.fail.Exception):  # the second is the whole test's timeout
            print(self.logs())
            raise

    def rows(self, task_id=None):
        return list(self.runtime.failures.find(RowFilter(ids=(task_id,) if task_id else ())))

    def row(self, task_id, status="failed", generation=None, timeout=30):
        """Wait for the job's one row to reach this status."""

        def reached():
            return [
                r for r in self.rows(task_id) if r.status == status and generation in (None, r.generation)
            ]

        self.until(reached, timeout)
        (row,) = self.rows(task_id)
        return row

    def job(self, task_id, status="failed", generation=None):
        from django_retrykit.models import FailedJob

        return FailedJob.objects.get(job_id=self.row(task_id, status, generation).job_id)

    def ended(self, result, timeout=30):
        """Wait for a result, by asking: a subscription would not survive the tests' outages."""
        self.until(lambda: self.state(result) in ("SUCCESS", "FAILURE", "REVOKED"), timeout)
        return self.app.backend.get_task_meta(result.id, cache=False)["result"]

    def state(self, result):
        return self.app.backend.get_task_meta(result.id, cache=False)["status"]


def _use_default_database(settings):
    from django.contrib.contenttypes.models import ContentType

    with suppress(Exception):
        connections["default"].close()
    connections.settings["default"] = settings
    connections["default"] = connections.create_connection("default")
    ContentType.objects.clear_cache()
