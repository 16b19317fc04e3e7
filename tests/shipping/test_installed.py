"""The tutorial and the README, in new projects outside the checkout, on a package that is installed as users do it."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from example_project.partners import Partners
from tests.shipping.reader import Reader
from tests.shipping.test_docs import examples
from tests.support import servers
from tests.support.needs import free_port, program, until
from tests.support.site import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CELERY_APP = """
import os
from celery import Celery
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
app = Celery("mysite", broker=os.environ["REDIS_URL"])
app.autodiscover_tasks()
"""

TASKS = """
from urllib.request import urlopen
from celery import shared_task
@shared_task
def deliver(url, body):
    urlopen(url, body.encode(), timeout=10).close()
"""

REQUEUE_IN_THE_ADMIN = """
from django.contrib.auth.models import User
from django.contrib.staticfiles import finders
from django.test import Client
from django_retrykit.models import FailedJob
client, job = Client(SERVER_NAME="localhost"), FailedJob.objects.get()
client.force_login(User.objects.create_superuser("admin"))
for page in ("overview/", "", f"{job.pk}/change/"):
    assert "503" in client.get("/admin/django_retrykit/failedjob/" + page).text
assert finders.find("django_retrykit/console.css")
client.post("/admin/django_retrykit/failedjob/", {"action": "requeue", "_selected_action": job.pk, "post": "yes"})
"""


@pytest.fixture
def user(tmp_path):
    """A new environment, a Redis, a partner that is down, and a way to run commands."""
    with servers.Redis() as redis, Partners() as partners:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
        env = {
            name: value
            for name, value in os.environ.items()
            if name not in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")
        }
        env |= {"REDIS_URL": redis.url, "no_proxy": f"127.0.0.1,{env.get('no_proxy', '')}"}
        python = tmp_path / "venv/bin/python"

        def run(*words, python=python):
            done = subprocess.run([python, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        @contextmanager
        def worker(app):
            process = subprocess.Popen(
                [python, "-m", "celery", "-A", app, "worker", "-c", "1"], cwd=tmp_path, env=env
            )
            try:
                yield
            finally:
                servers.kill_tree(process)

        def install(*requirements):
            run("-m", "pip", "--python", python, "install", *requirements, python=sys.executable)

        partners.down.add("shop")
        yield SimpleNamespace(
            run=run,
            env=env,
            worker=worker,
            install=install,
            partners=partners,
            url=f"{partners.url}/shop/orders/1",
        )


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A git URL and a wheel of the working tree."""
    clone = tmp_path_factory.mktemp("clone")
    for name in ("celery_retrykit", "django_retrykit"):
        shutil.copytree(ROOT / name, clone / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.test"]
    for command in (
        [*git, "init"],
        [*git, "add", "."],
        [*git, "commit", "-m", "test"],
        [sys.executable, "-m", "build", "-w"],
    ):
        subprocess.run(command, cwd=clone, check=True, capture_output=True)
    return {"git": f"git+{clone.as_uri()}", "wheel": next(clone.glob("dist/*.whl")).as_uri()}


def test_the_tutorial(user, sources, tmp_path):
    pip = f"{sys.executable} -m pip --python venv/bin/python"
    here = {
        'pip install "./retrykit[django]"': f"{pip} install 'celery-retrykit[django] @ {sources['git']}'",
        "redis://127.0.0.1:6379/0": user.env["REDIS_URL"],
        "8001": str(free_port()),
        "retrykit console\nhttp://127.0.0.1:8765": "retrykit console --port 0\nhttp://127.0.0.1:...",
    }
    env = user.env | {"PATH": f"{tmp_path / 'venv/bin'}:{user.env['PATH']}", "PYTHONUNBUFFERED": "1"}
    reader = Reader(tmp_path, env, here)
    try:
        reader.follow(ROOT / "docs/tutorial.md")
    finally:
        reader.interrupt_all()
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert sorted(re.findall(r'"GET /\?order=(\d+) ', logs)) == ["4711", "4712"]


def test_the_three_steps_of_the_readme(user, sources, tmp_path):
    user.install(f"celery-retrykit[django] @ {sources['wheel']}")
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/*_retrykit/py.typed"))) == 2
    user.run("-m", "django", "startproject", "mysite", ".")
    user.run("manage.py", "startapp", "shop")
    files = [
        '# mysite/settings.py\nINSTALLED_APPS += ["shop"]\n',
        f"# mysite/celery.py\n{CELERY_APP}",
        "# mysite/__init__.py\nfrom .celery import app\n",
        f"# shop/tasks.py\n{TASKS}",
    ]
    for text in [*files, *examples(ROOT / "README.md")]:
        with open(tmp_path / text.split()[1], "a") as file:
            file.write(text)
    user.run("manage.py", "migrate")
    with user.worker("mysite"):
        user.run(
            "manage.py", "shell", "-c", f"from shop.tasks import deliver; deliver.delay('{user.url}', '')"
        )
        until(lambda: "exhausted" in user.run("manage.py", "retrykit", "list"), 90)
        user.partners.down.clear()
        user.run("manage.py", "shell", "-c", REQUEUE_IN_THE_ADMIN)
        until(lambda: "resolved" in user.run("manage.py", "retrykit", "list", "--status", "all"), 90)
    assert [status for _, _, status in user.partners.log] == [503, 503, 503, 200]


def test_without_django_and_beside_an_applications_pins(user, sources, tmp_path):
    pins = ("celery==5.6.*", "kombu==5.6.*", "redis==7.4.*")  # kombu 5.6's own extra allows no such redis
    user.install(f"celery-retrykit @ {sources['wheel']}", *pins)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/django"))
    (tmp_path / "tasks.py").write_text(examples(ROOT / "docs/how-to/run-without-django.md")[0])
    command = ("-m", "celery", "-A", "tasks", "retrykit")
    with user.worker("tasks"):
        user.run("-c", f"from tasks import deliver; deliver.delay('{user.url}', '')")
        until(lambda: "exhausted" in user.run(*command, "list"), 90)
        user.partners.down.clear()
        user.run(*command, "requeue", "--all")
        until(lambda: "resolved" in user.run(*command, "list", "--status", "all"), 90)
