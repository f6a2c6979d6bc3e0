"""Requests to the Hub that outlast a flaky network."""

import re
import time
from collections.abc import Callable, Iterator

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from mmproj.errors import CheckpointError

WAITS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
"""The seconds before each new try. They start again whenever some bytes have come."""
_LONGEST_WAIT = 300
"""The Hub counts requests in windows of five minutes."""


def may_pass(error: BaseException | None) -> bool:
    """Whether a later try could do better."""
    if isinstance(error, errors.LocalEntryNotFoundError):  # the Hub's client wraps the real cause in this
        return may_pass(error.__cause__)
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, httpx.TransportError)


def _wait_or_raise(error: Exception, waits: Iterator[float]) -> None:
    if not may_pass(error) or (wait := next(waits, None)) is None:
        raise error
    if isinstance(error, errors.HfHubHTTPError):
        headers = error.response.headers
        if asked := re.search(r"^\d+$|(?<=;t=)\d+", headers.get("Retry-After") or headers.get("RateLimit", "")):
            wait = max(wait, min(int(asked[0]), _LONGEST_WAIT))
    time.sleep(wait)


def patiently[T](request: Callable[[], T]) -> T:
    """The request's result, tried again after each fault that may pass."""
    waits = iter(WAITS)
    while True:
        try:
            return request()
        except Exception as error:
            _wait_or_raise(error, waits)


def byte_range(url: str, start: int, stop: int, way_out: str) -> Iterator[bytes]:
    """A part of a file. A transfer that breaks goes on from where it broke."""
    waits = iter(WAITS)
    while start < stop:
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        try:
            with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
                hf_raise_for_status(reply)
                if not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-{stop - 1}/"):
                    raise CheckpointError(f"the server did not send bytes {start} to {stop} of {url}; {way_out}")
                for chunk in filter(None, reply.iter_bytes()):
                    if (start := start + len(chunk)) > stop:
                        raise CheckpointError(f"the server sent more of {url} than it was asked for; {way_out}")
                    waits = iter(WAITS)
                    yield chunk
            if start < stop:
                raise httpx.ReadError("the download broke off; load again to go on with it")
        except Exception as error:
            _wait_or_raise(error, waits)
