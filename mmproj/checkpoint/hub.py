"""A checkpoint's files on the Hub, pinned to one commit. Of the weights, only the wanted bytes are fetched.

Small files, and weights that are already whole, come from the ordinary Hub cache. Fetched ranges are kept as
safetensors files of their own in the Hub's folder for libraries' assets.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx, tqdm
from torch import Tensor

from mmproj.checkpoint.folder import open_tensors, read_rows
from mmproj.checkpoint.spans import Header, Span, read_header, span_of_row, spans_of
from mmproj.errors import CheckpointError
from mmproj.files import atomically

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
        with self._explained():
            return self._whole(file) or Path(hub.hf_hub_download(self.name, file, revision=self.revision))

    def tensor_names(self, file: str) -> list[str]:
        whole = self._whole(file)
        return list(open_tensors(whole).keys() if whole else self._header(file))

    def locate(self, wanted: Mapping[str, Collection[str]]) -> dict[str, Path]:
        """From the tensors wanted of each file, the local file that holds each tensor."""
        found, spans = self._fetched(), []
        for file, names in wanted.items():
            if whole := self._whole(file):
                found |= dict.fromkeys(names, whole)
            elif missing := set(names) - found.keys():
                spans += spans_of(file, self._header(file), missing)
        if spans:
            total = sum(span.stop - span.start for span in spans)
            with self._explained(), tqdm(total=total, desc=self.name, unit="B", unit_scale=True, disable=None) as bar:
                for span in spans:
                    name = f"{quote(span.file, safe='')}.{span.start}-{span.stop}.safetensors"
                    self._download(span, path := self._assets / self.revision / name, bar.update)
                    found |= dict.fromkeys(span.tensors, path)
        # Only now: while a new commit is half fetched, an offline load still finds the old one.
        self._remember(self._asked, self.revision)
        return found

    def rows(self, file: str, name: str, numbers: Sequence[int]) -> list[Tensor]:
        """Each row is fetched once, and kept as a small file of its own."""
        if whole := self._whole(file):
            return read_rows(whole, name, numbers)
        header = self._header(file)

        def row(number: int) -> Tensor:
            path = self._assets / self.revision / quote(name, safe="") / f"{number}.safetensors"
            if not path.is_file():
                self._download(span_of_row(file, header, name, number), path)
            return open_tensors(path).get_tensor(name).clone()

        with self._explained(), ThreadPoolExecutor(8) as pool:
            return list(pool.map(row, numbers))

    def _pin(self) -> tuple[str, list[str]]:
        """The commit and its files, from the Hub or, where that is away or not needed, as last seen."""
        if re.fullmatch("[0-9a-f]{40}", self._asked) and self._record(self._asked).is_file():
            return self._recall()
        try:
            info = hub.model_info(self.name, revision=self._asked, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except (*_UNREACHABLE, errors.HfHubHTTPError) as error:
            if isinstance(error, errors.HfHubHTTPError) and not _is_busy(error):
                raise
            if self._record(self._asked).is_file():
                return self._recall()
            config = hub.try_to_load_from_cache(self.name, "config.json", revision=self._asked)
            if not isinstance(config, str):
                raise
            return Path(config).parent.name, [file.name for file in Path(config).parent.iterdir()]
        self.revision, self._files = str(info.sha), [file.rfilename for file in info.siblings or ()]
        if not self._record(self._asked).is_file():
            self._remember(self._asked)
        return self.revision, self._files

    def _record(self, revision: str) -> Path:
        return self._assets / "revisions" / f"{quote(revision, safe='')}.json"

    def _recall(self) -> tuple[str, list[str]]:
        commit, files = json.loads(self._record(self._asked).read_bytes())
        return commit, files

    def _remember(self, *revisions: str) -> None:
        record = json.dumps([self.revision, self._files]).encode()
        for path in map(self._record, revisions):
            if not path.is_file() or path.read_bytes() != record:
                with suppress(OSError), atomically(path) as out:  # a read-only cache still serves what it has
                    out.write(record)

    def _whole(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def _fetched(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for part in (self._assets / self.revision).glob("*.safetensors"):
            with suppress(CheckpointError):  # a part that was damaged on disk is fetched again
                found |= dict.fromkeys(open_tensors(part).keys(), part)
        return found

    def _header(self, file: str) -> Header:
        path = self._assets / self.revision / f"{quote(file, safe='')}.json"
        if not path.is_file():
            with self._explained(), atomically(path) as out:
                header = read_header(file, lambda start, stop: b"".join(self._stream(file, start, stop)))
                out.write(json.dumps(header).encode())
        return dict(json.loads(path.read_bytes()))

    def _download(self, span: Span, path: Path, progress: Callable[[int], object] = int) -> None:
        with atomically(path) as out:
            out.write(span.preamble())
            for chunk in self._stream(span.file, span.start, span.stop):
                out.write(chunk)
                progress(len(chunk))

    def _stream(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        url = hub.hf_hub_url(self.name, file, revision=self.revision)
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-{stop - 1}/"):
                raise CheckpointError(
                    f"the server did not send bytes {start} to {stop} of {file}; "
                    f"fetch the whole of it with `hf download {self.name} {file}`, and load again"
                )
            for chunk in response.iter_bytes(1 << 20):
                start += len(chunk)
                yield chunk
        if start != stop:
            raise CheckpointError(f"the download of {file} from {self.name} broke off; load again to go on with it")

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


def _is_busy(error: errors.HfHubHTTPError) -> bool:
    return error.response.status_code == 429 or error.response.status_code >= 500
