"""Live audio: tokens as soon as their samples exist."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmproj.encoding.pipeline import check_finite
from mmproj.errors import MediaError
from mmproj.hir import ops
from mmproj.media.audio.reading import Samples, check_rate, chunk_as_mono
from mmproj.media.audio.resampling import Resampling
from mmproj.runtime import Plan

_LONGEST_STEP = 1 << 18


class StreamState(NamedTuple):
    """All that a stream knows. It is never changed in place, so to keep one is to copy it."""

    resampling: Resampling
    pending: Samples
    """Samples that complete no token yet."""
    fed: int
    carried: Mapping[str, Tensor]
    length: int | None = None
    """The clip's samples, once it has ended."""


class AudioStream:
    """One clip, given in chunks. `FrontEnd.stream_audio` makes one. Each belongs to one thread at a time.

    Attributes:
        state: All that it knows, as immutable plain data.

    Example:
        stream = front.stream_audio(48_000)
        tokens = [stream.push(chunk) for chunk in chunks] + [stream.finish()]
    """

    def __init__(self, plan: Plan, state: StreamState) -> None:
        self._plan, self.state = plan, state

    @staticmethod
    def start(plan: Plan, source_rate: int, rate: int) -> "AudioStream":
        """A stream over a pulsed plan that takes samples at `rate`, for chunks that come at `source_rate`."""
        check_rate(source_rate)
        inputs = (node.args for node in plan.hir.find(ops.given))
        carried = {name: torch.zeros(shape, dtype=dtype, device=plan.target.device) for name, shape, dtype in inputs}
        return AudioStream(plan, StreamState(Resampling(int(source_rate), rate), np.empty(0, np.float32), 0, carried))

    def push(self, samples: Any) -> Tensor:
        """[new tokens, width], which may be none. Samples are laid out as for `encode_audio`.

        Raises:
            MediaError: If the samples are not valid, or the stream has finished. The stream stays as it was.
        """
        return self._advance(chunk_as_mono(samples), ends=False)

    def finish(self) -> Tensor:
        """End the clip, and return its last tokens."""
        return self._advance(np.empty(0, np.float32), ends=True)

    def copy(self) -> "AudioStream":
        """A stream that goes on from here on its own."""
        return AudioStream(self._plan, self.state)

    @property
    def delay(self) -> float:
        """The seconds from a token's first sample until `push` can return it."""
        needed = bisect_left(range(_LONGEST_STEP), 1, key=lambda fed: self._plan.measure((0, fed, 0)).tokens)
        return (needed + self.state.resampling.margin) / self.state.resampling.rate

    def _advance(self, samples: Samples, ends: bool) -> Tensor:
        """The state changes only if all goes well."""
        if self.state.length is not None:
            raise MediaError("this stream has finished; start another")
        resampling, samples = self.state.resampling.advanced(samples, ends)
        pending, (fed, carried) = np.concatenate([self.state.pending, samples]), self.state[2:4]
        output = self._plan.hir.output
        tokens = [torch.empty((0, output.width), dtype=output.dtype, device=self._plan.target.device)]
        while True:
            step = pending[:_LONGEST_STEP]
            size = fed, fed + len(step), int(ends and len(step) == len(pending))
            if not self._plan.measure(size).tokens:
                break
            carried = self._plan.outputs(torch.from_numpy(step), [size], **carried)
            tokens.append(carried.pop(self._plan.hir.main))
            check_finite(tokens[-1:], "the stream")
            pending, fed = pending[len(step) :], size[1]
            if size[2]:
                break
        self.state = StreamState(resampling, pending.copy(), fed, carried, fed + len(pending) if ends else None)
        return torch.cat(tokens)
