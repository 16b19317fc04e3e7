"""a busy site over 60 days of a moved clock: the rows of each table, the entries in Redis, and the memory"""

from functools import partial

from benchmarks.harness import mebibytes, say
from tests.month.simulation import DAY, busy_site
from tests.support import ledger, servers
from tests.support.site import Site

CUSTOMERS, LOOKS = 10, (10, 20, 30, 40, 50, 60)


def main() -> None:
    with servers.PostgreSQL() as database:
        with busy_site(partial(Site, ledger.folder(), database=database.database())) as site:
            looks = []
            for day in range(1, LOOKS[-1] + 1):
                site.spend_a_day(CUSTOMERS)
                if day % 10 == 5:
                    site.deploy(kills=day % 20 == 5)
                if day in LOOKS:
                    looks.append(
                        site.settled_sizes() | {"MiB of the oldest worker": round(mebibytes(site.first))}
                    )
            site.pass_time(100 * DAY)
            looks.append(site.settled_sizes())
    say("After so many days, and after 100 more with no job", "".join(f"{day:>8}" for day in LOOKS))
    for name in sorted(set().union(*looks)):
        say(f"  {name}", "".join(f"{look.get(name, 0):>8,}" for look in looks))
