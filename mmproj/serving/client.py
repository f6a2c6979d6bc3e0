"""Requests to a server that the caller has named."""

import os
import weakref
from functools import partial
from typing import Any

from mmproj.errors import ServiceError


class Client:
    """Threads may share it. `patience` is the seconds that a reply may take."""

    def __init__(self, url: str, token: str | None, patience: float | None) -> None:
        from huggingface_hub.utils import httpx  # slow to load

        if not isinstance(url, str) or not url.startswith(("http://", "https://")):
            raise ServiceError(f"{url!r} is not an address such as http://127.0.0.1:8000")
        self.url, self._faults = url.rstrip("/"), (httpx.HTTPError, httpx.InvalidURL)
        self._new_session = partial(
            httpx.Client,
            headers={"Authorization": f"Bearer {checked_token(token)}"} if token else {},
            # A proxy that the environment names cannot reach this machine's loopback, and must not see the token.
            mounts=dict.fromkeys(["all://localhost", "all://127.0.0.1", "all://[::1]"]),
            timeout=httpx.Timeout(patience, connect=10),
            # uvicorn closes a connection after five idle seconds. One that is closing must not be used again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=3),
        )
        self._sessions: dict[int, Any] = {}

    def request(self, method: str, path: str, **parts: Any) -> Any:
        try:
            return self._session().request(method, self.url + path, **parts)
        except self._faults as error:
            raise ServiceError(f"{self.url} gave no answer: {error or type(error).__name__}") from error

    def _session(self) -> Any:
        """One for each process. Forked workers on the same connections would get each other's replies."""
        if (process := os.getpid()) not in self._sessions:
            weakref.finalize(self, self._sessions.setdefault(process, self._new_session()).close)
        return self._sessions[process]

    def refusal(self, reply: Any) -> ServiceError:
        return ServiceError(f"{self.url} answered {reply.status_code} {reply.reason_phrase}: {reply.text[:300]}")


def checked_token(token: str) -> str:
    """One that was read from a file ends in a newline."""
    if not (token := token.strip()) or not (token.isascii() and token.isprintable()):
        raise ServiceError("a token must be one line of ASCII, and not empty")
    return token
