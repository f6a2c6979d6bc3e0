"""The encoder as an ASGI application. It keeps nothing between requests, so any replica can answer any of them."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mmproj.encoding.frontend import FrontEnd
from mmproj.errors import MmprojError, ServiceError
from mmproj.serving import guard
from mmproj.serving.client import checked_token
from mmproj.serving.description import describe, edition_of
from mmproj.serving.dispatcher import Dispatcher
from mmproj.serving.limits import BODIES_HELD, Limits
from mmproj.serving.wire import ARRAYS, EDITION, FILE, Body, check_bytes

_CHUNK = 1 << 20


def application(front: FrontEnd, token: str | None = None, limits: Limits = Limits()) -> Starlette:  # noqa: B008
    """The service for a front end, to run on any ASGI server. Without a token it serves only its own machine."""
    service = _Service(front, None if token is None else checked_token(token), limits)
    routes = [
        Route("/health", lambda request: JSONResponse({"status": "ok"})),
        Route("/metrics", _Endpoint(service, service.metrics), methods=["GET"]),
        Route("/model", _Endpoint(service, service.model), methods=["GET"]),
        Route("/encode/{modality}", _Endpoint(service, service.encode), methods=["POST"]),
    ]
    return Starlette(routes=routes)


class _Refusal(ServiceError):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class _Service:
    """What the endpoints do. Each sends its own reply, so that a request keeps its place until that has gone."""

    def __init__(self, front: FrontEnd, token: str | None, limits: Limits) -> None:
        self.token, self._limits, self._edition = token, limits, edition_of(front)
        self._description = json.dumps(describe(front) | {"limits": asdict(limits)}).encode()
        self._open = self._held = 0

        self._registry = kept = CollectorRegistry()
        ProcessCollector(registry=kept)
        self.answered = Counter("mmproj_requests", "Requests, by the status of their reply", ["status"], registry=kept)
        self._seconds = Histogram("mmproj_encode_seconds", "From a request's body to its embedding", registry=kept)
        sizes = Histogram("mmproj_batch_items", "Items in a batch", buckets=[2**n for n in range(9)], registry=kept)
        Gauge("mmproj_open_requests", "Requests in progress", registry=kept).set_function(lambda: self._open)
        self._dispatcher = Dispatcher(front, limits.tokens, sizes.observe)

    async def metrics(self, request: Request, send: Send) -> None:
        await self._reply(send, generate_latest(self._registry), CONTENT_TYPE_LATEST)

    async def model(self, request: Request, send: Send) -> None:
        await self._reply(send, self._description, "application/json")

    async def encode(self, request: Request, send: Send) -> None:
        if request.headers.get(EDITION, self._edition) != self._edition:
            raise _Refusal(409, "the service now has another model or other settings; connect again")
        if not (length := request.headers.get("content-length", "")).isdecimal():
            raise _Refusal(411, "a request must state its Content-Length")
        check_bytes(int(length), self._limits.bytes)
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            # A decoder of audio would skip the form's own lines, and join all its files into one.
            raise _Refusal(415, "the body must be the file itself, as curl --data-binary sends it, and not a form")
        ranges, is_alone = _options(request)
        kind = ARRAYS if request.headers.get("content-type") == ARRAYS else FILE
        with self._place(int(length)):
            try:
                content = await asyncio.wait_for(request.body(), self._limits.seconds)
            except TimeoutError:
                raise _Refusal(408, f"the request took over {self._limits.seconds} s to arrive") from None
            with self._seconds.time():
                work = self._dispatcher.encode(request.path_params["modality"], Body(content, kind, ranges), is_alone)
                embedding = await _while_connected(request, work)
            await self._reply(send, embedding, ARRAYS)

    @contextmanager
    def _place(self, length: int) -> Iterator[None]:
        if self._open >= self._limits.queue or self._held + length > BODIES_HELD * self._limits.bytes:
            raise _Refusal(503, "the service's queue is full")
        self._open, self._held = self._open + 1, self._held + length
        try:
            yield
        finally:
            self._open, self._held = self._open - 1, self._held - length

    async def _reply(self, send: Send, content: bytes | bytearray, kind: str) -> None:
        """In chunks, or the server would hold all of it for a client that has stopped reading."""
        headers = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(content))]
        try:
            async with asyncio.timeout(self._limits.seconds):
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                for at in range(0, len(content), _CHUNK):
                    chunk, more = bytes(memoryview(content)[at : at + _CHUNK]), at + _CHUNK < len(content)
                    await send({"type": "http.response.body", "body": chunk, "more_body": more})
        except TimeoutError:
            raise ClientDisconnect from None


class _Endpoint:
    """One of a service's, behind its guard. An error of ours goes back by the name of its class."""

    def __init__(self, service: _Service, answer: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._service, self._answer = service, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status = Request(scope, receive), 500
        try:
            if reason := guard.refusal(request, self._service.token):
                raise _Refusal(401, f"the service refuses, since {reason}")
            await self._answer(request, send)
            status = 200
        except ClientDisconnect:
            status = 499  # by custom, for a client that has left
        except MmprojError as error:
            status = error.status if isinstance(error, _Refusal) else 413 if isinstance(error, ServiceError) else 422
            public = next(kind for kind in type(error).__mro__ if kind.__module__ == MmprojError.__module__)
            await JSONResponse({"error": public.__name__, "message": str(error)}, status)(scope, receive, send)
        finally:
            self._service.answered.labels(status).inc()


def _options(request: Request) -> tuple[tuple[tuple[float, float], ...], bool]:
    """From `?range=60,90&among_several`."""
    query = request.query_params
    with suppress(ValueError):
        ranges = tuple(
            (float(start), float(end)) for start, end in (each.split(",") for each in query.getlist("range"))
        )
        if query.keys() <= {"range", "among_several"} and not query.get("among_several"):
            return ranges, "among_several" not in query
    raise _Refusal(400, "the query may have range=START,END in seconds, and among_several")


async def _while_connected(request: Request, work: Awaitable[bytearray]) -> bytearray:
    """Once a request's body has been read, the only message that can follow is that its client has left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
