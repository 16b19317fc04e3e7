"""Finding a job from a support ticket, and an incident's parts."""

import json
import urllib.error
from dataclasses import dataclass, replace

import pytest
import requests
from django.test import override_settings

from celery_retrykit import PolicyError, RetryPolicy, waiting_jobs
from celery_retrykit.messages.compose import compose
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.indexing import Indexer
from celery_retrykit.waiting.parking import park, to_parked
from django_retrykit.models import FailedJob, ParkedJob
from tests.admin.test_jobs import fail
from tests.cli.test_commands import ids, run
from tests.project import tasks
from tests.support.people import Person

ID = "7f3c9a10-0000-4000-8000-000000000001"
ARGUMENTS = {
    "order_id": 4711,
    "customer": {"emails": ["Ada.L@example.test"], "name": "Ada L", "code": "aB3", "password": "hunter22"},
    "note": "the key is hunter22",
    "iban": "DE89370400",
}


def wait(site, task_id, **kwargs):
    envelope = compose(tasks.play, task_id, ("key", ["ok"]), kwargs)
    park(site.runtime, site.runtime.parking[0], envelope, Wait(2**32))


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "mariadb", "redis"])
def site(request, make_site):
    broker, database = ("redis", "sqlite") if request.param == "redis" else ("memory://", request.param)
    with make_site(broker, database) as site:
        tasks.play.apply(("key", ["fail:Gateway timed out"]), ARGUMENTS, task_id=ID)
        tasks.play.apply(("key", ["fail:order 4711 is locked"]), {"order_id": 47110}, task_id="other")
        wait(site, ID, **ARGUMENTS)
        wait(site, "other", order_id=47110)
        yield site


@pytest.mark.parametrize(
    "query",
    [
        "order_id=4711",
        " Order_ID = 4711 ",
        "ada.l@EXAMPLE.test",
        "<Ada.L@example.test>,",
        "emails=ada.l@example.test",
        "customer.code=aB3",
        "Ada L",
        "\u201cada l\u201d",
        'name="Ada L"',
        "ab3",
        ID,
        ID[:5],
        ID[:13].upper(),
        "play order_id=4711",
    ],
)
def test_one_box_finds_it_failed_and_waiting(site, query):
    page = Person("ada").open(q=query)
    assert (page.listed, "Jobs in other states: 1 job" in page) == ([ID], True)
    assert (page.follow("Jobs in other states").found, Person("ada").open("waiting/", q=query).waiting) == (
        [ID, ID],
        [ID],
    )


@pytest.mark.parametrize(
    "query", ["hunter22", "password=hunter22", "code=AB3", "name=4711", "nothing", "'\""]
)
def test_no_secret_and_no_near_miss_is_found(site, query):
    page = Person("ada").open(q=query)
    assert (page.listed, "Jobs in other states" in page) == ([], False)


def test_exact_matches_come_first_and_lists_show_masked_arguments(site):
    ada = Person("ada")
    assert ada.open(q="#4711").listed == [ID, "other"]
    assert ada.open(q="gateway TIMED").listed == [ID]
    for page in (ada.open(), ada.open("waiting/")):
        assert ("order_id=4711, customer={" in page, "hunter22" in page) == (True, False)
    assert "at most 1,000 characters" in ada.open(q="x" * 1001)


def test_code_and_commands(site):
    assert [
        job.task_id for job in FailedJob.objects.with_argument(order_id=4711, script="fail:Gateway timed out")
    ] == [ID]
    assert not FailedJob.objects.with_argument(password="hunter22")
    assert ids("--arg", "order_id = 4711") == ids(ID[:8]) == [ID]
    assert "Gateway" in run("show", ID[:8])[1]
    assert run("list", "--arg", "4711")[0] == 2
    for words in (["--arg", "order_id=4711"], [ID[:6]]):
        assert [job["task_id"] for job in json.loads(run("waiting", "--json", *words)[1])] == [ID]


def test_a_name_that_has_become_secret(site):
    assert Person("ada").open(q="DE89370400").listed == [ID]
    with override_settings(RETRYKIT=site.config["retrykit"] | {"REDACT": ["IB*", "customer"]}):
        for query in ("DE89370400", "iban=DE89370400", "code=aB3"):
            page = Person("ada").open(q=query)
            assert (page.listed, "Jobs in other states" in page) == ([], False)
        assert "example.test" not in Person("ada").open()


def test_waiting_has_filters_and_says_what_is_so(site):
    ada = Person("ada")
    assert (
        len(ada.open("waiting/", page=9).waiting)
        == len(ada.open("waiting/", state="retry", task="pl*").waiting)
        == 2
    )
    assert "No waiting job matches" in ada.open("waiting/", state="held")


def test_waiting_counts_a_large_table_only_so_far(make_site, key, monkeypatch):
    monkeypatch.setattr("django_retrykit.admin.waiting._MOST_COUNTED", 2)
    with make_site("memory://") as site:
        for number, says in enumerate(["1 parked until", "2 parked until", "More than 2 jobs are parked"]):
            envelope = compose(tasks.play, f"job-{number}", (key, ["ok"]), {})
            park(site.runtime, site.runtime.database.parking, envelope, Wait(2**32))
            assert says in Person("ada").open("waiting/")


@pytest.mark.parametrize("database", ["sqlite", None], ids=["tables", "redis"])
def test_what_was_stored_without_terms_is_indexed_in_the_background(make_site, key, database):
    with make_site("memory://" if database else "redis", database) as site:
        runtime, store = site.runtime, site.runtime.parking[0]
        tasks.play.apply((key, ["giveup"]), {"order_id": 7}, task_id="row")
        runtime.failures.save(replace(site.rows()[0], part=None, preview=None, terms=()))
        for name in ("parked", "gone"):
            store.park(
                to_parked(
                    runtime, compose(tasks.play, name, (key, []), {"order_id": 7}), Wait(), is_indexed=False
                ),
                60,
            )
        if database:
            ParkedJob.objects.update(since=None)
        assert "not indexed yet" in run("list", "--arg", "order_id=7")[1]
        for each in (None, store):
            Indexer(runtime, each)()
        assert ids("--arg", "order_id=7") == ["row"]
        assert len(json.loads(run("waiting", "--json", "--arg", "order_id=7")[1])) == 2


@dataclass
class Order:
    number: int
    api_key: str


@pytest.mark.slow
def test_a_worker_indexes_pickles(make_site, key):
    with make_site() as site:
        old = fail(f"{key}o", "giveup", Order(1, "k-1234"), serializer="pickle")
        site.runtime.failures.save(replace(site.rows()[0], part=None, terms=()))
        site.worker()
        for number, step in ((2, "giveup"), (3, "later:1h")):
            tasks.play.apply_async((f"{key}{number}", [step], Order(number, "k-1234")), serializer="pickle")
        site.until(
            lambda: all(FailedJob.objects.with_argument(number=n) for n in (1, 2)) and list(waiting_jobs())
        )
        page = Person("ada").open(q="number=3")
        assert (
            "{'number': 3, 'api_key': '********'}" in page,
            FailedJob.objects.with_argument(number=1).get(),
        ) == (True, old)
        assert not Person("ada").open(q="k-1234").listed


def raise_for(url):
    response = requests.Response()
    response.status_code, response.url = 503, url
    response.raise_for_status()


@pytest.mark.parametrize(
    ("policy", "part"),
    [
        ({"label": "partner", "breaker": {"key": "region"}}, "acme"),
        ({"label": " Header: Tenant"}, "north"),
        ({"label": lambda partner, **_: partner.upper()}, "ACME"),
        ({"label": lambda: 1 / 0, "concurrency": {"key": "region", "limit": 1}}, "eu"),
        ({"label": "token"}, "#"),
        ({"idempotency": {"key": "partner"}}, "acme.test:8443"),
    ],
)
def test_the_part_of_a_job(local, policy, part):
    @local.app.task(base=tasks.RetryTask, shared=False, name="hook", policy={"max_attempts": 1, **policy})
    def hook(partner, token, region="eu"):
        raise urllib.error.HTTPError(f"https://me:pw@{partner}.test:8443/x", 503, "down", {}, None)

    hook.apply(("acme",), {"token": "s3cret"}, headers={"Tenant": "north"})
    assert FailedJob.objects.get().part[: len(part) if part == "#" else None] == part


def test_a_label_that_names_nothing():
    with pytest.raises(PolicyError, match="names no header"):
        RetryPolicy(label="header: ").loaded()


def test_the_parts_of_an_incident_are_shown_and_acted_on_alone(local):
    @local.app.task(base=tasks.RetryTask, shared=False, name="hook", policy={"max_attempts": 1})
    def hook(host):
        raise_for(f"https://{host}/orders")

    for host in ("acme.test", "acme.test", "globex.test"):
        hook.apply((host,))
    ada = Person("ada")
    overview = ada.open("overview/")
    assert ("https://acme.test/orders" in overview, "https://globex.test/orders" in overview) == (True, True)
    question = overview.send("fingerprint", action="discard")
    assert "acme.test2Discard only these globex.test1Discard" in question
    assert question.follow("No, take me back").address.endswith("overview/")
    assert "2 jobs discarded." in question.follow("Discard only these").send()
    assert [job.part for job in FailedJob.objects.filter(status="failed")] == ["globex.test"]
    assert len(ada.open(part="acme.test").listed) == 2 == len(ids("--part", "acme.test", "--status", "all"))


TEXTS = {
    "to": "Linus <linus@example.com>",
    "body": '{"order_id": 8801, "token": "tok9x7secret"}',
    "number": "ORD-8805",
    "url": "https://shop.test/orders/8807/lines?api_key=key5y3secret",
    "long": f"{'many words ' * 200} 8809",
}


@pytest.mark.parametrize("database", ["sqlite", "postgresql", "mariadb"])
def test_words_inside_texts_are_found_in_every_state_after_exact_matches(make_site, key, database):
    with make_site("memory://", database) as site:
        tasks.play.apply((key, ["giveup"]), {"order_id": 8801}, task_id="exact")
        tasks.play.apply((key, ["giveup"]), TEXTS, task_id="failed")
        wait(site, "waiting", **TEXTS)
        tasks.play.apply_async((key, ["ok"]), TEXTS, task_id="queued")
        ada, everywhere = Person("ada"), {"failed", "waiting", "queued"}
        for query in ("linus@example.com", "LINUS", "8805", "ord-8805", "8807", "8809", "8801 8805"):
            assert (query, set(ada.open("jobs/", q=query).found)) == (query, everywhere)
        first, *others = ada.open("jobs/", q="8801").found
        assert (first, set(others), ada.open(q="8801").listed) == ("exact", everywhere, ["exact", "failed"])
        for query in ("tok9x7secret", "key5y3secret", "880"):
            page = ada.open("jobs/", q=query)
            assert (query, page.found, "were searched by their arguments" in page) == (query, [], True)
        assert set(ada.open("jobs/").found) == {"exact", *everywhere}
        for state in everywhere:
            page = ada.open("jobs/", q="8805", state=state, task="pl*")
            assert (page.found, state in page.follow("play")) == ([state], True)
        with override_settings(RETRYKIT=site.config["retrykit"] | {"REDACT": ["body"]}):
            assert ada.open("jobs/", q="8801").found == ["exact"]
