"""What encoding an item gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any, NamedTuple

from torch import Tensor

from mmproj.spec.config import Modality
from mmproj.spec.geometry import PieceRole


class Piece(NamedTuple):
    """One view of a picture or a video.

    Attributes:
        role: "whole", "tile" or "frame".
        rows, columns: Of the tokens that the model makes of it.
    """

    role: PieceRole
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        """How many they are."""
        return self.rows * self.columns


@dataclass(frozen=True, eq=False, repr=False)
class Embedding:
    """An image, clip or video as tokens in an LM's space, with whatever else that LM needs to place them.

    Attributes:
        tensor: [tokens, LM hidden size]. `len` gives the tokens.
        modality: "image", "audio" or "video".
        grid: The tokens as (pieces, rows, columns). None unless all pieces are alike, and the tokens are just theirs.
        tiles: The rows and columns of tiles that the model sees besides the whole picture.
        times: When each sampled frame of a video appears, in seconds.
        duration: The seconds of a clip or video.
        deepstack: Further levels, each shaped like `tensor`, that some LMs add after their first layers.
        fingerprint: Of the function that made it. A prompt takes only embeddings of its own model.
        pieces: The tiles, thumbnails or frames that the model saw, in order.
        size: The height and width of the picture or video, before any resizing.
        settings: Those of the front end that made it.
    """

    tensor: Tensor
    modality: Modality
    grid: tuple[int, int, int] | None = None
    tiles: tuple[int, int] = (0, 0)
    times: tuple[float, ...] = ()
    duration: float = 0.0
    deepstack: tuple[Tensor, ...] = ()
    fingerprint: str = ""
    pieces: tuple[Piece, ...] = ()
    size: tuple[int, int] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Embedding":
        """With `change` applied to every level, as in `embedding.map(torch.Tensor.cpu)`."""
        return replace(self, tensor=change(self.tensor), deepstack=tuple(map(change, self.deepstack)))

    @property
    def levels(self) -> tuple[Tensor, ...]:
        """`tensor`, and then those of `deepstack`."""
        return self.tensor, *self.deepstack

    @property
    def by_piece(self) -> Tensor:
        """[pieces, tokens, width]. A clip is one piece."""
        return self.tensor.unflatten(0, (self.grid[0] if self.grid else 1, -1))

    @property
    def nbytes(self) -> int:
        """The bytes of all its levels."""
        return self.tensor.nbytes * (1 + len(self.deepstack))

    def __len__(self) -> int:
        return len(self.tensor)

    def _repr_html_(self) -> str:
        norms = self.tensor.detach().float().norm(dim=1)
        facts = {
            "grid": self.grid and " x ".join(map(str, self.grid)),
            "tiles": any(self.tiles) and " x ".join(map(str, self.tiles)),
            "duration": self.duration and f"{self.duration:.2f} s",
            "frames": len(self.times),
            "deepstack levels": len(self.deepstack),
            "token norms": f"{norms.min():.3g} to {norms.max():.3g}",
            "fingerprint": self.fingerprint[:12],
        }
        rows = "".join(f"<tr><td>{name}</td><td>{escape(str(fact))}</td></tr>" for name, fact in facts.items() if fact)
        return f"<b>{escape(repr(self)[1:-1])}</b><table>{rows}</table>"

    def __repr__(self) -> str:
        dtype = str(self.tensor.dtype).removeprefix("torch.")
        return f"<Embedding of {self.modality}: {dtype}{list(self.tensor.shape)} on {self.tensor.device}>"
