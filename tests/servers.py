"""Servers of the tests' own, on loopback."""

import socket
import threading
import time
from contextlib import contextmanager


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(app):
    """The address of an ASGI application that runs on a thread."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_level="critical"))
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    try:
        until(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
