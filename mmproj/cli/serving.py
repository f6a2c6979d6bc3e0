"""The commands that put a front end and its LM in separate processes."""

import json
import os
import signal
import socket
import sys
from dataclasses import asdict

import mmproj
from mmproj.cli.parsing import Args, Commands, Exit, options_of, report
from mmproj.serving.limits import Limits
from mmproj.serving.remote import TOKEN_VARIABLE
from mmproj.serving.vllm.online import SERVER_SETTINGS

_LIMITS = {
    "bytes": "of a request",
    "tokens": "of an embedding",
    "queue": "requests that are open at one time",
    "seconds": "for a client to send its request, and to take the reply",
}


def declare(commands: Commands) -> None:
    sub = commands.add(serve, model=True, runs=True)
    sub.add_argument("--host", default="127.0.0.1", help=f"any but loopback needs {TOKEN_VARIABLE} to be set")
    sub.add_argument("--port", type=int, default=8300, help="0 takes any that is free")
    sub.add_argument("--compile", action="store_true", help="on CUDA, replay captured graphs")
    for name, default in asdict(Limits()).items():
        sub.add_argument(f"--max-{name}", type=int, default=default, metavar="N", help=f"{_LIMITS[name]}: {default}")

    help = "a store that the engine reads itself; may be repeated"
    commands.add(vllm, model=True).add_argument("--store", action="append", default=[], metavar="DIR", help=help)


def serve(args: Args) -> Exit:
    """Run a model's front end as a service, for mmproj.connect. On SIGTERM it finishes its open requests."""
    try:
        import uvicorn

        from mmproj.serving.app import application
        from mmproj.serving.guard import is_loopback
    except ImportError as error:
        raise mmproj.ConfigError("serving needs a web server; install mmproj with its extra, [serve]") from error
    token, limits = os.environ.get(TOKEN_VARIABLE) or None, Limits(*(getattr(args, f"max_{name}") for name in _LIMITS))
    if token is None and not is_loopback(args.host):
        raise mmproj.ConfigError(f"others can reach {args.host!r}, so it needs a token; set {TOKEN_VARIABLE}")
    is_version_6 = ":" in args.host
    with socket.socket(socket.AF_INET6 if is_version_6 else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        try:  # a port that is taken shows before the model loads
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((args.host, args.port))
        except (OSError, OverflowError) as error:
            raise mmproj.ServiceError(f"cannot listen on {args.host}, port {args.port}: {error}") from error
        app = application(mmproj.load(args.model, **options_of(args, "device", "dtype", "compile")), token, limits)
        listener.listen()
        url = f"http://{f'[{args.host}]' if is_version_6 else args.host}:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has finished its work
            signal.signal(stop, server.handle_exit)
        report(args, {"url": url}, f"serving {args.model} at {url}")
        sys.stdout.flush()
        server.run([listener])
    return Exit.SUCCESS


def vllm(args: Args) -> Exit:
    """Print the settings for `vllm serve --config FILE.yaml`, with which it takes embeddings and loads no tower."""
    settings = mmproj.vllm_settings(args.model, args.revision, store=args.store) | SERVER_SETTINGS
    print(json.dumps(settings, indent=2))  # JSON is also YAML
    return Exit.SUCCESS
