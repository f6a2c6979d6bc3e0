"""What a string in a message may stand for. Messages can come from strangers, so by default it is only data."""

import base64
import http.client
import os
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from mmproj.errors import MediaError, PromptError
from mmproj.media.kinds import kinds_of

MAX_DOWNLOAD_BYTES, MAX_DOWNLOAD_SECONDS = 1 << 30, 300
"""For all the addresses of one prompt together."""

Files = bool | str | os.PathLike[str]


class Access:
    """Where the strings of one conversation may point."""

    def __init__(self, files: Files, fetch: bool) -> None:
        if not isinstance(files, bool) and not (isinstance(files, str | os.PathLike) and files):
            raise PromptError(f"files must be True, False or a folder, not {files!r}")
        self._anywhere, self._fetch = files is True, fetch
        self._folder = None if isinstance(files, bool) else Path(files).expanduser().resolve()
        if self._folder and not self._folder.is_dir():
            raise PromptError(f"files must be True, False or a folder, and {files} is no folder")
        self._bytes_left, self._deadline = MAX_DOWNLOAD_BYTES, time.monotonic() + MAX_DOWNLOAD_SECONDS

    def resolve(self, text: str, place: str, is_base64: bool = False) -> bytes | Path:
        """The media that a string holds or points to. A refusal never tells whether a file exists."""
        scheme = text[:6].partition(":")[0].lower() if ":" in text[:6] else ""
        try:
            if scheme == "data":
                with urllib.request.urlopen(text) as response:
                    return response.read()
            if is_base64:
                return base64.b64decode(text)
            if scheme in ("http", "https"):
                return self._download(text, place)
            name = urllib.request.url2pathname(urlsplit(text).path) if scheme == "file" else text
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise MediaError(f"{place} cannot be read: {str(error)[:200]}") from error
        return self._file(name) or _media_in_base64(text) or self._missing(name, place)

    def _file(self, name: str) -> Path | None:
        """Only an ordinary file, since opening a pipe would wait for ever."""
        with suppress(OSError, RuntimeError, ValueError):
            if self._anywhere and (path := Path(name).expanduser()).is_file():
                return path
            for path in (self._folder / name, Path(name)) if self._folder else ():
                if (real := path.resolve()).is_relative_to(self._folder or "") and real.is_file():
                    return real
        return None

    def _missing(self, name: str, place: str) -> Path:
        if self._anywhere:
            raise MediaError(f"{place} ({name[:300]}): missing: there is no such ordinary file")
        if self._folder:
            raise PromptError(f"{place} is neither media in base64 nor a file under the folder that files= allows")
        raise PromptError(
            f"{place} is not media in base64, and files=False forbids a string to name a file; "
            "give a pathlib.Path, or pass files=True or files=FOLDER"
        )

    def _download(self, address: str, place: str) -> bytes:
        if not self._fetch:
            raise PromptError(f"{place} is an address, and addresses are fetched only with fetch=True")
        chunks = []
        with urllib.request.urlopen(address, timeout=30) as response:
            while chunk := response.read1(1 << 20):
                chunks.append(chunk)
                self._bytes_left -= len(chunk)
                if self._bytes_left < 0 or time.monotonic() > self._deadline:
                    limit = f"{MAX_DOWNLOAD_BYTES >> 30} GB and {MAX_DOWNLOAD_SECONDS} s"
                    raise MediaError(f"{place} is past the limit of {limit} for the downloads of a prompt")
            if response.length:
                raise MediaError(f"{place} is truncated: its download broke off")
        return b"".join(chunks)


def _media_in_base64(text: str) -> bytes | None:
    """A path can be valid base64 too, but does not decode to media."""
    with suppress(MediaError, ValueError):
        if kinds_of(content := base64.b64decode("".join(text.split()), validate=True)):
            return content
    return None
