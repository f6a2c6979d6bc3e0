"""From many clients' requests to the one batcher. Equal ones share their work, and work that nobody waits for stops."""

import asyncio
import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

from mmproj.encoding.batcher import Batcher
from mmproj.encoding.calls import Request
from mmproj.encoding.frontend import FrontEnd, Work
from mmproj.errors import ServiceError
from mmproj.plumbing.threads import WORKERS
from mmproj.serving.wire import Body, source_of
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding

ITEM = "the item"
"""What errors call it. A client puts its own name for it in this one's place."""
_BATCHES_AHEAD = 2
"""Decoding pauses while this much waits for the device, since pixels take far more memory than files."""


class _Turn(Work):
    """Work in the batcher's queue."""

    encoded: Future[None]


class _Queue(SimpleQueue[_Turn | None]):
    def get(self, block: bool = True, timeout: float | None = None) -> _Turn | None:
        """The next turn that is still wanted."""
        while (turn := super().get(block, timeout)) is not None and not turn.encoded.set_running_or_notify_cancel():
            pass
        return turn


def _run_batches(queue: _Queue, on_batch: Callable[[int], None]) -> None:
    # No request waits for company. Under load, the next batch gathers while this one runs.
    for window in Batcher(deadline=0).run_queue(queue):
        on_batch(len(window))
        while window:  # emptied, so that an idle service holds nothing
            window.pop(0).encoded.set_result(None)


@dataclass
class _Shared:
    reply: asyncio.Task[bytearray]
    waiting: int = 0


class Dispatcher:
    """It belongs to one event loop. `on_batch` is told how many items each batch had."""

    def __init__(self, front: FrontEnd, most_tokens: int, on_batch: Callable[[int], None]) -> None:
        self._front, self._most_tokens, self._queue = front, most_tokens, _Queue()
        self._in_flight: dict[Hashable, _Shared] = {}
        self._decoders, self._decoding = ThreadPoolExecutor(WORKERS, "mmproj"), asyncio.Semaphore(WORKERS)
        self._batches_waiting, self._has_drained = 0.0, asyncio.Event()
        threading.Thread(target=_run_batches, args=(self._queue, on_batch), daemon=True).start()
        weakref.finalize(self, self._queue.put, None).atexit = False

    async def encode(self, modality: Modality, body: Body, is_alone: bool) -> bytearray:
        """The embedding as a safetensors file."""
        digest = (await asyncio.to_thread(hashlib.sha256, body.content)).digest()
        if (key := (modality, digest, body.kind, body.ranges, is_alone)) not in self._in_flight:
            self._in_flight[key] = _Shared(asyncio.create_task(self._encode(modality, body, is_alone)))
        shared = self._in_flight[key]
        shared.waiting += 1
        try:
            return await asyncio.shield(shared.reply)
        finally:
            shared.waiting -= 1
            if not shared.waiting:
                self._in_flight.pop(key).reply.cancel()

    async def _encode(self, modality: Modality, body: Body, is_alone: bool) -> bytearray:
        turn = await asyncio.to_thread(self._admitted, modality, body, is_alone)
        async with self._decoding:
            while self._batches_waiting >= _BATCHES_AHEAD:
                self._has_drained.clear()
                await self._has_drained.wait()
            await asyncio.wrap_future(self._decoders.submit(turn.decode))
        if turn.item is not None:
            self._check(turn.item.outline)  # a header may understate a recording's length
            await self._batched(turn, turn.item.share)
        return await asyncio.to_thread(_reply, turn)

    def _admitted(self, modality: Modality, body: Body, is_alone: bool) -> _Turn:
        turn = _Turn(self._front, Request(modality, source_of(body), ITEM, is_alone))
        self._check(turn.pipeline.recipe.outline_of(turn.request.source))
        return turn

    def _check(self, outline: Embedding) -> None:
        if len(outline) > self._most_tokens:
            raise ServiceError(f"its {len(outline):,} tokens are past the service's limit of {self._most_tokens:,}")

    async def _batched(self, turn: _Turn, share: float) -> None:
        turn.encoded = Future()
        self._batches_waiting += share
        self._queue.put(turn)
        try:
            await asyncio.wrap_future(turn.encoded)
        finally:
            self._batches_waiting -= share
            self._has_drained.set()


def _reply(turn: _Turn) -> bytearray:
    if turn.error is not None:
        raise turn.error
    turn.finish()
    assert turn.embedding is not None
    return turn.embedding.to_bytes()
