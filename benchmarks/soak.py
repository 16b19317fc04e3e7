"""a worker's connections and memory over 100,000 retries, half of them parked"""

import time
from collections import Counter

from benchmarks.harness import OURS, mebibytes, plain_redis, say, site_for
from tests.support import servers
from tests.support.needs import until

STAGES, JOBS, RETRIES = 5, 2000, 10


def main() -> None:
    with plain_redis() as broker, plain_redis() as redis, servers.PostgreSQL() as database:
        policy = {"max_attempts": None, "backoff": ["10ms", "30ms"] * (RETRIES // 2)}
        settings = {"REDIS_URL": redis.url, "PARK_AFTER": "20ms", "TASKS": {"work": policy}}
        with site_for(OURS, broker, database=database.database(), retrykit=settings) as site:
            worker = site.worker(concurrency=2, loglevel="ERROR")
            for stage in range(1, STAGES + 1):
                broker.client.delete("done")
                for _ in range(JOBS):
                    site.app.send_task("work", (RETRIES,))
                until(lambda: int(broker.client.get("done") or 0) >= JOBS or time.sleep(0.2), 900)
                sockets = {
                    (c.laddr, c.raddr.port)
                    for member in worker.family()
                    for c in member.net_connections()
                    if c.raddr
                }
                ports = Counter(port for _, port in sockets)
                open_now = (
                    f"broker {ports[broker.port]}, Redis {ports[redis.port]}, database {ports[database.port]}"
                )
                ever = sum(
                    server.client.info("stats")["total_connections_received"] for server in (broker, redis)
                )
                say(
                    f"after {stage * JOBS * RETRIES:,} retries",
                    f"{mebibytes(worker):.1f} MiB; {open_now}; {ever} ever made to Redis",
                )
