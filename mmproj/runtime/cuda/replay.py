"""Running a lowered graph as CUDA graphs, one for each set of shapes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmproj.hir import Node, Stage
from mmproj.runtime.buckets import Buckets
from mmproj.runtime.target import Run

MOST_GRAPHS = 32

_capturing = threading.Lock()
"""torch allows one capture at a time in a process."""


class Captured(NamedTuple):
    replay: Callable[[], None]
    outputs: tuple[Tensor, ...]


class Recorder:
    """Captures on one device. Its graphs share their memory, since only one replays at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._last = self._own = torch.cuda.Stream(device)

    def follow_last(self) -> None:
        """The last replay may be running on another thread's stream."""
        if (stream := torch.cuda.current_stream(self._device)) != self._last:
            stream.wait_stream(self._last)
            self._last = stream

    def capture(self, run: Run, args: Sequence[Tensor]) -> Captured:
        graph = torch.cuda.CUDAGraph()
        run(*args)  # compiling and planning must not happen during a capture
        # Without a stream of its own, torch captures on whichever device was the first to capture.
        with _capturing, torch.cuda.graph(graph, self._pool, self._own, capture_error_mode="thread_local"):
            outputs = run(*args)
        return Captured(graph.replay, outputs)


class Replayer:
    """Calls `run`, whose arguments are the values of `nodes`, by replay on padded copies of those that vary."""

    def __init__(self, run: Run, nodes: Sequence[Node], buckets: Buckets, recorder: Recorder) -> None:
        self._run, self._buckets, self._recorder, self._lock = run, buckets, recorder, threading.Lock()
        self._varying = {at: node for at, node in enumerate(nodes) if node.stage is not Stage.INITIALIZING}
        self._graphs: OrderedDict[Hashable, tuple[dict[int, Tensor], Captured]] = OrderedDict()

    def __call__(self, *args: Tensor) -> tuple[Tensor, ...]:
        padded = {at: self._buckets.shape(node, tuple(args[at].shape)) for at, node in self._varying.items()}
        key = tuple(padded.values())
        with self._lock:
            self._recorder.follow_last()
            # Buffers made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                known = self._graphs.get(key)
                inputs = known[0] if known else {at: args[at].new_empty(shape) for at, shape in padded.items()}
            for at, buffer in inputs.items():
                _fill(buffer, args[at])
            if not known:
                if len(self._graphs) == MOST_GRAPHS:
                    self._graphs.popitem(last=False)
                arguments = [inputs.get(*each) for each in enumerate(args)]
                self._graphs[key] = known = inputs, self._recorder.capture(self._run, arguments)
            self._graphs.move_to_end(key)
            replay, outputs = known[1]
            replay()
            return tuple(output.clone() for output in outputs)  # the next replay overwrites them


def _fill(buffer: Tensor, value: Tensor) -> None:
    """Zeros follow the value."""
    if buffer.shape == value.shape:
        buffer.copy_(value)
    else:
        buffer[: len(value)] = value
        buffer[len(value) :] = 0
