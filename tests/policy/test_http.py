"""The real errors of real clients, from a server of our own."""

import asyncio
import threading
import time
import urllib.request
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import aiohttp
import botocore.config
import botocore.session
import httpx
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from celery_retrykit import Retrier, RetryTask, register_http_error


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, status, retry_after, *_ = self.path.split("/")
        self.send_response(int(status))
        self.send_header("retry-AFTER", unquote(retry_after))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield (
            lambda status, retry_after="0": (
                f"http://127.0.0.1:{server.server_port}/{status}/{quote(retry_after)}"
            )
        )
        server.shutdown()


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


def with_httpx(url):
    httpx.get(url, trust_env=False).raise_for_status()


def with_aiohttp(url):
    async def get():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(url)

    asyncio.run(get())


def with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


def with_botocore(url):
    config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy")
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    botocore.session.get_session().create_client(
        "s3", "us-east-1", endpoint_url=url, config=config, **keys
    ).list_buckets()


def waits_of(harness, function, *args, **policy):
    harness.waits.clear()
    Retrier({"max_attempts": 2, "backoff": 2, **policy}, recover=lambda *_: None).call(function, *args)
    return list(harness.waits)


@pytest.mark.parametrize("client", [with_requests, with_httpx, with_aiohttp, with_urllib, with_botocore])
def test_status_and_retry_after(retrykit, url, client):
    policy = {"retry_on_status": [429, "5xx"]}
    assert waits_of(retrykit, client, url(400), **policy) == []
    assert waits_of(retrykit, client, url(503), **policy) == [2]
    assert waits_of(retrykit, client, url(429, "30"), **policy) == [30]
    assert waits_of(retrykit, client, url(429, "30"), retry_after=False) == [2]


@pytest.mark.parametrize(
    ("header", "wait"),
    [
        ("1", 2),
        ("2.5", 2.5),
        ("10, 30", 30),
        ("inf", 2),
        ("nan", 2),
        ("-5", 2),
        ("soon", 2),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 2),
        ("1e12", 21600),
        ("9" * 5000, 21600),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 21600),
    ],
    ids=lambda value: str(value)[:20],
)
def test_any_retry_after(retrykit, url, header, wait):
    assert waits_of(retrykit, with_urllib, url(429, header), max_retry_after="6h") == [wait]


@pytest.mark.parametrize(
    "form", ["%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %e %H:%M:%S %Y"]
)
def test_dates_mean_the_same_in_any_zone(retrykit, url, monkeypatch, form):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        waits = waits_of(
            retrykit,
            with_urllib,
            url(503, (datetime.now(UTC) + timedelta(hours=1)).strftime(form)),
            max_retry_after="6h",
        )
    time.tzset()
    assert waits == [pytest.approx(3600, abs=60)]


def test_an_inline_call_does_not_sleep_through_a_long_retry_after(retrykit, url):
    assert waits_of(retrykit, with_urllib, url(429, "60")) == [60]
    assert waits_of(retrykit, with_urllib, url(429, "61")) == []
    assert waits_of(retrykit, with_urllib, url(429, "61"), rules=[{"status": 429, "action": "snooze"}]) == []
    assert waits_of(retrykit, with_urllib, url(429, "61"), backoff=90) == [90]  # the policy's own wait
    assert waits_of(retrykit, with_urllib, url(429, "600"), max_retry_after="5m") == [300]
    with pytest.raises(OSError, match="429"):
        Retrier().call(with_urllib, url(429, "3600"))


def test_a_task_waits_for_up_to_six_hours(local, retrykit, url):
    task = local.app.task(base=RetryTask, shared=False, policy={"max_attempts": 2})(with_urllib)
    assert retrykit.run(task, url(429, "1e12")).waits == [21600]


class Refused(Exception):
    pass


register_http_error(Refused, lambda error: (429, {"Retry-After": error.args[0]}))


def refuse(value):
    raise Refused(value)


@given(
    st.text()
    | st.floats()
    | st.binary()
    | st.from_regex(r"\w{3}, \d{1,3} (Jan|Feb) \d{1,9} \d\d:\d\d:\d\d [+-]\d{4}")
)
def test_a_taught_client_with_whatever_a_server_sent(value):
    from celery_retrykit.testing import no_waits

    with no_waits() as waits, pytest.raises(Refused):
        Retrier({"max_attempts": 2, "backoff": 2, "max_retry_after": 60, "retry_on_status": 429}).call(
            refuse, value
        )
    assert 2 <= waits[0] <= 60
