"""Who may use a service: anyone with its token or, where it has none, programs on its own machine."""

import hmac
from contextlib import suppress
from ipaddress import ip_address

from starlette.requests import Request


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ip_address(host or "").is_loopback
    return False


def refusal(request: Request, token: str | None) -> str | None:
    """Why this request may not come in."""
    if token is not None:
        given = request.headers.get("authorization", "")
        is_right = hmac.compare_digest(given.encode(), f"Bearer {token}".encode())
        return None if is_right else "its token is missing or wrong; pass token=, or set MMPROJ_TOKEN"
    # A web page can make the browser on this machine send requests. Those have an origin, or the page's own host.
    is_local = request.client is not None and is_loopback(request.client.host) and is_loopback(request.url.hostname)
    if is_local and "origin" not in request.headers:
        return None
    return "it has no token, so it serves only programs on its own machine; start it with MMPROJ_TOKEN set"
