"""A front end whose tower is behind a service."""

import asyncio
import io
import os
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

from mmproj import builders, errors
from mmproj.encoding.calls import EncodingCalls, Request
from mmproj.encoding.recipe import Recipe
from mmproj.errors import MmprojError, ServiceError
from mmproj.media.cells import source_in
from mmproj.plumbing.threads import ahead
from mmproj.prompt import Prompt
from mmproj.prompt.messages import Message
from mmproj.prompt.towers import TowerSample
from mmproj.serving.client import Client
from mmproj.serving.description import PROTOCOL, Described
from mmproj.serving.dispatcher import ITEM
from mmproj.serving.wire import EDITION, body_of
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding, load_embedding

TOKEN_VARIABLE = "MMPROJ_TOKEN"
IN_FLIGHT = 32
"""For one list, and for the coroutines of one client."""
_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}


def connect(url: str, token: str | None = None, *, timeout: float = 600) -> "Remote":
    """A front end that leaves the encoding to `mmproj serve`. It needs no checkpoint of its own.

    Args:
        url: Such as "http://127.0.0.1:8300".
        token: By default that in the environment, as MMPROJ_TOKEN.
        timeout: The seconds to wait for a reply, and to keep trying a service whose queue is full.

    Raises:
        ServiceError: If the service cannot be reached, or refuses the token.

    Example:
        front = mmproj.connect("http://127.0.0.1:8300")
        front.encode_image("photo.jpg").tensor
    """
    client = _client_for(url, token, timeout)
    reply, described = client.request("GET", "/model"), None
    if not reply.is_success:
        raise _error(client, reply)
    with suppress(ValueError):
        described = reply.json()
    if not isinstance(described, dict) or described.get("protocol") != PROTOCOL:
        raise ServiceError(f"{url} is not a service of this version of mmproj")
    return Remote(client, token, described, timeout)


def _client_for(url: str, token: str | None, timeout: float) -> Client:
    return Client(url, token or os.environ.get(TOKEN_VARIABLE), timeout)


class Remote(EncodingCalls):
    """Encodes and prepares as a FrontEnd does, with embeddings on the CPU. `connect` makes one; threads may share it.

    Attributes:
        modalities: Those that the model takes.
        fingerprint: That of the service's front end.
        settings: Those of the service's front end.
    """

    def __init__(self, client: Client, token: str | None, described: dict[str, Any], timeout: float) -> None:
        checkpoint = Described(client.url, described["files"])
        config = builders.with_options(checkpoint.config, described["options"])
        self.settings: dict[str, Any] = described["settings"]
        dialect = None if self.settings["features"] else builders.dialect_of(config)
        model = checkpoint, config, builders.modalities(config), described["fingerprint"]
        super().__init__(*model, _is_not_known, dialect, TowerSample.from_json(described["tower"]))
        self._client, self._timeout, self._edition = client, timeout, described["edition"]
        self._most_bytes: int = described["limits"]["bytes"]
        self._address = client.url, token

    @cached_property
    def _client(self) -> Client:
        return _client_for(*self._address, self._timeout)

    @cached_property
    def _recipes(self) -> dict[tuple[Modality, bool], Recipe]:
        return {}

    @cached_property
    def _threads(self) -> Callable[[int], ThreadPoolExecutor]:
        """By process, since a forked one has none of its parent's."""
        return cache(lambda process: ThreadPoolExecutor(IN_FLIGHT, "mmproj"))

    async def encode_async(self, modality: Modality, source: Any, *, return_exceptions: bool = False) -> Any:
        """`encode`, for asyncio."""
        return await self._off_the_loop(partial(self.encode, modality, source, return_exceptions=return_exceptions))

    async def prepare_async(self, messages: Sequence[Message], **options: Any) -> Prompt:
        """`prepare`, for asyncio."""
        return await self._off_the_loop(partial(self.prepare, messages, **options))

    async def _off_the_loop[T](self, call: Callable[[], T]) -> T:
        """Reading files and tokenising would hold the loop up. asyncio's own threads are too few to fill a batch."""
        return await asyncio.wrap_future(self._threads(os.getpid()).submit(call))

    def _recipe(self, modality: Modality, is_alone: bool) -> Recipe:
        if (modality, is_alone) not in self._recipes:
            config = self.config if is_alone else builders.among_several(self.config, modality)
            self._recipes[modality, is_alone] = Recipe(config, modality, self.settings["features"])
        return self._recipes[modality, is_alone]

    def _results(self, requests: Sequence[Request], return_exceptions: bool = False) -> list[Any]:
        def result(request: Request) -> Embedding | MmprojError:
            try:
                return self._embedding(request)
            except MmprojError as error:
                named = type(error)(f"{request.name}: {str(error).removeprefix(f'{ITEM}: ')}")
                if return_exceptions:
                    return named
                raise named from error.__cause__

        return list(ahead(result, requests, IN_FLIGHT) if len(requests) > 1 else map(result, requests))

    def _embedding(self, request: Request) -> Embedding:
        geometry = self._recipe(request.modality, request.is_alone).geometry
        body = body_of(request.modality, source_in(request.source), geometry, self._most_bytes)
        query = [("range", f"{start!r},{end!r}") for start, end in body.ranges]
        query += [("among_several", "")] * (not request.is_alone)
        parts = {
            "content": body.content,
            "params": query,
            "headers": {"content-type": body.kind, EDITION: self._edition},
        }
        deadline, pause = time.monotonic() + self._timeout, 0.05
        while (reply := self._client.request("POST", f"/encode/{request.modality}", **parts)).status_code == 503:
            if time.monotonic() + (pause := min(2 * pause, 5)) > deadline:
                break
            time.sleep(random.uniform(pause / 2, pause))  # or all who were refused would come back together
        if not reply.is_success:
            raise _error(self._client, reply)
        return load_embedding(io.BytesIO(reply.content))

    def __repr__(self) -> str:
        return f"<Remote {self.config.model_type} for {', '.join(self.modalities)} at {self._client.url}>"


def _is_not_known(embedding: Embedding) -> bool:
    """It takes the weights to recognise an embedding from a store of version 1."""
    return False


def _error(client: Client, reply: Any) -> MmprojError:
    with suppress(KeyError, TypeError, ValueError):
        return _ERRORS[reply.json()["error"]](reply.json()["message"])
    return client.refusal(reply)
