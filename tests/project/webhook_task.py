"""The webhook of the incident."""

import urllib.request

from celery import shared_task

from celery_retrykit import RetryTask

POLICY = {"max_attempts": 4, "backoff": {"initial": "300ms"}, "retry_on_status": [429, "5xx"]}


@shared_task(name="webhook", base=RetryTask, policy=POLICY)
def webhook(url, order_id, amount, currency, api_token):
    address = f"{url}/globex/orders/{order_id}?amount={amount:.2f}&currency={currency}&t={api_token}"
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, b"").close()
    except urllib.error.HTTPError as error:
        error.msg += f" for {address}"
        raise
