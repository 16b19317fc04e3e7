"""Names prometheus-client's folder only after importing it, as a settings module may."""

import os
import tempfile

import prometheus_client  # noqa: F401

from tests.support import ledger

os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(dir=ledger.folder())
