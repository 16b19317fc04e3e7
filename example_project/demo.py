"""Runs the shop on loopback: Redis, a worker, the admin and the partners. Ctrl-C stops them all."""

import argparse
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import django
from django.core.management import call_command
from partners import Partners

HERE = Path(__file__).parent
INTRODUCTION = """
A shop's partners now fail in seven ways, over a few minutes. Open the admin, and watch
Retrykit > Overview. Five failures pass with no click. The last two are yours to mend."""
FAKEREDIS = """
import sys, fakeredis
server = fakeredis.TcpFakeServer(("127.0.0.1", int(sys.argv[1])))
server.RequestHandlerClass.disable_nagle_algorithm = True  # or each pipeline stalls for 40 ms
server.serve_forever()
"""


def free_port(wanted: int = 0) -> int:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", wanted))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Processes:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self.stack, self.log = stack, folder / "processes.log"

    def start(self, *words: str, port: int | None = None, talks: bool = False) -> None:
        log = self.stack.enter_context(self.log.open("ab"))
        command = [sys.executable, *words]
        process = subprocess.Popen(
            command, cwd=HERE, stdout=None if talks else log, stderr=log, start_new_session=True
        )
        self.stack.callback(self._stop, process)
        while port:
            if process.poll() is not None:
                sys.exit(self.log.read_text())
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.1)

    @staticmethod
    def _stop(process: subprocess.Popen[bytes]) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its data is about to be deleted anyway
        process.wait()


def main(size: int) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="retrykit-demo-")))
        processes, partners = Processes(stack, folder), stack.enter_context(Partners())
        if has_own_redis := not os.environ.get("REDIS_URL"):
            port = free_port()
            processes.start("-c", FAKEREDIS, str(port), port=port)
            os.environ["REDIS_URL"] = f"redis://127.0.0.1:{port}/0"
        os.environ.update(
            DJANGO_SETTINGS_MODULE="shop.settings", SHOP_DATA=str(folder), SHOP_PARTNER_URL=partners.url
        )
        os.environ.update(SHOP_SECRET_KEY=secrets.token_urlsafe(), SHOP_QUEUE=f"shop-{secrets.token_hex(2)}")

        django.setup()
        import story
        from django.contrib.auth.models import User

        call_command("migrate", verbosity=0)
        password, port = secrets.token_urlsafe(9), free_port(8000)
        User.objects.create_superuser("admin", password=password)
        worker = ("worker", "-c", "4", "--without-mingle", "--without-gossip", "--without-heartbeat")
        processes.start("-m", "celery", "-q", "-A", "shop", *worker, talks=True)
        processes.start("manage.py", "runserver", f"127.0.0.1:{port}", "--noreload", "--insecure", port=port)
        print(f"Admin:    http://127.0.0.1:{port}/\nUsername: admin\nPassword: {password}")
        print(f"Log:      {processes.log}\nCtrl-C stops everything.")
        print(INTRODUCTION)

        story.first_orders()
        story.warehouse_outage(partners)
        story.outage_with_no_click(partners, size)
        story.wipe(partners, has_own_redis)
        story.resuming(partners)
        story.stuck_order(partners)
        story.incident(partners, size)
        signal.pause()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--webhooks", type=int, default=2000, help="how many fail in each incident")
    sys.stdout.reconfigure(line_buffering=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main(parser.parse_args().webhooks)
