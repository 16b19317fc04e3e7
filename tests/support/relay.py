"""An address on loopback that leads to whichever server a test says, as a name does after a failover."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


def _pump(source, sink, delay, is_dead):
    with suppress(OSError):
        while data := source.recv(65536):
            time.sleep(delay)
            if not is_dead.is_set():
                sink.sendall(data)
    with suppress(OSError):
        if not is_dead.is_set():
            sink.shutdown(socket.SHUT_RDWR)


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        how = self.server.delay, self.server.is_dead
        with socket.create_connection(("127.0.0.1", self.server.target.port)) as upstream:
            threading.Thread(target=_pump, args=(upstream, self.request, *how), daemon=True).start()
            _pump(self.request, upstream, *how)
            with suppress(OSError):
                upstream.shutdown(socket.SHUT_RDWR)


class _Relay(socketserver.ThreadingTCPServer):
    def go_silent(self):
        """The connections that are open stay open, and carry nothing. New ones work."""
        old, self.is_dead = self.is_dead, threading.Event()
        old.set()


@contextmanager
def relay(target, delay=0):
    """Setting `target` on what this yields affects new connections only."""
    with _Relay(("127.0.0.1", 0), _Handler) as server:
        server.target, server.delay, server.daemon_threads = target, delay, True
        server.is_dead = threading.Event()
        server.url = f"redis://127.0.0.1:{server.server_address[1]}/0"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
