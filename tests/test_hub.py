"""Loading from the Hub, against a stand-in for it that serves a folder."""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx
from safetensors.torch import load_file

import mmproj
from mmproj.plumbing import files
from tests.samples import photo
from tests.tiny import TINY

REPO, FIRST, SECOND = "org/model", "a" * 40, "b" * 40
PICTURE = photo(50, 70)


class Hub:
    def __init__(self, folder):
        self.commits, self.main, self.sent, self.requests, self.fault = {FIRST: folder}, FIRST, 0, [], None
        self._counting = threading.Lock()  # ranges are fetched on threads

    def __call__(self, request):
        self.requests.append(request)
        if self.fault == "down":
            raise httpx.ConnectError("no route")
        if self.fault == "moody" and str(request.url) not in map(str, (each.url for each in self.requests[:-1])):
            return httpx.Response(429, headers={"Retry-After": "7"})
        if self.fault == "busy":
            return httpx.Response(503)
        if not request.url.path.removeprefix("/api/models").startswith(f"/{REPO}/"):
            return httpx.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        revision, file = re.fullmatch(r".*/(?:revision|resolve)/([^/]+)/?(.*)", request.url.path).groups()
        commit = self.main if revision == "main" else revision
        if commit not in self.commits:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if not file:
            files = [{"rfilename": path.name} for path in self.commits[commit].iterdir()]
            return httpx.Response(200, json={"id": REPO, "sha": commit, "siblings": files})
        if self.fault == "gated":
            return httpx.Response(401, headers={"X-Error-Code": "GatedRepo"})
        return self._file(request, commit, file)

    @staticmethod
    def _timing_out(start):
        yield start
        raise httpx.ReadTimeout("timed out")

    def _file(self, request, commit, file):
        data, status = (self.commits[commit] / file).read_bytes(), 200
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest(), "Content-Length": str(len(data))}
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers)
        if "Range" in request.headers and self.fault != "no ranges":
            first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
            status, headers, data = 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
            if self.fault == "cut" and first > 20_000:
                data = data[:-1]
            if self.fault in ("timeouts", "short") and len(data) > 9000:
                self.sent += 9000
                body = self._timing_out(data[:9000]) if self.fault == "timeouts" else data[:9000]
                return httpx.Response(status, headers=headers, content=body)
        with self._counting:
            self.sent += len(data) * file.endswith(".safetensors")
        return httpx.Response(status, headers=headers, content=data)


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    hub = Hub(tiny("llava-odd"))
    hub.waits = []
    monkeypatch.setattr(time, "sleep", hub.waits.append)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache/assets"))
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub), follow_redirects=True))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.fixture
def loads_right(front):
    def check(**options):
        result = mmproj.load(REPO, device="cpu", **options).encode_image(PICTURE).tensor
        return torch.equal(result, front("llava-odd").encode_image(PICTURE).tensor)

    return check


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
def test_only_the_front_ends_bytes_are_fetched(hub, tmp_path, loads_right, shard_size):
    pytest.importorskip("transformers")
    hub.commits[FIRST] = folder = TINY["llava-odd"].write(tmp_path / "repo", max_shard_size=shard_size)
    assert loads_right()
    graph = mmproj.build_vision_projection_graph(mmproj.load_config(folder))
    needed = sum(4 * torch.Size(shape).numel() for shape in graph.hir.weights.values())
    headers = sum(8 + int.from_bytes(path.read_bytes()[:8], "little") for path in folder.glob("*.safetensors"))
    assert needed < hub.sent <= needed + headers
    assert {request.url.path.split("/")[4] for request in hub.requests if "/resolve/" in request.url.path} == {FIRST}


def test_a_config_needs_no_weights(hub):
    assert (mmproj.load_config(REPO).model_type, hub.sent) == ("llava", 0)


@pytest.mark.parametrize("fault", [None, "down", "busy"])
def test_the_next_load_fetches_nothing_and_works_offline(hub, loads_right, fault):
    assert loads_right()
    hub.fault, hub.sent = fault, 0
    assert loads_right() and hub.sent == 0
    hub.requests.clear()
    assert loads_right(revision=FIRST) and hub.requests == []


@pytest.mark.parametrize("fault", [None, "down"])
def test_a_whole_file_in_the_hub_cache_is_used_as_it_is(hub, tmp_path, loads_right, fault):
    for path in hub.commits[FIRST].iterdir():
        huggingface_hub.hf_hub_download(REPO, path.name)
    hub.fault, hub.sent = fault, 0
    assert loads_right() and hub.sent == 0
    assert not list((tmp_path / "cache/assets").rglob("*.safetensors"))


def test_a_broken_download_leaves_nothing_that_is_trusted(hub, tmp_path, loads_right):
    hub.fault = "cut"
    with pytest.raises(mmproj.CheckpointError, match="broke off; load again"):
        mmproj.load(REPO)
    assert not list(tmp_path.rglob("*.partial"))
    assert all(load_file(part) for part in tmp_path.rglob("*.safetensors"))
    hub.fault = None
    assert loads_right()


@pytest.mark.parametrize("fault", ["timeouts", "short", "moody"])
def test_a_flaky_network_is_outlasted_and_no_byte_comes_twice(hub, tmp_path, loads_right, fault):
    assert loads_right()
    shutil.rmtree(tmp_path / "cache")
    needed, hub.sent, hub.fault, hub.requests = hub.sent, 0, fault, []
    assert loads_right() and hub.sent == needed
    assert 7 in hub.waits if fault == "moody" else len(hub.waits) > 6


def zeroed(content):
    middle = len(content) // 2
    return content[:middle] + bytes(len(content[middle:][:4096])) + content[middle + 4096 :]


DAMAGE = {
    "cut": lambda content: content[:-4],
    "empty": lambda content: b"",
    "zeroed": zeroed,
    "a flipped bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "nested": lambda content: b"[" * 100_000,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("files", ["*.safetensors", "*.json"])
def test_whatever_was_damaged_in_the_cache_is_fetched_again(hub, tmp_path, front, damage, files):
    messages = [{"role": "user", "content": [{"type": "image", "image": PICTURE}, "aab"]}]
    mmproj.load(REPO, device="cpu").prepare(messages).embedded()
    for path in (tmp_path / "cache/assets").rglob(files):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    ours, wanted = (each.prepare(messages).embedded() for each in (mmproj.load(REPO, device="cpu"), front("llava-odd")))
    assert torch.equal(ours.inputs_embeds, wanted.inputs_embeds)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_bundle_is_refused(tiny, tmp_path, damage):
    mmproj.extract(tiny("llava-odd"), tmp_path / "bundle")
    (path := tmp_path / "bundle/model.safetensors").write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(mmproj.CheckpointError, match=r"model.safetensors (is damaged|cannot be read)"):
        mmproj.load(tmp_path / "bundle")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a draft has a name, and a later one removes it")
def test_a_killed_download_leaves_no_file(tmp_path):
    program = f"""
import os, pathlib, runpy, signal
with runpy.run_path({files.__file__!r})["atomically"](pathlib.Path({str(tmp_path)!r}, "part")) as out:
    out.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


def test_drafts_that_were_abandoned_long_ago_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_unnamed_file", lambda folder: None)
    old, fresh = (files.partial_name(tmp_path / "part") for _ in range(2))
    for path in (old, fresh):
        path.touch()
    os.utime(old, (0, 0))
    with files.atomically(tmp_path / "part") as out:
        out.write(b"whole")
    assert {*tmp_path.iterdir()} == {fresh, tmp_path / "part"}


def test_a_new_commit_is_followed_but_never_half(hub, tmp_path, loads_right):
    assert loads_right()
    hub.commits[SECOND], hub.main, hub.fault = shutil.copytree(hub.commits[FIRST], tmp_path / "next"), SECOND, "cut"
    with pytest.raises(mmproj.CheckpointError):
        mmproj.load(REPO)
    hub.fault = "down"
    assert loads_right() and mmproj.open_checkpoint(REPO).files.revision == FIRST
    hub.fault = None
    assert loads_right()
    hub.fault = "down"
    assert mmproj.open_checkpoint(REPO).files.revision == SECOND


@pytest.mark.parametrize(
    ("fault", "model", "revision", "message"),
    [
        ("gated", REPO, None, "is gated: accept its terms at .*, then run `hf auth login`"),
        ("down", REPO, None, "is not cached, and the Hub is out of reach .* give a folder"),
        ("no ranges", REPO, None, "did not send bytes .* `hf download org/model model.safetensors`"),
        (None, "org/typo", None, "neither a folder nor a model on the Hub: check the spelling"),
        (None, "./no/such/folder", None, "neither a folder nor a model on the Hub"),
        (None, REPO, "v9", "has no revision 'v9'"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, fault, model, revision, message):
    hub.fault = fault
    with pytest.raises(mmproj.CheckpointError, match=message):
        mmproj.load(model, revision=revision)


def test_finished_embeddings_fetch_only_the_rows_in_use(hub, front):
    messages, ours = (
        [{"role": "user", "content": [{"type": "image", "image": PICTURE}, "aab"]}],
        mmproj.load(REPO, device="cpu"),
    )
    hub.sent, prompt = 0, ours.prepare(messages)
    assert torch.equal(prompt.embedded().inputs_embeds, front("llava-odd").prepare(messages).embedded().inputs_embeds)
    assert hub.sent == len(prompt.input_ids.unique()) * 48 * 4
    hub.fault = "down"
    assert len(mmproj.load(REPO).prepare(messages).embedded().inputs_embeds) == len(prompt)
