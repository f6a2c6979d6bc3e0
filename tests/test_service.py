"""The encoder as a service, on loopback."""

import asyncio
import io
import json
import multiprocessing
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import soundfile
import torch
from huggingface_hub.utils import httpx
from PIL import Image

import mmproj
from mmproj import cli
from mmproj.encoding.pipeline import Pipeline
from mmproj.serving.app import application
from mmproj.serving.limits import Limits
from mmproj.serving.wire import ARRAYS
from tests.samples import encoded_video, error, numbered_frames, photo, voice
from tests.servers import free_port, is_listening, serving, until
from tests.stock import conversations

MODEL = "gemma4_unified-odd"


def png(number=0, side=40):
    Image.fromarray(photo(side + number, 60)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def assert_same(results, wanted):
    for ours, theirs in zip(results, wanted, strict=True):
        assert (ours.layout, ours.fingerprint, ours.settings) == (theirs.layout, theirs.fingerprint, theirs.settings)
        assert max(map(error, ours.levels, theirs.levels)) < 1e-5


def metric(url, name):
    found = re.search(rf"^{re.escape(name)} (\S+)$", httpx.get(f"{url}/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0


def posting(url, body, length=None):
    """A client that has sent this much of its request."""
    client = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)
    head = f"POST /encode/image HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)
    return client


@pytest.fixture(scope="module")
def url(front):
    with serving(application(front(MODEL))) as address:
        yield address


@pytest.fixture
def held(monkeypatch):
    """The device is busy until `release` is set. `batches` has the size of each batch that reached it."""
    run, release, batches = Pipeline.run, threading.Event(), []

    def waiting(self, items, *more):
        batches.append(len(items))
        assert release.wait(60)
        return run(self, items, *more)

    monkeypatch.setattr(Pipeline, "run", waiting)
    yield release, batches
    release.set()


def test_every_kind_of_source_gives_what_it_gives_at_home(front, url, tmp_path):
    local, remote, pixels = front(MODEL), mmproj.connect(url), photo(50, 70)
    Image.fromarray(pixels).save(tmp_path / "a.pdf", save_all=True, append_images=[Image.fromarray(photo(90, 30))])
    soundfile.write(tmp_path / "a.flac", voice(30_000), 22_050)
    film, frames = encoded_video(numbered_frames(12, 32, 48), 4), numbered_frames(7, 32, 48)
    sources = {
        "image": [png(), io.BytesIO(png(1)), pixels, Image.fromarray(pixels).convert("P"), torch.rand(3, 20, 30)],
        "audio": [tmp_path / "a.flac", (voice(9000), 8000), mmproj.TimeRange(tmp_path / "a.flac", 0.25, 1)],
        "video": [film, (frames, 2), mmproj.TimeRange(film, 1), mmproj.TimeRange(([*frames], 2.5), 0.5, 2.5)],
    }
    sources["image"] += mmproj.pages_of(tmp_path / "a.pdf")
    for modality, items in sources.items():
        assert_same(remote.encode(modality, items), local.encode(modality, items))
    assert_same([remote.encode_video(film, start=0.5, end=2)], [local.encode_video(film, start=0.5, end=2)])


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_vl", {"max_pixels": 10_000}), ("llava_onevision-odd", {}), ("voxtral", {})]
)
def test_prompts_are_those_of_a_local_front_end(tiny, lm, name, options):
    local, talk = mmproj.load(tiny(name), device="cpu", **options), conversations(name)[0]
    with serving(application(local)) as url:
        remote = mmproj.connect(url)
        ours, theirs = remote.prepare(talk), local.prepare(talk)
    assert ours.input_ids.equal(theirs.input_ids)
    assert_same(*([item.embedding for item in prompt.items] for prompt in (ours, theirs)))
    assert error(*(lm(name)(**prompt.for_transformers(lm(name))).logits.detach() for prompt in (ours, theirs))) < 1e-5
    again = [{"role": "user", "content": [ours.items[0].embedding]}]
    assert pickle.loads(pickle.dumps(remote)).prepare(again).input_ids.equal(local.prepare(again).input_ids)
    with pytest.raises(mmproj.CheckpointError, match="sends no weights"):
        ours.embedded()


def test_a_model_with_another_tower_is_refused_as_at_home(url, stock):
    model = pickle.loads(pickle.dumps(stock(MODEL).model))
    model.model.embed_vision.requires_grad_(False).apply(lambda part: [each.mul_(2) for each in part.parameters(False)])
    with pytest.raises(mmproj.PromptError, match="other weights"):
        mmproj.connect(url).prepare([{"role": "user", "content": [png()]}]).for_transformers(model)


def test_a_bad_file_fails_alone_and_as_it_does_at_home(front, url, tmp_path):
    items = [png(), png()[:-40], b"words", tmp_path / "missing.png", np.zeros((2, 3, 4, 5)), png(1)]
    ours, theirs = (each.encode_image(items, return_exceptions=True) for each in (mmproj.connect(url), front(MODEL)))
    assert list(map(repr, ours[1:-1])) == list(map(repr, theirs[1:-1]))
    assert_same(ours[::5], theirs[::5])
    with pytest.raises(mmproj.MediaError, match=r"^<bytes>: not an image"):
        mmproj.connect(url).encode_image(b"words")


def test_a_request_names_no_file_and_has_no_unread_part(url, tmp_path):
    soundfile.write(tmp_path / "a.wav", voice(9000), 16_000)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/a.wav\n#EXT-X-ENDLIST\n"
    for body in (str(tmp_path / "a.wav"), playlist, f"ffconcat version 1.0\nfile '{tmp_path}/a.wav'\n"):
        assert httpx.post(f"{url}/encode/audio", content=body).json()["error"] == "MediaError"
    misfits = [{"pixels": photo(9, 9)}, {"pixels": photo(9, 9), "size": np.array([-1, 5])}, {"rate": np.ones(2)}]
    for body in (pickle.dumps(photo(9, 9)), *map(safetensors.numpy.save, misfits)):
        assert httpx.post(f"{url}/encode/image", content=body, headers={"content-type": ARRAYS}).status_code == 422
    for path, status in {"image?pages=2": 400, "video?range=1": 400, "image?range=0,1": 422, "smell": 422}.items():
        assert httpx.post(f"{url}/encode/{path}", content=png()).status_code == status
    assert httpx.post(f"{url}/encode/image", content=iter([png()])).status_code == 411
    assert httpx.post(f"{url}/encode/image", files={"file": png()}).status_code == 415
    assert mmproj.load_embedding(io.BytesIO(httpx.post(f"{url}/encode/image", content=png()).content)).size == (40, 60)


def test_clients_share_batches_and_equal_requests_share_their_work(front, url, held, monkeypatch):
    (release, batches), decoded, decode = held, [], Pipeline.decode
    monkeypatch.setattr(Pipeline, "decode", lambda *args: decoded.append(item := decode(*args)) or item)
    files = [png(number % 4) for number in range(1, 10)]
    with ThreadPoolExecutor(10) as pool:
        first = pool.submit(mmproj.connect(url).encode_image, png(9))
        until(lambda: batches)
        others = [pool.submit(mmproj.connect(url).encode_image, file) for file in files]
        until(lambda: len(decoded) == 5 and metric(url, "mmproj_open_requests") == 10)
        release.set()
        results = [each.result() for each in (first, *others)]
    assert batches == [1, 4]
    assert_same(results, front(MODEL).encode_image([png(9), *files]))


def test_the_work_of_a_client_that_leaves_is_dropped(front, url, held):
    release, batches = held
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(mmproj.connect(url).encode_image, png())
        until(lambda: batches)
        with posting(url, png()), posting(url, png(1)), posting(url, b"half", 100):
            until(lambda: metric(url, "mmproj_open_requests") == 4)
        until(lambda: metric(url, "mmproj_open_requests") == 1)
        release.set()
        assert first.result().size == (40, 60)  # though one who left had asked for the same
    assert mmproj.connect(url).encode_image(png(2)).size == (42, 60) and batches == [1, 1]


def test_limits_refuse_at_once_and_a_stalled_client_loses_its_place(front):
    with serving(application(front(MODEL), limits=Limits(bytes=200_000, tokens=100, queue=1, seconds=1))) as url:
        remote = mmproj.connect(url)
        with pytest.raises(mmproj.ServiceError, match="bytes are past the service's limit of 200,000"):
            remote.encode_image(bytes(200_001))
        with posting(url, b"", 10**12) as client:
            assert client.recv(12) == b"HTTP/1.1 413"
        with pytest.raises(mmproj.ServiceError, match="tokens are past the service's limit of 100"):
            remote.encode_image(png()[:-40])  # by its header, so the damage is never reached
        with posting(url, b"half", 100) as stalled:
            until(lambda: metric(url, "mmproj_open_requests") == 1)
            with posting(url, png()) as client:
                assert client.recv(12) == b"HTTP/1.1 503"
            assert len(remote.encode_audio((voice(2000), 16_000))) == 10  # a client tries again
            assert stalled.recv(12) == b"HTTP/1.1 408"


def test_a_client_that_does_not_read_its_reply_loses_its_place(front, monkeypatch):
    monkeypatch.setattr(mmproj.Embedding, "to_bytes", lambda self: bytearray(64 << 20))
    with serving(application(front(MODEL), limits=Limits(seconds=1))) as url, posting(url, png()):
        until(lambda: metric(url, 'mmproj_requests_total{status="499"}') == 1)
        assert metric(url, "mmproj_open_requests") == 0


def test_only_its_own_machine_or_a_token_gets_in(front, url, monkeypatch, capsys):
    for headers in ({"host": "example.org"}, {"origin": "https://example.org"}):
        assert httpx.post(f"{url}/encode/image", content=png(), headers=headers).status_code == 401
    assert cli.main(["serve", "any", "--host", "0.0.0.0"]) == 1 and "needs a token" in capsys.readouterr().err
    with serving(application(front(MODEL), token="secret\n")) as guarded:
        for token in (None, "wrong"):
            with pytest.raises(mmproj.ServiceError, match="token is missing or wrong"):
                mmproj.connect(guarded, token)
        assert [httpx.get(f"{guarded}/{path}").status_code for path in ("health", "metrics")] == [200, 401]
        monkeypatch.setenv("MMPROJ_TOKEN", "secret")
        assert mmproj.connect(guarded).encode_image(png()).size == (40, 60)
    with pytest.raises(mmproj.ServiceError, match="gave no answer"):
        mmproj.connect(f"http://127.0.0.1:{free_port()}")


def test_a_service_that_now_has_other_settings_is_not_used(front, tiny):
    apps = [application(front(MODEL)), application(mmproj.load(tiny(MODEL), device="cpu", max_soft_tokens=70))]

    async def current(*args):
        await apps[0](*args)

    with serving(current) as url:
        remote = mmproj.connect(url)
        apps.pop(0)
        with pytest.raises(mmproj.ServiceError, match="other settings; connect again"):
            remote.encode_image(png())


def test_coroutines_and_forked_workers_each_get_their_own_answers(url):
    remote, files = mmproj.connect(url), [png(number) for number in range(12)]

    async def ask():
        talk = [{"role": "user", "content": [files[0]]}]
        return await asyncio.gather(remote.prepare_async(talk), *(remote.encode_async("image", f) for f in files))

    def work(own):
        sys.exit([remote.encode_image(files[number]).size[0] - 40 for number in own] != list(own))

    prompt, *embeddings = asyncio.run(ask())
    assert [each.size[0] for each in (prompt.items[0].embedding, *embeddings)] == [40, *range(40, 52)]
    workers = [multiprocessing.get_context("fork").Process(target=work, args=[range(n, 12, 3)]) for n in range(3)]
    for step in ("start", "join"):
        for worker in workers:
            getattr(worker, step)()
    assert [worker.exitcode for worker in workers] == [0] * 3


def test_a_client_goes_along_with_a_collator_and_keeps_the_environments_token_out(url, monkeypatch):
    monkeypatch.setenv("MMPROJ_TOKEN", "not-for-pickles")
    pickled = pickle.dumps(mmproj.connect(url).collator())
    (prompt,) = pickle.loads(pickled)([[{"role": "user", "content": [png(3)]}]]).prompts
    assert prompt.items[0].embedding.size == (43, 60) and b"not-for-pickles" not in pickled


def test_loopback_goes_past_a_proxy(url, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert mmproj.connect(url).encode_image(png()).size == (40, 60)


def test_a_job_refuses_a_client(url, tmp_path):
    with pytest.raises(mmproj.ConfigError, match="Hub id or its folder here, and not given as Remote"):
        mmproj.embed(mmproj.connect(url), {"a": png()}, tmp_path)


def test_the_command_finishes_its_work_on_sigterm(tiny):
    command = [
        sys.executable,
        "-m",
        "mmproj",
        "serve",
        tiny(MODEL),
        "--port",
        "0",
        "--json",
        "-o",
        "max_soft_tokens=70",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert len(mmproj.connect(url).encode_image(png())) <= 70
            with posting(url, png()[:50], len(png())) as client:
                until(lambda: metric(url, "mmproj_open_requests") == 1)
                server.send_signal(signal.SIGTERM)
                until(lambda: not is_listening(int(url.rpartition(":")[2])))
                client.sendall(png()[50:])
                assert client.recv(12) == b"HTTP/1.1 200"
            assert server.wait(60) == 0
        finally:
            server.kill()
