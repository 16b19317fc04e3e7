import pytest
from django.test import override_settings

from celery_retrykit import Retrier
from celery_retrykit.redaction import MASK, Redactor, by_name
from django_retrykit.models import FailedJob
from tests.admin.conftest import JOBS, staff  # noqa: F401
from tests.project import tasks


@pytest.mark.parametrize(
    "name",
    [
        "api_token",
        "PASSWORD",
        "X-Api-Key",
        "clientSecret",
        "Authorization",
        "auth",
        "card_pin",
        "iban",
        "admin_tokens",
        "input_token",
    ],
)
def test_secret_names(name):
    assert Redactor(["IB*"]).is_secret(name)


@pytest.mark.parametrize(
    "name",
    [
        "author",
        "shipping",
        "key",
        "partner_id",
        "passenger",
        "design",
        "max_tokens",
        "maxOutputTokens",
        "token_count",
    ],
)
def test_ordinary_names(name):
    assert not Redactor().is_secret(name)


def test_values_are_masked_at_any_depth_and_wherever_they_appear():
    arguments = {
        "order": {"items": [{"note": "uses s3cr/et too", "Token": "s3cr/et"}], "id": 7},
        "headers": [("Authorization", "Bearer abc123"), ("Accept", "json")],
        "credentials": {"user": "robot", "key": b"raw\xff"},
        "url": "https://me:hunter2@example.test/?page=2&api_key=k3y9",
    }
    redactor = Redactor().learn(arguments)
    assert redactor.value(arguments) == {
        "order": {"items": [{"note": f"uses {MASK} too", "Token": MASK}], "id": 7},
        "headers": [["Authorization", MASK], ["Accept", "json"]],
        "credentials": MASK,
        "url": f"https://{MASK}@example.test/?page=2&api_key={MASK}",
    }
    for leak in ("s3cr/et", "s3cr%2Fet", "abc123", "robot", r"raw\xff", "hunter2", "k3y9"):
        assert redactor.text(f"refused {leak}!") == f"refused {MASK}!"


def test_secrets_that_are_no_argument():
    text = "amqp://u:p@ss@host/ {'password': 'a b', 'user': 'c'} token=\"d\""
    assert (
        Redactor().text(text) == f"amqp://{MASK}@host/ {{'password': '{MASK}', 'user': 'c'}} token=\"{MASK}\""
    )


def test_positional_arguments_get_their_names():
    assert by_name(["a", "*tokens"], [1, 2, 3], {"b": 4}) == {"a": 1, "tokens[0]": 2, "tokens[1]": 3, "b": 4}
    assert by_name([], [1], {}) == {"#1": 1}


def test_log_lines(retrykit, caplog):
    def call(user, password, iban):
        raise OSError(f"{user} {password} {iban}")

    policy = {"redact": "iban", "retry_if": lambda error: int(str(error))}
    with pytest.raises(OSError, match="hunter2"):
        Retrier(policy).call(call, "robot", "hunter" + "2", iban="DE" + "89")
    assert f"robot {MASK} {MASK}" in caplog.text
    assert "hunter2" not in caplog.text
    assert "DE89" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, f"HTTP 500 on page {MASK}"),
        ({"NEVER_REDACT": ["PAGE_*"]}, "HTTP 500 on page next7"),
        ({"NEVER_REDACT": "page_token", "REDACT": "page_token"}, f"HTTP 500 on page {MASK}"),
    ],
)
def test_names_that_only_look_secret(local, staff, key, settings, text):  # noqa: F811
    with override_settings(RETRYKIT=settings):
        tasks.play.apply((key, ["fail:HTTP 500 on page next7"]), {"max_tokens": 500, "page_token": "next7"})
        job = FailedJob.objects.get()
        assert job.exception_message == text
        page = staff("view").get(f"{JOBS}{job.pk}/change/").text
    assert text in page


def test_many_secrets_are_masked_like_a_few():
    records = [
        {"token": f"tok_{number:05}", "note": f"was tok_{number:05}, pin 7x"} for number in range(1500)
    ]
    redactor = Redactor().learn({"pin": "7x", "records": records})
    assert {record["note"] for record in redactor.value(records)} == {f"was {MASK}, pin {MASK}"}
    assert redactor.text("tok_ and 17x") == "tok_ and 17x"
