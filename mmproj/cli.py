"""The mmproj command."""

import argparse
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, get_args

from tqdm import tqdm

import mmproj
from mmproj import builders, runtime
from mmproj.jobs.job import BATCH_TOKENS
from mmproj.media.kinds import choose_kind
from mmproj.plumbing.files import parse_json
from mmproj.spec.config import Modality


class Exit(IntEnum):
    SUCCESS = 0
    FAILURE = 1
    PARTIAL = 3  # 2 is argparse's, for bad usage
    INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.command(args)
    except mmproj.MmprojError as error:
        print(f"mmproj: {error}", file=sys.stderr)
        return Exit.FAILURE
    except KeyboardInterrupt:
        print("mmproj: interrupted; the same command goes on from here", file=sys.stderr)
        return Exit.INTERRUPTED


def program() -> NoReturn:
    """The command itself. A scheduler's SIGTERM acts as Ctrl-C does, so that work is committed and drafts removed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mmproj", description=mmproj.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, model: bool = True, runs: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        sub.set_defaults(command=function)
        if model:
            sub.add_argument("model", help="a Hub id or a folder")
            sub.add_argument("--revision", help="a branch, tag or commit on the Hub")
        if model and runs:
            help = "a preprocessing option, such as max_soft_tokens=560"
            sub.add_argument(
                "-o", "--option", action="append", default=[], type=_option, metavar="NAME=VALUE", help=help
            )
            sub.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, ...")
            sub.add_argument("--dtype", default="auto", help="auto, float32, bfloat16, float16 or int8")
        return sub

    sub = command(embed)
    sub.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, .txt lists of paths, or .tar shards")
    sub.add_argument("--out", required=True, type=Path, metavar="DIR", help="the store, which is made if it is new")
    sub.add_argument("--only", choices=get_args(Modality), help="take this modality alone, such as videos' audio")
    sub.add_argument("--storage", choices=["exact", "int8"], default="exact", help="int8 is smaller, and lossy")
    sub.add_argument("--features", action="store_true", help="the tower's features, from before the projector")
    sub.add_argument("--compile", action="store_true", help="use torch.compile")
    sub.add_argument("--batch-tokens", type=int, default=BATCH_TOKENS, metavar="N", help="the most tokens in a batch")
    sub.add_argument("--ray-workers", type=int, metavar="N", help="run on Ray, with this many actors")
    sub.add_argument("--dry-run", action="store_true", help="only count the tokens and the disk that it needs")

    command(verify, model=False).add_argument("store", metavar="DIR")
    command(check).add_argument("files", nargs="+", metavar="FILE")

    sub = command(inspect)
    sub.add_argument("--modality", choices=get_args(Modality), help="by default, all that the model takes")
    sub.add_argument("--graph", action="store_true", help="list every node with its fact, and the input keys")
    sub.add_argument("--phase", help="list the graph after this phase, such as merge, precision or kernels")
    sub.add_argument("--profile", action="store_true", help="time each node; this loads the weights")
    sub.add_argument("--compare", action="store_true", help="hold each node against plain float32 on the CPU")
    sub.add_argument("--input", metavar="FILE", help="what to profile or compare on; by default, noise")

    command(extract, runs=False).add_argument("--out", required=True, metavar="DIR")
    return parser


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    with suppress(ValueError):
        return name, parse_json({"True": "true", "False": "false"}.get(value, value))
    return name, value


def _options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("revision", *names)} | dict(args.option)


def _bytes(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


def embed(args: argparse.Namespace) -> Exit:
    """Encode media into a store. A rerun does only what is missing, failed or changed."""
    options = _options(args, "device", "dtype", "features", "storage", "only")
    if args.dry_run:
        found = mmproj.estimate(args.model, args.inputs, **options)
        free = shutil.disk_usage(next(path for path in (args.out, *args.out.absolute().parents) if path.exists())).free
        print(f"{found.items:,} items, {found.tokens:,} tokens, {_bytes(found.nbytes)} of disk ({_bytes(free)} free)")
        print(f"{found.unreadable:,} unreadable")
        return _status(found.items, found.unreadable)

    started = time.monotonic()
    how = {"compile": args.compile, "batch_tokens": args.batch_tokens, "ray_workers": args.ray_workers}
    done = mmproj.embed(args.model, args.inputs, args.out, **options, **how)
    for name in done.damaged_shards:
        print(f"shard {name} was damaged; what was whole in it has been kept", file=sys.stderr)
    if done.failed:
        _print_failures(mmproj.open_store(args.out), sys.stderr)
    print(
        f"{done.encoded:,} encoded ({done.tokens:,} tokens), {done.duplicates:,} duplicate, "
        f"{done.unchanged:,} unchanged, {done.failed:,} failed, {done.passed_over:,} passed over "
        f"in {time.monotonic() - started:.1f} s: {args.out}"
    )
    return _status(done.encoded + done.duplicates + done.unchanged, done.failed)


def _status(good: int, bad: int) -> Exit:
    if not good and not bad:
        raise mmproj.MediaError("the inputs hold no media")
    return Exit.SUCCESS if not bad else Exit.PARTIAL if good else Exit.FAILURE


def _print_failures(store: mmproj.Store, out: Any) -> None:
    failures = store.failures
    for key, cause in islice(failures.items(), 10):
        print(f"failed: {key if key.isprintable() else repr(key)}: {cause}", file=out)
    if len(failures) > 10:
        print(f"... and {len(failures) - 10:,} more, in mmproj.open_store(DIR).failures", file=out)


def verify(args: argparse.Namespace) -> Exit:
    """Check every byte of a store, and say what is in it."""
    store = mmproj.open_store(args.store)
    made, report = store.manifest, store.verify()
    print(f"model    {made.model}{f' at {made.revision}' if made.revision else ''}, weights {made.fingerprint}")
    print(f"dtype    {made.settings['dtype']}, stored {made.storage}")
    print(f"items    {', '.join(f'{count:,} {kind}' for kind, count in report.items.items()) or 'none'}")
    print(f"size     {report.tokens:,} tokens, {report.shards:,} shards, {_bytes(report.nbytes)}")
    _print_failures(store, sys.stdout)
    print(*report.damaged.values(), "run the job again to mend the store" if report.damaged else "all whole", sep="\n")
    return Exit.FAILURE if report.damaged else Exit.SUCCESS


def check(args: argparse.Namespace) -> Exit:
    """Compare a checkpoint's embeddings of your files with those of transformers in float32."""
    try:
        from mmproj.tools.reference import verdicts
    except ImportError as error:
        raise mmproj.ConfigError("checking needs transformers; install mmproj with its extra, [reference]") from error
    dtype, passed = "float32" if args.dtype == "auto" else args.dtype, []
    for verdict in verdicts(args.model, args.files, args.device, dtype, **_options(args)):
        print(
            "ok  " if verdict.passed else "FAIL",
            f"error {verdict.error:.1e}, allowed {verdict.bound:.1e}:",
            verdict.file,
        )
        passed.append(verdict.passed)
    return Exit.SUCCESS if all(passed) else Exit.FAILURE


def inspect(args: argparse.Namespace) -> Exit:
    """Describe a model's graphs. Only --profile and --compare need its weights."""
    checkpoint = mmproj.open_checkpoint(args.model, args.revision)
    config = builders.with_options(checkpoint.config, dict(args.option))
    target = runtime.target_for(args.device, args.dtype, config.stored_dtype)
    modalities = (args.modality,) if args.modality else builders.modalities(config)
    for modality in [choose_kind(args.input, modalities)] if args.input else modalities:
        print(mmproj.summary(config, modality))
        graph = builders.build_graph(config, modality)
        how = {"device": args.device, "dtype": args.dtype, "stop_after": args.phase}
        if args.graph:
            print(*graph.input_keys, sep="\n")
        if args.graph or (args.phase and not args.profile and not args.compare):
            print(mmproj.transform(graph, **how).hir if args.phase else graph.hir)
        if args.profile:
            print(
                mmproj.profile(
                    mmproj.bind(graph, checkpoint, **how), *mmproj.graph_inputs(config, modality, args.input)
                )
            )
        if args.compare:
            print(mmproj.compare(graph, checkpoint, *mmproj.graph_inputs(config, modality, args.input), **how))
        target.rehearse(graph.hir)
    for kernel, flaw in runtime.flaws(target.device).items():
        print(f"the plain op runs in the place of the kernel {kernel}: {flaw}")
    return Exit.SUCCESS


def extract(args: argparse.Namespace) -> Exit:
    """Write a model's front end alone, as a folder that loads offline."""
    mmproj.extract(args.model, args.out, args.revision)
    print(f"{_bytes(sum(path.stat().st_size for path in Path(args.out).iterdir()))}: {args.out}")
    return Exit.SUCCESS
