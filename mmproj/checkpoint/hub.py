"""A checkpoint's files on the Hub, pinned to one commit. Of the weights, only the wanted bytes are fetched.

Small files, and weights that are already whole, come from the ordinary Hub cache. Fetched ranges are kept as
safetensors files of their own in the Hub's folder for libraries' assets.
"""

import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx, tqdm
from safetensors import safe_open
from torch import Tensor

from mmproj.checkpoint.folder import open_checked, open_tensors, read_rows
from mmproj.checkpoint.network import byte_range, may_pass, patiently
from mmproj.checkpoint.spans import Header, Span, read_header, span_of_row, spans_of
from mmproj.errors import CheckpointError
from mmproj.plumbing.checksums import add_checksum, matches_checksum
from mmproj.plumbing.files import atomically, parse_json

_UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


class HubRepo:
    def __init__(self, repo: str, revision: str | None) -> None:
        self.name, self._asked = repo, revision or constants.DEFAULT_REVISION
        self._assets = Path(constants.HF_ASSETS_CACHE, "mmproj", repo.replace("/", "--"))
        with self._explained():
            hub.utils.validate_repo_id(repo)
            self.revision, self._files = self._pin()

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def path(self, file: str) -> Path:
        download = partial(hub.hf_hub_download, self.name, file, revision=self.revision)
        with self._explained():
            return self._whole(file) or Path(str(patiently(download)))

    def tensor_names(self, file: str) -> list[str]:
        whole = self._whole(file)
        return list(open_tensors(whole).keys() if whole else self._header(file).tensors)

    def saved_by(self, file: str) -> str | None:
        """The library that a file of tensors names in its header."""
        whole = self._whole(file)
        return ((open_tensors(whole).metadata() or {}) if whole else self._header(file).metadata).get("format")

    def open(self, wanted: Mapping[str, Collection[str]]) -> dict[str, safe_open]:
        """From the tensors wanted of each file, the open local file that holds each tensor."""
        found, spans = self._fetched({name for names in wanted.values() for name in names}), []
        for file, names in wanted.items():
            if whole := self._whole(file):
                found |= dict.fromkeys(names, open_checked(whole))
            elif missing := set(names) - found.keys():
                spans += spans_of(file, self._header(file).tensors, missing)
        if spans:
            total = sum(span.stop - span.start for span in spans)
            with self._explained(), tqdm(total=total, desc=self.name, unit="B", unit_scale=True, disable=None) as bar:
                for span in spans:
                    name = f"{quote(span.file, safe='')}.{span.start}-{span.stop}.safetensors"
                    self._download(span, path := self._assets / self.revision / name, bar.update)
                    found |= dict.fromkeys(span.tensors, open_tensors(path))
        # Only now: while a new commit is half fetched, an offline load still finds the old one.
        self._remember(self._asked, self.revision)
        return found

    def rows(self, file: str, name: str, numbers: Sequence[int]) -> list[Tensor]:
        """Each row is fetched once, and kept as a small file of its own."""
        if whole := self._whole(file):
            return read_rows(whole, name, numbers)
        header = self._header(file).tensors

        def row(number: int) -> Tensor:
            path = self._assets / self.revision / quote(name, safe="") / f"{number}.safetensors"
            if not _is_whole(path):
                self._download(span_of_row(file, header, name, number), path)
            return open_tensors(path).get_tensor(name).clone()

        with self._explained(), ThreadPoolExecutor(8) as pool:
            return list(pool.map(row, numbers))

    def _pin(self) -> tuple[str, list[str]]:
        """The commit and its files, from the Hub or, where that is away or not needed, as last seen."""
        remembered = _read_note(self._record(self._asked))
        if remembered and re.fullmatch("[0-9a-f]{40}", self._asked):
            return remembered
        last_seen = remembered or self._in_hub_cache()
        ask = partial(hub.model_info, self.name, revision=self._asked, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        try:
            info = ask() if last_seen else patiently(ask)
        except (*_UNREACHABLE, errors.HfHubHTTPError) as error:
            if last_seen and (isinstance(error, _UNREACHABLE) or may_pass(error)):
                return last_seen
            raise
        self.revision, self._files = str(info.sha), [file.rfilename for file in info.siblings or ()]
        if not remembered:
            self._remember(self._asked)
        return self.revision, self._files

    def _in_hub_cache(self) -> tuple[str, list[str]] | None:
        config = hub.try_to_load_from_cache(self.name, "config.json", revision=self._asked)
        if not isinstance(config, str):
            return None
        return Path(config).parent.name, [file.name for file in Path(config).parent.iterdir()]

    def _record(self, revision: str) -> Path:
        return self._assets / "revisions" / f"{quote(revision, safe='')}.json"

    def _remember(self, *revisions: str) -> None:
        for path in map(self._record, revisions):
            if _read_note(path) != [self.revision, self._files]:
                _write_note(path, [self.revision, self._files])

    def _whole(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def _fetched(self, names: set[str]) -> dict[str, safe_open]:
        """A part that was damaged on disk is left out, and so is fetched again."""
        found: dict[str, safe_open] = {}
        for path in (self._assets / self.revision).glob("*.safetensors"):
            with suppress(CheckpointError):
                part = open_tensors(path)
                if (held := names.intersection(part.keys()) - found.keys()) and _is_whole(path):
                    found |= dict.fromkeys(held, part)
        return found

    def _header(self, file: str) -> Header:
        path = self._assets / self.revision / f"{quote(file, safe='')}.json"
        if (header := _read_note(path)) is None:
            with self._explained():
                header = read_header(file, lambda start, stop: b"".join(self._stream(file, start, stop)))
            _write_note(path, header)
        return Header(*header)

    def _download(self, span: Span, path: Path, progress: Callable[[int], object] = int) -> None:
        with atomically(path) as out:
            out.write(span.preamble())
            for chunk in self._stream(span.file, span.start, span.stop):
                out.write(chunk)
                progress(len(chunk))
            add_checksum(out)

    def _stream(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        way_out = f"fetch the whole of it with `hf download {self.name} {file}`, and load again"
        return byte_range(hub.hf_hub_url(self.name, file, revision=self.revision), start, stop, way_out)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Say what the Hub's errors mean to someone who is loading a model."""
        try:
            yield
        except errors.GatedRepoError as error:
            page = f"{constants.ENDPOINT}/{self.name}"
            raise CheckpointError(
                f"{self.name} is gated: accept its terms at {page}, then run `hf auth login`"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            advice = "check the spelling, and for a private model run `hf auth login`"
            raise CheckpointError(f"{self.name} is neither a folder nor a model on the Hub: {advice}") from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{self.name} has no revision {self._asked!r}: give a branch, tag or commit"
            ) from error
        except _UNREACHABLE as error:
            advice = "check the network and HF_HUB_OFFLINE and load again, or give a folder"
            raise CheckpointError(
                f"{self.name} is not cached, and the Hub is out of reach ({error}): {advice}"
            ) from error
        except OSError as error:
            raise CheckpointError(f"{self.name} cannot be fetched: {' '.join(str(error).split())}") from error


def _is_whole(part: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(matches_checksum(part))
    return False


def _write_note(path: Path, content: Any) -> None:
    """Small facts about a repository, with a checksum. A read-only cache still serves what it has."""
    with suppress(OSError), atomically(path) as out:
        out.write(json.dumps({"crc32": zlib.crc32(json.dumps(content).encode()), "content": content}).encode())


def _read_note(path: Path) -> Any:
    """None if it is missing or damaged."""
    with suppress(KeyError, OSError, TypeError, ValueError):
        note = parse_json(path.read_bytes())
        if note["crc32"] == zlib.crc32(json.dumps(note["content"]).encode()):
            return note["content"]
    return None
