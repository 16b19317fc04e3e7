"""python -m benchmarks [NAME ...]"""

import argparse
import os
import tempfile
from importlib import import_module

import django

NAMES = (
    "cpu",
    "server",
    "inline",
    "idle",
    "fleet",
    "waiting",
    "dispatch",
    "outbox",
    "tracking",
    "peers",
    "chords",
    "resuming",
    "stall",
    "backlog",
    "soak",
    "month",
    "guards",
    "rate",
    "outage",
    "console",
    "tracked_pages",
    "size",
    "incident",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__, epilog=f"The names: {', '.join(NAMES)}.")
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(prefix="retrykit-bench-") as folder:
        os.environ.update(DJANGO_SETTINGS_MODULE="tests.project.settings", RETRYKIT_TEST_LEDGER=folder)
        django.setup()
        for name in names:
            module = import_module(f"benchmarks.{name}")
            print(f"\n== {name}: {module.__doc__}", flush=True)
            module.main()
