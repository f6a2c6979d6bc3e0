"""The encoder as a service on loopback, beside the same front end in the caller's process."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import mmproj
from benchmarks import media, models
from benchmarks.timing import header, race, row

CLIENTS = 32
CASES = [
    ("SmolVLM-256M-Instruct", "web photo", "64 mixed photos", {"do_image_splitting": False}),
    ("whisper-tiny", "5 s clip", "64 clips", {}),
    ("gemma-4-12B-it", "web photo", "64 mixed photos", {}),
]
SOAK = 20_000


@contextmanager
def _served(model, device, options):
    flags = [f"--option={name}={json.dumps(value)}" for name, value in options.items()]
    command = [sys.executable, "-m", "mmproj", "serve", model, "--device", device, "--port", "0", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"], server.pid
        finally:
            server.terminate()


def run(args):
    header("model", "input", "local, ms", "service, ms", "result")
    for name, one, many, options in (case for case in CASES if re.search(args.only, case[0])):
        model = models.checkpoint(name, args.scratch, args.offline)
        with _served(model, args.device, options) as (url, _), ThreadPoolExecutor(CLIENTS) as pool:
            local, clients = (
                mmproj.load(model, device=args.device, **options),
                [mmproj.connect(url) for _ in range(CLIENTS)],
            )
            _compare(name, local, clients, pool, one, many, args)
    if re.search(args.only, "memory"):
        _soak(args)


def _compare(name, local, clients, pool, one, many, args):
    modality, (file,) = media.files(one, args.scratch)
    calls = {"local": lambda: local.encode(modality, file), "service": lambda: clients[0].encode(modality, file)}
    home, away = (each.seconds * 1e3 for each in race(calls, args.device, seconds=5).values())
    row(name, f"{one}, one client", f"{home:.1f}", f"{away:.1f}", f"{away - home:+.1f} ms")

    files = media.files(many, args.scratch)[1]
    # A byte more at its end makes each file its own, or the service would encode equal ones once.
    contents = [Path(file).read_bytes() + bytes(number) for number, file in enumerate(files)]

    def share(number):
        return [clients[number].encode(modality, content) for content in contents[number::CLIENTS]]

    calls = {
        "local": lambda: local.encode(modality, contents),
        "service": lambda: list(pool.map(share, range(CLIENTS))),
    }
    home, away = (each.seconds * 1e3 for each in race(calls, args.device, seconds=12).values())
    row(name, f"{many}, {CLIENTS} clients", f"{home:.0f}", f"{away:.0f}", f"{home / away:.0%} of the throughput")


def _soak(args):
    """Each clip is another, and every tenth is cut off within its header."""
    media.write_clip(path := args.scratch / "soak.wav", 1)
    clip, model = path.read_bytes(), models.checkpoint("gemma-4-12B-it", args.scratch)
    with _served(model, args.device, {}) as (url, process):
        remote, megabytes = mmproj.connect(url), []
        for first in range(0, SOAK, 1000):
            clips = [clip[: -4 * (n + 1)] if n % 10 else clip[:30] for n in range(first, first + 1000)]
            results = remote.encode_audio(clips, return_exceptions=True)
            assert sum(isinstance(each, mmproj.MediaError) for each in results) == 100
            megabytes.append(int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) >> 10)
    row("gemma-4-12B-it", f"memory after each {SOAK // 5:,} of {SOAK:,} clips", "", "", f"{megabytes[3::4]} MB")
