import socket
from contextlib import contextmanager
from threading import Thread

import uvicorn

from gpuplan.web.app import create_app


@contextmanager
def serve(settings, clock):
    """The real application on a free loopback port. It yields its address."""
    server = uvicorn.Server(uvicorn.Config(create_app(lambda: settings, clock), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()
