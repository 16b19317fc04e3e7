"""The shop's partners: one HTTP server on loopback, with a partner for each first part of the path."""

import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

REQUESTS_A_SECOND = 20


class Partners(ThreadingHTTPServer):
    """acme fails now and then; globex takes 20 requests a second; any partner in `down` answers 503."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down: set[str] = set()
        #: Paths that answer 503 the next time.
        self.fail_once: set[str] = set()
        #: The time, path and status of each request.
        self.log: deque[tuple[float, str, int]] = deque(maxlen=100_000)
        self._seen: Counter[str] = Counter()
        self._recent: deque[float] = deque(maxlen=REQUESTS_A_SECOND)
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def answer(self, address: str) -> int:
        url = urlsplit(address)
        with self._lock:
            status = self._status(url.path, parse_qs(url.query).get("currency", ["EUR"])[0])
            self.log.append((time.time(), url.path, status))
        return status

    def _status(self, path: str, currency: str) -> int:
        _, partner, _, number = path.split("/")
        if currency != "EUR":
            return 422
        if partner in self.down or path in self.fail_once:
            self.fail_once.discard(path)
            return 503
        if partner == "acme":  # order 1 fails once, order 2 twice, and so on
            self._seen[path] += 1
            return 502 if self._seen[path] <= int(number) % 5 else 200
        if partner == "globex":
            if len(self._recent) == REQUESTS_A_SECOND and time.monotonic() - self._recent[0] < 1:
                return 429
            self._recent.append(time.monotonic())
        return 423 if partner == "carrier" else 200


class _Handler(BaseHTTPRequestHandler):
    server: Partners

    def do_POST(self) -> None:
        self.send_response(self.server.answer(self.path))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
