"""A Redis Cluster of three primaries, each with a replica."""

from contextlib import ExitStack, contextmanager

from redis.crc import key_slot

from tests.support.needs import free_port, until
from tests.support.servers import Redis

_SLOTS = 16384


class Node(Redis):
    def __init__(self):
        self.bus = free_port()
        super().__init__(
            *f"--cluster-enabled yes --cluster-port {self.bus} --cluster-node-timeout 1000 --appendonly yes".split(),
            *["--repl-diskless-sync-delay", "0", "--cluster-allow-replica-migration", "no"],
        )

    def ask(self, *words):
        return self.client.execute_command("CLUSTER", *words)

    @property
    def id(self):
        return self.ask("MYID").decode()


class Cluster(ExitStack):
    def __enter__(self):
        with ExitStack() as starting:
            self.nodes = [starting.enter_context(Node()) for _ in range(6)]
            for number, node in enumerate(self.nodes[:3]):
                node.ask("ADDSLOTS", *range(_SLOTS * number // 3, _SLOTS * (number + 1) // 3))
            for node in self.nodes[1:]:
                node.ask("MEET", "127.0.0.1", self.nodes[0].port, self.nodes[0].bus)
            for primary, replica in zip(self.nodes[:3], self.nodes[3:], strict=True):
                until(lambda: primary.id.encode() in replica.ask("NODES"))  # noqa: B023
                replica.ask("REPLICATE", primary.id)
            self.settle()
            self.push(starting.pop_all())
        self.url = ";".join(f"redis+cluster://127.0.0.1:{node.port}" for node in self.nodes[:3])
        return self

    def settle(self):
        def is_settled(node):
            is_linked = node.client.info().get("master_link_status", "up") == "up"
            servers = {len(servers) for _, _, *servers in node.ask("SLOTS")}
            return is_linked and b"cluster_state:ok" in node.ask("INFO") and servers == {2}

        until(lambda: all(map(is_settled, self.nodes)), 60)

    def primary_of(self, key):
        asked = next(node for node in self.nodes if node.process)
        slot = key_slot(key.encode())
        port = next(primary[1] for first, last, primary, *_ in asked.ask("SLOTS") if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    @contextmanager
    def moving(self, key):
        """Its slot goes to another primary, as in a resharding. Meanwhile, half of the slot's keys have moved."""
        slot, source = key_slot(key.encode()), self.primary_of(key)
        primaries = [node for node in self.nodes if node.process and node.client.info()["role"] == "master"]
        target = next(node for node in primaries if node is not source)
        target.ask("SETSLOT", slot, "IMPORTING", source.id)
        source.ask("SETSLOT", slot, "MIGRATING", target.id)

        def move(keys):
            if keys:
                source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
            return keys

        move(source.ask("GETKEYSINSLOT", slot, 10**6)[::2])
        yield
        while move(source.ask("GETKEYSINSLOT", slot, 1000)):
            pass
        for node in dict.fromkeys([target, source, *primaries]):
            node.ask("SETSLOT", slot, "NODE", target.id)

    def fail_over(self, key):
        """Kill its primary, and return that node."""
        primary = self.primary_of(key)
        primary.kill_once_copied()
        until(lambda: self.primary_of(key) is not primary, 60)
        return primary
