"""A Redis primary, its replica, and a Sentinel that watches them."""

from contextlib import ExitStack

from tests.support.needs import until
from tests.support.servers import Redis

_OPTIONS = ("--repl-diskless-sync-delay", "0")


class _Sentinel(Redis):
    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self):
        (self.folder / "conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\nsentinel monitor main 127.0.0.1 {self.primary.port} 1\n"
            "sentinel down-after-milliseconds main 3000\nsentinel failover-timeout main 3000\n"
        )

    def command(self):
        return [super().command()[0], str(self.folder / "conf"), "--sentinel"]


class Watched(ExitStack):
    options = {"master_name": "main"}

    def __enter__(self):
        with ExitStack() as starting:
            self.primary = starting.enter_context(Redis(*_OPTIONS))
            self.replica = starting.enter_context(Redis(*self._following()))
            until(self._is_linked)
            self.sentinel = starting.enter_context(_Sentinel(self.primary))
            self._settle()
            self.push(starting.pop_all())
        self.url = ";".join(
            f"sentinel://{host}:{self.sentinel.port}/0" for host in ("127.0.0.1", "localhost")
        )
        return self

    def full(self):
        return self.primary.full()

    def fail_over(self):
        """The old primary comes back as the replica."""
        self.primary.kill_once_copied()
        until(lambda: self.sentinel.client.sentinel_master("main")["port"] == self.replica.port, 60)
        self.primary, self.replica = self.replica, self.primary
        self.replica.options = self._following()
        self.replica.start()
        self._settle()

    def _following(self):
        return (*_OPTIONS, "--replicaof", "127.0.0.1", str(self.primary.port))

    def _is_linked(self):
        return self.replica.client.info()["master_link_status"] == "up"

    def _settle(self):
        until(self._is_linked, 60)
        until(
            lambda: any(each["flags"] == "slave" for each in self.sentinel.client.sentinel_slaves("main")), 60
        )
