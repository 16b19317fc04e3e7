"""The errors of the SDKs that tasks really call, from the real packages against a server of our own."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from celery_retrykit import Retrier

pytestmark = pytest.mark.slow


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, wait = self.server.answer
        error = {"message": "no", "type": "card_error", "code": status}
        body = json.dumps({"ok": False, "error": error, "message": "no", "code": 20000 + status}).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **wait}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def with_stripe(url):
    import stripe

    stripe.StripeClient("key", base_addresses={"api": url}, max_network_retries=0).v1.charges.create()


def with_twilio(url):
    from twilio.rest import Client

    client = Client("AC1", "key")
    client.api.base_url = url
    client.messages.create(to="+15005550006", body="hello")


def with_sendgrid(url):
    from sendgrid import SendGridAPIClient

    SendGridAPIClient("key", host=url).send({"subject": "hello"})


def with_anymail(url):
    from anymail.backends.mailgun import EmailBackend
    from django.core.mail import EmailMessage

    EmailBackend(api_key="key", api_url=url).send_messages(
        [EmailMessage("s", "b", "a@example.test", ["b@example.test"])]
    )


def with_slack(url):
    from slack_sdk import WebClient

    WebClient("key", base_url=f"{url}/", retry_handlers=[]).chat_postMessage(channel="c", text="hello")


def with_openai(url):
    from openai import OpenAI

    OpenAI(api_key="key", base_url=url, max_retries=0).models.list()


def with_anthropic(url):
    from anthropic import Anthropic

    Anthropic(api_key="key", base_url=url, max_retries=0).models.list()


def with_google_cloud(url):
    import requests
    from google.api_core.exceptions import from_http_response

    raise from_http_response(requests.get(url))  # as its clients do


def with_google_api_client(url):
    import httplib2
    from googleapiclient.http import HttpRequest

    HttpRequest(httplib2.Http(proxy_info=None), lambda *_: None, url).execute()


def with_azure(url):
    from azure.core import PipelineClient
    from azure.core.rest import HttpRequest

    PipelineClient(url, policies=[]).send_request(HttpRequest("GET", url)).raise_for_status()


def with_github(url):
    from github import Github

    Github(base_url=url, retry=None, seconds_between_requests=0).get_user("someone").name  # noqa: B018


def waits(harness, server, client, status, headers=None):
    server.answer = status, headers or {}
    harness.waits.clear()
    policy = {"max_attempts": 2, "backoff": 0.2, "retry_on_status": [429, "5xx"]}
    Retrier(policy, recover=lambda *_: None).call(client, f"http://127.0.0.1:{server.server_port}")
    return list(harness.waits)


@pytest.mark.parametrize("client", [f for name, f in list(globals().items()) if name.startswith("with_")])
def test_status_and_retry_after(retrykit, server, client):
    assert waits(retrykit, server, client, 402) == []
    assert waits(retrykit, server, client, 503) == [0.2]
    # Twilio's error keeps no headers.
    assert waits(retrykit, server, client, 429, {"Retry-After": "3"}) == [0.2 if client is with_twilio else 3]


def test_a_wait_in_milliseconds(retrykit, server):
    assert waits(retrykit, server, with_openai, 429, {"retry-after-ms": "2500"}) == [2.5]


def test_grpc_errors_of_google_cloud(retrykit, server):
    from google.api_core.exceptions import NotFound, ServiceUnavailable

    def raising(cls):
        def call(url):
            raise cls("no")

        return call

    assert [waits(retrykit, server, raising(cls), 0) for cls in (NotFound, ServiceUnavailable)] == [[], [0.2]]


def test_an_error_with_no_status_is_named_once(retrykit, server, caplog):
    class Odd(Exception):
        code = 404  # its own, and no HTTP status

    def call(url):
        raise Odd

    assert [waits(retrykit, server, call, 0) for _ in range(2)] == [[0.2]] * 2
    assert caplog.text.count("register_http_error") == 1
