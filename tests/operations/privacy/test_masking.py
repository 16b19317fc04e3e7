"""Secrets in the text that tasks carry: forms, headers, connection strings, JSON and XML."""

import json
import logging
import random
import re
import string
from urllib.parse import quote, urlencode

import pytest
from django.core import mail as outbox

from celery_retrykit import pause
from celery_retrykit.alerts import conditions, delivery
from celery_retrykit.capture import capture
from celery_retrykit.messages.compose import compose
from celery_retrykit.redaction import MASK, Redactor, fields
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import park
from django_retrykit.models import FailedJob
from tests.cli.test_commands import run
from tests.operations.privacy.conftest import EMAIL, beside
from tests.project.private_tasks import mail, quoting_task
from tests.support.people import Person

NAMES = ["password", "client_secret", "api_key", "accessToken", "pin", "card_number", "Pwd"]
FORMS = [
    lambda name, secret: urlencode({name: secret, "username": "ada"}),
    lambda name, secret: urlencode({"grant_type": "x", f"user[{name}]": secret}),
    lambda name, secret: urlencode({"payload": json.dumps({name: secret})}),
    lambda name, secret: f"https://api.test/v1?{urlencode({name: secret})}&page=2",
    lambda name, secret: f"postgres://app:{quote(secret, safe='')}@db/shop",
    lambda name, secret: f"host=db {name}={secret} dbname=shop",
    lambda name, secret: f"host=db {name}='two {secret}'",
    lambda name, secret: f"Server=db;{name}=two {secret};Database=shop",
    lambda name, secret: f"Server=db;{name}={{a;{secret}}}",
    lambda name, secret: f"[db]\n{name} = {secret}\nuser = ada",
    lambda name, secret: f"db:\n  {name}: {secret}\n  user: ada",
    lambda name, secret: f"Authorization: Bearer {secret}",
    lambda name, secret: f"GET / HTTP/1.1\r\nX-Api-Key: {secret}\r\nAccept: */*",
    lambda name, secret: f"Cookie: theme=dark; sid={secret}",
    lambda name, secret: f'Content-Disposition: form-data; name="{name}"\r\n\r\n{secret}\r\n--end',
    lambda name, secret: json.dumps({"user": "ada", name: secret}),
    lambda name, secret: json.dumps({"a": [{name: {"old": secret, "more": ["]", secret]}}]}, indent=2),
    lambda name, secret: json.dumps([{"name": name, "value": secret}], separators=(",", ":")),
    lambda name, secret: repr([(name, secret)]),
    lambda name, secret: f'<Login><wsse:{name} Type="text">{secret}</wsse:{name}></Login>',
    lambda name, secret: f"<{name}>\n  <old><![CDATA[{secret}]]></old>\n</{name}>",
    lambda name, secret: f'<login user="ada" {name}="{secret}"/>',
    lambda name, secret: f'<add key="{name}" value="{secret}"/>',
    lambda name, secret: f"client --{name} {secret} --verbose",
]
QUOTINGS = [
    str,
    repr,
    json.dumps,
    lambda text: repr(text.encode()),
    lambda text: f"HTTP 400 for {text} (try again)",
    lambda text: repr({"body": json.dumps({"sent": text})}),
]


def new_secret(rng):
    letters = string.ascii_letters + string.digits + rng.choice(["", "-_.", "+/"])
    return "".join([rng.choice(string.digits), *rng.choices(letters, k=rng.randint(22, 40)), "Z"])


def shows(secret, text):
    return any(secret[at : at + 8] in text for at in range(len(secret) - 7))


@pytest.mark.parametrize("seed", range(10))
def test_a_secret_is_masked_in_any_form_however_that_is_quoted_or_cut(seed):
    rng = random.Random(seed)
    for form in FORMS:
        for quoting in QUOTINGS:
            secret = new_secret(rng)
            argument = form(rng.choice(NAMES), secret)
            text = quoting(argument)
            masked = Redactor().text(text)
            assert not shows(secret, masked), (text, masked)
            assert not shows(secret, Redactor().text(masked))
            if "://app" not in text:  # without its @, a URL's password looks like a port
                cut = text[: rng.randrange(len(text))]
                assert not shows(secret, Redactor().text(cut)), cut
            knowing, start = Redactor().learn({"body": argument}), rng.randrange(10)
            for quoted in (secret, secret[:20], secret[-8:], secret[start : start + 12]):
                assert knowing.text(f"refused {quoted}!") == f"refused {MASK}!", argument


@pytest.mark.parametrize(
    "expected",
    [
        "client_secret=§&grant_type=client_credentials",
        "password=§&username=ada",
        "host=db password=§ port=5432",
        "Authorization: §\nAccept: json",
        '{"card_number": §, "cvv": §, "amount": 12, "token": null}',
        "login(user='ada', password=§, tries=3)",
        "Invalid API key: § was given",
        "AccountName=shop;AccountKey=§;EndpointSuffix=core.test",
        "<a><Token>§</Token><id>7</id></a>",
        "sent Bearer § to it",
        "-----BEGIN RSA PRIVATE KEY-----§-----END RSA PRIVATE KEY-----",
        "redis://§@cache:6379/0",
    ],
)
def test_only_the_secret_goes(expected):
    assert Redactor().text(expected.replace("§", "4111111111111111")) == expected.replace("§", MASK)


@pytest.mark.parametrize(
    "text",
    [
        "jwt.exceptions.ExpiredSignatureError: Signature has expired",
        "botocore.exceptions.NoCredentialsError: Unable to locate credentials",
        "shop.TokenExpired: Please sign in again",
        "Invalid token: it has expired",
        "Error 111 connecting to auth-db:5432. See http://auth:8000/help or auth.py:12",
        "max_tokens=500&author=ada&key=",
        "Bearer authentication is required, as in <token>.",
        "<Token object at 0x7f> has no secret",
        "KeyError: 'password'",
    ],
)
def test_ordinary_text_stays(text):
    assert Redactor().text(text) == text


def test_a_tracebacks_source_lines_stay():
    def call(token):
        raise OSError(f"token={token}")

    try:
        call(token=str(12345))
    except OSError as error:
        trace = capture(error).traceback
    assert ("call(token=str(12345))" in trace, trace.endswith(f"OSError: token={MASK}\n")) == (True, True)


def test_what_a_secret_has_in_common_with_other_values_stays():
    secrets = {"email": "robot@example.test", "uri": "https://login.example.test/x", "word": "password123"}
    text = "No password for ada@example.test at https://login.example.test/help"
    assert Redactor().learn({"credentials": secrets}).text(text) == text


class Counting:
    """Stands for a pattern, and counts the characters that its searches pass."""

    def __init__(self, pattern, passed):
        self.pattern, self.passed = pattern, passed

    def search(self, text, start=0):
        found = self.pattern.search(text, start)
        self.passed.append((found.end() if found else len(text)) - start + 1)
        return found

    def finditer(self, text):
        self.passed.append(len(text))
        return self.pattern.finditer(text)

    def __getattr__(self, name):
        self.passed.append(1)
        return getattr(self.pattern, name)


PATTERNS = {name: value for name, value in vars(fields).items() if isinstance(value, re.Pattern)}


def test_no_pattern_repeats_without_a_limit():
    """So one try at one place takes a bounded time."""
    for name, pattern in PATTERNS.items():
        signs = re.sub(r"\\.|\[(?:\\.|[^\]\\])+\]", "", pattern.pattern)
        assert not re.search(r"[*+]|,\}", signs), name


def test_the_work_grows_as_the_text_does(monkeypatch):
    passed, rng = [], random.Random(0)
    for name, pattern in PATTERNS.items():
        monkeypatch.setattr(fields, name, Counting(pattern, passed))
    bits = [
        "pin",
        "=",
        ": ",
        '"',
        "'",
        "\\",
        "{",
        "[",
        "<pin>",
        "<pin",
        ">",
        " ",
        "\n",
        ";",
        "%3D",
        "://",
        "a",
    ]
    units = ['"pin": "', '"pin": {', "<pin>", "<pin> ", "pin=", "pin: ", "pin%3D", "\\", "Bearer 1"]
    for unit in [*units, *("".join(rng.choices(bits, k=rng.randint(2, 6))) for _ in range(150))]:
        work = []
        for times in (200, 800):
            passed.clear()
            Redactor().text(unit * times)
            work.append(sum(passed))
        assert work[1] <= 4.2 * work[0], unit


@pytest.mark.long
def test_a_planted_secret_shows_nowhere(make_site, key, caplog, monkeypatch):
    monkeypatch.setattr(conditions, "QUIET_FOR", 0)
    caplog.set_level(logging.DEBUG, "celery_retrykit")
    rng, secrets = random.Random(1), []
    with make_site("memory://", retrykit={"MAIL_ADMINS": True}) as site:
        for number, form in enumerate(FORMS):
            own, servers = new_secret(rng), new_secret(rng)
            secrets += [own, servers]
            body = form(rng.choice(NAMES), own)
            error = f"{own[:20]} is refused\n{rng.choice(QUOTINGS)(form(rng.choice(NAMES), servers))}"
            mail.apply((f"{key}{number}", body), task_id=f"labelled{number}")
            quoting_task.apply((body, error.encode().hex()), task_id=f"quoting{number}")
            envelope = compose(mail, f"parked{number}", (key, body), {})
            park(site.runtime, site.runtime.parking[0], envelope, Wait(2**32))
        pause("other", key=f"api_key={secrets[0]}")
        FailedJob.objects.filter(task_id="labelled0").requeue(rate=1)
        delivery.send_alerts(site.runtime)

        ada = Person("ada")
        tabs = ["overview", "incidents", "batches", "waiting", "breakers", "pauses", "activity"]
        addresses = ["", "waiting/?confirm=cancel", *(f"{tab}/" for tab in tabs)]
        addresses += [f"{job.pk}/change/" for job in FailedJob.objects.all()]
        addresses += [f"waiting/job/{job.key}/" for job in site.runtime.parking[0].waiting()]
        seen = {address: ada.open(address).response.text for address in addresses}
        seen["confirmation"] = ada.ask("requeue", FailedJob.objects.all()).response.text
        listings = ["list", "waiting", "batches", "activity", "pause"]
        commands = [["export"], *([name, *more] for name in listings for more in ([], ["--json"]))]
        commands += [["show", job.task_id] for job in FailedJob.objects.all()]
        for words in commands:
            code, seen[" ".join(words)] = run(*words)
            assert code == 0, words
        (alert,) = outbox.outbox
        ours = [record.getMessage() for record in caplog.records if record.name == "celery_retrykit"]
        seen |= {"alert": alert.subject + alert.body, "log": "\n".join(ours)}
    assert all(MASK in seen[place] for place in ("", "waiting/", "export", "alert", "log"))
    assert [place for place, text in seen.items() if any(shows(each, text) for each in secrets)] == []


def test_a_label_that_has_become_secret_is_masked_for_a_waiting_job(local, key):
    park(local.runtime, local.runtime.parking[0], compose(mail, "id", (key, EMAIL), {}), Wait(2**32))
    assert EMAIL in Person("ada").open("waiting/?confirm=cancel")
    with beside(local, REDACT=["email"]):
        assert "planted" not in Person("ada").open("waiting/?confirm=cancel").response.text
        assert "planted" not in run("waiting", "--json")[1]
