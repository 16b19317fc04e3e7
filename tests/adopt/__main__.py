"""Adopts retrykit in pretix as the README says, and tries it on loopback. None of pretix's code is kept here."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from http.cookiejar import CookieJar
from pathlib import Path
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from tests.adopt.partners import serving
from tests.support import servers
from tests.support.needs import free_port, until

ROOT = Path(__file__).parents[2]
PRETIX = "pretix==2026.10.1"
MAIL, WEBHOOK = "*.mail_send_task", "*.send_webhook"
CONFIGURATION = """
[pretix]
url=http://localhost
datadir={folder}
allow_http_to_private_networks=on
[database]
backend=postgresql
name={NAME}
user={USER}
host={HOST}
port={PORT}
[mail]
host=127.0.0.1
port={mail_port}
[celery]
broker={redis}
backend={redis}
"""


class Shop:
    """pretix, with settings that are its own and then the README's."""

    def __init__(self, stack, venv):
        self.stack, self.python = stack, str(venv / "bin/python")
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="retrykit-adopt-")))
        self.redis, self.partners = stack.enter_context(servers.Redis()), stack.enter_context(serving())
        database = stack.enter_context(servers.PostgreSQL()).database()
        places = {"folder": self.folder, "mail_port": self.partners.mail_port, "redis": self.redis.url}
        (self.folder / "pretix.cfg").write_text(CONFIGURATION.format(**places, **database))
        steps = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
        (self.folder / "adopted.py").write_text("".join(["from pretix.settings import *\n", *steps]))
        # pretix's own outward calls are made by its periodic command, which is not run. Any other finds no proxy.
        nowhere = f"http://127.0.0.1:{free_port()}"
        self.env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.env |= {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1"}
        self.env |= {
            "DJANGO_SETTINGS_MODULE": "adopted",
            "PRETIX_CONFIG_FILE": str(self.folder / "pretix.cfg"),
        }
        self.env |= {"PYTHONPATH": str(self.folder), "PYTHONUNBUFFERED": "1"}

    def run(self, *words):
        done = subprocess.run(
            [self.python, *words], env=self.env, cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, name, *words):
        log = self.folder / f"{name}.log"
        with open(log, "wb") as file:
            process = subprocess.Popen(
                [self.python, *words], env=self.env, cwd=self.folder, stdout=file, stderr=file
            )
        self.stack.callback(servers.kill_tree, process)
        return process, log

    def worker(self, name):
        process, log = self.start(
            name, "-m", "celery", "-A", "pretix.celery_app", "worker", "-c", "2", "-l", "INFO", "-n", name
        )
        until(lambda: " ready." in log.read_text(), 120, log.read_text)
        return process, log

    def retrykit(self, *words):
        return self.run("-m", "pretix", "retrykit", *words)

    def do(self, *words):
        self.run(str(Path(__file__).with_name("inside_pretix.py")), *words)

    def waiting(self):
        return {job["task_name"].rpartition(".")[2] for job in json.loads(self.retrykit("waiting", "--json"))}

    def has_delivered(self, *codes):
        """Each of these orders exactly once, and no other."""
        got = sorted(self.partners.webhooks), sorted(self.partners.mails)
        return got == (list(codes), [f"{code.lower()}@example.test" for code in codes])


def fail_and_find(shop):
    """pretix retries both by itself. From their third attempts on, the waits are long enough to be parked."""
    shop.do("order", "AAAAA")
    until(lambda: shop.waiting() == {"mail_send_task", "send_webhook"}, 120, shop.waiting)
    for task in (MAIL, WEBHOOK):
        print(shop.retrykit("jobs", "--task", task), end="")


def wipe_and_deliver(shop):
    shop.redis.client.flushall()
    shop.partners.are_up = True
    until(lambda: shop.has_delivered("AAAAA"), 180, lambda: vars(shop.partners))


def deploy(shop, old, log):
    shop.partners.may_answer.clear()
    shop.do("order", "BBBBB")
    until(lambda: "BBBBB" in shop.partners.webhooks, 60, log.read_text)
    old.terminate()
    until(lambda: "Warm shutdown" in log.read_text(), 30, log.read_text)
    shop.partners.may_answer.set()
    assert old.wait(60) == 0, log.read_text()
    shop.do("order", "CCCCC")  # while no worker runs
    shop.worker("new")
    until(lambda: shop.has_delivered("AAAAA", "BBBBB", "CCCCC"), 120, lambda: vars(shop.partners))
    until(
        lambda: {job["state"] for job in json.loads(shop.retrykit("jobs", "--json"))} == {"succeeded"},
        60,
        lambda: shop.retrykit("jobs"),
    )
    assert shop.has_delivered("AAAAA", "BBBBB", "CCCCC"), vars(shop.partners)


def open_the_console(shop):
    _, log = shop.start("console", "-m", "pretix", "retrykit", "console", "--port", "0")
    link = until(lambda: re.search(r"http://127\S+", log.read_text()), 60, log.read_text)[0]
    with build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar())).open(link, timeout=60) as page:
        assert "Overview" in page.read().decode()


def main(venv):
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", PRETIX, f"{ROOT}[django]"], check=True)
    with ExitStack() as stack:
        shop = Shop(stack, venv)
        shop.run("-m", "pretix", "migrate")
        print(shop.retrykit("doctor"))
        shop.do("setup", f"http://127.0.0.1:{shop.partners.webhook_port}/")
        first = shop.worker("old")
        fail_and_find(shop)
        print("An order's mail and webhook have failed, and are found.")
        wipe_and_deliver(shop)
        print("Redis was wiped while they waited. Each was delivered once.")
        deploy(shop, *first)
        print("A deploy in the middle of a webhook has doubled nothing.")
        open_the_console(shop)
        print("The console opens.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv-pretix", help="pretix's environment")
    sys.stdout.reconfigure(line_buffering=True)
    main(parser.parse_args().venv.absolute())
