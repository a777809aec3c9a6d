"""A web server on loopback that answers as a test tells it to, and keeps what is posted to it."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread


@dataclass
class Receiver:
    """With a `status` of None, it hangs until the test ends."""

    url: str = ""
    status: int | None = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b"ok"
    posts: list = field(default_factory=list)


@contextmanager
def receiving():
    receiver, closing = Receiver(), Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            receiver.posts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.do_GET()

        def do_GET(self):
            if receiver.status is None:
                closing.wait()
                return
            self.send_response(receiver.status)
            for name, value in {**receiver.headers, "content-length": len(receiver.body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(receiver.body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield receiver
        finally:
            closing.set()
            server.shutdown()
