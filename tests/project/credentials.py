"""Providers of credentials for Redis, as cloud services have them."""

import threading
import time

from redis import credentials

from tests.support import ledger


class Shop(credentials.CredentialProvider):
    def get_credentials(self):
        return "shop", "p@ss/"


class Rotating(getattr(credentials, "StreamingCredentialProvider", object)):
    """Signs in as "old". Once the ledger says so, it hands out a token for "new"."""

    def __init__(self):
        self.user = "old"

    def get_credentials(self):
        return self.user, "secret"

    def on_next(self, callback):
        threading.Thread(target=self._rotate, args=(callback,), daemon=True).start()

    def _rotate(self, callback):
        from redis.auth.token import SimpleToken  # as its base class, only in a later redis-py

        while not ledger.read("rotate"):
            time.sleep(0.05)
        self.user = "new"
        callback(SimpleToken("secret", -1, time.time() * 1000, {"oid": "new"}))

    def on_error(self, callback):
        pass

    def is_streaming(self):
        return True
