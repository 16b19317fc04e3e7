"""An address on loopback that leads to whichever server a test says, as a name does after a failover."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


def _pump(source, sink, delay):
    with suppress(OSError):
        while data := source.recv(65536):
            time.sleep(delay)
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target.port)) as upstream:
            threading.Thread(
                target=_pump, args=(upstream, self.request, self.server.delay), daemon=True
            ).start()
            _pump(self.request, upstream, self.server.delay)


@contextmanager
def relay(target, delay=0):
    """Setting `target` on what this yields affects new connections only."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.target, server.delay, server.daemon_threads = target, delay, True
        server.url = f"redis://127.0.0.1:{server.server_address[1]}/0"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
