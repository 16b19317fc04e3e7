"""2,000 webhooks give up, and are delivered with no click"""

from benchmarks.harness import plain_redis, say
from example_project.partners import Partners
from tests.support import incident, ledger, outage, servers
from tests.support.site import Site


def main() -> None:
    options = {"tasks": incident.INCLUDE, "retrykit": {"TASKS": {"webhook": outage.POLICY}}}
    with plain_redis() as redis, servers.PostgreSQL() as database, Partners() as partners:
        with Site(ledger.folder(), redis.url, database=database.database(), **options) as site:
            for _ in range(2):
                site.worker(concurrency=4, loglevel="CRITICAL")
            returned = outage.play(site, partners, 2000)
            alerts = [news for _, news in incident.alerts(site)]
    times, statuses = [at for at, _, _ in partners.log], [status for _, _, status in partners.log]
    say(
        "delivered",
        f"{statuses.count(200):,}, from {times[0] - returned:.0f} to {times[-1] - returned:.0f} s after the return",
    )
    say("answered with 429", statuses.count(429))
    say(
        "alerts, and all-clears",
        f"{alerts.count('opened') + alerts.count('returned')}, {alerts.count('cleared')}",
    )
