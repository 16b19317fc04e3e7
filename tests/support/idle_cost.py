"""What idle workers ask of their servers, by the connections that each process has."""

import time
from collections import Counter
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    threads: int
    database_connections: int
    redis_connections: int
    #: Each second. Commands inside scripts count too.
    transactions: float
    commands: float


def ports(pid, server):
    sockets = psutil.Process(pid).net_connections()
    return {each.laddr.port for each in sockets if each.raddr and each.raddr.port == server.port}


def log_statements(database):
    """Have PostgreSQL log each statement with its client's port."""
    for setting in ("log_statement = 'all'", "log_line_prefix = '%r '"):
        database.execute(f"ALTER SYSTEM SET {setting}")
    database.execute("SELECT pg_reload_conf()")


def measure(workers, redis, database, seconds):
    """The cost of each worker's main process. The threads and connections are the most that were seen at once."""
    seen = {worker: [] for worker in workers}
    commands, client, log = Counter(), None, database.folder / "log"
    log_start, began = log.stat().st_size, time.monotonic()
    with redis.client.monitor() as monitor:
        while time.monotonic() - began < seconds:
            for worker, looks in seen.items():
                threads = psutil.Process(worker.pid).num_threads()
                looks.append((threads, ports(worker.pid, database), ports(worker.pid, redis)))
            time.sleep(0.25)
        redis.client.echo("the end")
        took, statements = time.monotonic() - began, log.read_bytes()[log_start:].decode()
        while (command := monitor.next_command())["command"] != "ECHO the end":
            client = client if command["client_type"] == "lua" else int(command["client_port"])
            commands[client] += 1
    # Each statement counts as a transaction, so this is too high if anything.
    transactions = Counter(
        int(line.partition("(")[2].partition(")")[0])
        for line in statements.splitlines()
        if line.startswith("127.0.0.1(") and " LOG: " in line
    )

    def cost(looks):
        threads, to_database, to_redis = zip(*looks, strict=True)
        return Cost(
            max(threads),
            max(map(len, to_database)),
            max(map(len, to_redis)),
            sum(transactions[port] for port in set().union(*to_database)) / took,
            sum(commands[port] for port in set().union(*to_redis)) / took,
        )

    return [cost(looks) for looks in seen.values()]
