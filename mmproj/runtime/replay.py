"""Running a compiled graph as CUDA graphs, one for each set of shapes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Run = Callable[..., tuple[Tensor, ...]]

MOST_GRAPHS = 32


class Captured(NamedTuple):
    replay: Callable[[], None]
    outputs: tuple[Tensor, ...]


class Recorder:
    """Captures on one device. Its graphs share their memory, since only one replays at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._last = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def follow_last(self) -> None:
        """The last replay may be running on another thread's stream."""
        if (stream := torch.cuda.current_stream(self._device)) != self._last:
            stream.wait_stream(self._last)
            self._last = stream

    def capture(self, run: Run, args: Sequence[Tensor]) -> Captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            run(*args)  # compiling and tuning must not happen during a capture
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                outputs = run(*args)
        return Captured(graph.replay, outputs)


class Replayer:
    """Calls `run` by replay. `varying` names the arguments that change between calls; the rest must not."""

    def __init__(self, run: Run, varying: Sequence[int], recorder: Recorder) -> None:
        self._run, self._varying, self._recorder, self._lock = run, varying, recorder, threading.Lock()
        self._graphs: OrderedDict[Hashable, tuple[dict[int, Tensor], Captured]] = OrderedDict()

    def __call__(self, *args: Tensor) -> tuple[Tensor, ...]:
        given = {at: _steady(args[at]) for at in self._varying}
        key = tuple(tensor.shape for tensor in given.values())
        with self._lock:
            self._recorder.follow_last()
            if key not in self._graphs:
                if len(self._graphs) == MOST_GRAPHS:
                    self._graphs.popitem(last=False)
                inputs = {at: tensor.clone() for at, tensor in given.items()}
                self._graphs[key] = (
                    inputs,
                    self._recorder.capture(self._run, [inputs.get(*each) for each in enumerate(args)]),
                )
            self._graphs.move_to_end(key)
            inputs, captured = self._graphs[key]
            for at, tensor in given.items():
                inputs[at].copy_(tensor)
            captured.replay()
            return tuple(output.clone() for output in captured.outputs)  # the next replay overwrites them


def _steady(tensor: Tensor) -> Tensor:
    """The only int32 values are segments' ends. Empty segments bring their count to a power of two."""
    if tensor.dtype != torch.int32:
        return tensor
    return torch.cat([tensor, tensor[-1:].expand((1 << len(tensor).bit_length()) - len(tensor))])
