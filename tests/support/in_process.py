"""Serve the API from a thread of the test, with no worker."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from service.api.app import create_app
from service.broker import prepare_broker


@contextmanager
def serving(settings, engine):
    """Gives the port."""
    prepare_broker(settings)
    server = uvicorn.Server(uvicorn.Config(create_app(settings, engine), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Else a reply's body waits for the client to acknowledge its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
