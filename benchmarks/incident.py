"""2,000 exhausted webhooks, delivered from the overview in Chromium"""

from benchmarks.harness import plain_redis, say
from example_project.partners import Partners
from tests.support import incident, ledger, servers
from tests.support.site import Site


def main() -> None:
    with plain_redis() as redis, servers.PostgreSQL() as database, Partners() as partners:
        with Site(ledger.folder(), redis.url, database=database.database(), tasks=incident.INCLUDE) as site:
            seen = incident.handle_in_the_browser(site, partners, 2000)
    times, statuses = [at for at, _, _ in seen], [status for _, _, status in seen]
    say("delivered by the paced requeue", f"{statuses.count(200):,} in {times[-1] - times[0]:.0f} s")
    say("answered with 429", statuses.count(429))
    say("requests in the busiest second, at a rate of 10", incident.busiest_second(times))
