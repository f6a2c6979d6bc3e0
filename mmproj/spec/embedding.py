"""What encoding an item gives."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from html import escape
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmproj.errors import StoreError
from mmproj.plumbing import checksums
from mmproj.plumbing.files import atomically
from mmproj.spec.config import Modality
from mmproj.spec.geometry import PieceRole

Place = str | os.PathLike[str] | IO[bytes]

_FORMAT, _VERSION = "mmproj_embedding", 1
_LAYOUT = ("grid", "tiles", "times", "duration", "size")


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
        address: For a store's outline, which has no rows: what finds them in that store.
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
    address: str = ""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Embedding":
        """With `change` applied to every level, as in `embedding.map(torch.Tensor.cpu)`."""
        return replace(self, tensor=change(self.tensor), deepstack=tuple(map(change, self.deepstack)))

    def to(self, *args: Any, **named: Any) -> "Embedding":
        """With every level on another device or in another dtype. It takes what `Tensor.to` takes."""
        return self.map(lambda level: level.to(*args, **named))

    def numpy(self) -> NDArray[Any]:
        """`tensor` as an array, from any device. numpy has no bfloat16, so that becomes float32."""
        return (self.tensor.float() if self.tensor.dtype == torch.bfloat16 else self.tensor).numpy(force=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def save(self, file: Place) -> None:
        """Write all of it as safetensors, for `load_embedding`. The main level is the tensor named "embedding".

        Args:
            file: A path, which is replaced whole or not at all, or a file object.
        """
        with atomically(Path(file).expanduser()) if isinstance(file, str | os.PathLike) else nullcontext(file) as out:
            out.write(self.to_bytes())

    def to_bytes(self) -> bytearray:
        """What `save` writes."""
        described: dict[str, Any] = {"version": _VERSION, "modality": self.modality, "layout": self.layout}
        described |= {"fingerprint": self.fingerprint, "settings": dict(self.settings)}
        names = ["embedding", *(f"deepstack.{number}" for number in range(len(self.deepstack)))]
        levels = (level.detach().to("cpu", copy=True).contiguous() for level in self.levels)
        metadata = {"format": "pt", _FORMAT: json.dumps(described), **checksums.BLANK}
        checksums.fill_in(content := bytearray(safetensors.torch.save(dict(zip(names, levels, strict=True)), metadata)))
        return content

    @property
    def layout(self) -> dict[str, Any]:
        """What its fields say of where its tokens lie, as JSON can hold it. Pieces that are alike are counted."""
        pieces = [[*piece, len(list(alike))] for piece, alike in groupby(self.pieces)]
        return {name: getattr(self, name) for name in _LAYOUT} | {"pieces": pieces}

    @staticmethod
    def of(
        levels: Sequence[Tensor],
        modality: Modality,
        layout: Mapping[str, Any],
        fingerprint: str,
        settings: Mapping[str, Any],
    ) -> "Embedding":
        """From its levels, and a `layout` that has been through JSON."""
        fields: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in layout.items()}
        fields["pieces"] = tuple(Piece(*piece) for *piece, count in layout.get("pieces", ()) for _ in range(count))
        fields |= {"deepstack": tuple(levels[1:]), "fingerprint": fingerprint, "settings": dict(settings)}
        return Embedding(levels[0], modality, **fields)

    @property
    def levels(self) -> tuple[Tensor, ...]:
        """`tensor`, and then those of `deepstack`."""
        return self.tensor, *self.deepstack

    @property
    def side_by_side(self) -> Tensor:
        """All levels as one tensor on the host, [tokens, levels * width], as vLLM holds them."""
        return torch.cat(self.levels, dim=1).cpu()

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


def load_embedding(file: Place) -> Embedding:
    """What `Embedding.save` wrote, on the CPU. Nothing in the file is executed.

    Args:
        file: A path, or a file object, which is read from where it stands.

    Raises:
        StoreError: If it cannot be read, is damaged, or holds no embedding.

    Example:
        front.encode_image("photo.jpg").save("photo.safetensors")
        photo = mmproj.load_embedding("photo.safetensors")
    """
    name = file if isinstance(file, str | os.PathLike) else "this file"
    try:
        content = Path(file).expanduser().read_bytes() if isinstance(file, str | os.PathLike) else file.read()
        if checksums.is_intact(content) is False:
            raise StoreError(f"{name} is damaged: it does not match its checksum")
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        described = json.loads(header["__metadata__"][_FORMAT])
        if (version := described.pop("version")) != _VERSION:
            raise StoreError(f"{name} is an embedding of format version {version}; upgrade mmproj to open it")
        deepstack = (tensors[f"deepstack.{number}"] for number in range(len(tensors) - 1))
        return Embedding.of([tensors["embedding"], *deepstack], **described)
    except OSError as error:
        raise StoreError(f"{name} cannot be read: {error.strerror or error}") from error
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise StoreError(f"{name} is not what Embedding.save writes ({error!r})") from error
