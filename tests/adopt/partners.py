"""A mail server and a webhook's receiver on loopback, which are down until they are told otherwise."""

import json
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Partners:
    def __init__(self):
        self.are_up = False
        #: The recipient of each mail that was taken, and the order's code of each webhook.
        self.mails, self.webhooks = [], []
        #: While this is clear, a webhook that has arrived gets no answer.
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.mail_port = self.webhook_port = 0


@contextmanager
def serving():
    partners = Partners()

    class Mail(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n" if partners.are_up else b"421 down\r\n")
            for line in self.rfile if partners.are_up else ():
                if line.upper().startswith(b"RCPT"):
                    recipient = line.decode().partition("<")[2].partition(">")[0]
                elif line.upper().startswith(b"DATA"):
                    self.wfile.write(b"354 go on\r\n")
                    list(iter(self.rfile.readline, b".\r\n"))
                    partners.mails.append(recipient)
                self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            event, is_taken = (
                json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
                partners.are_up,
            )
            if is_taken:
                partners.webhooks.append(event["code"])
            partners.may_answer.wait(25)
            self.send_response(200 if is_taken else 503)
            self.end_headers()

        def log_message(self, *_):
            pass

    address = ("127.0.0.1", 0)
    with (
        socketserver.ThreadingTCPServer(address, Mail) as mail,
        ThreadingHTTPServer(address, Webhook) as webhook,
    ):
        partners.mail_port, partners.webhook_port = mail.server_address[1], webhook.server_address[1]
        for server in (mail, webhook):
            threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield partners
        finally:
            for server in (mail, webhook):
                server.shutdown()
