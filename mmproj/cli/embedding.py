"""`mmproj embed`: a job over files or a data set, and its dry run."""

import os
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, get_args

import mmproj
from mmproj.cli.parsing import Args, Commands, Exit, assignment, in_bytes, options_of, report
from mmproj.cli.stores import failure_lines
from mmproj.jobs.data_sets import DataSet
from mmproj.jobs.job import BATCH_TOKENS
from mmproj.jobs.precomputing import precomputed
from mmproj.jobs.tables import is_data_set, library, saved_in
from mmproj.spec.config import Modality


def declare(commands: Commands) -> None:
    sub = commands.add(embed, model=True, runs=True)
    help = "files, folders, .txt lists of paths or .tar shards; or a data set's .parquet, .json or .jsonl files"
    sub.add_argument("inputs", nargs="*", metavar="INPUT", help=help)
    sub.add_argument("--out", type=Path, metavar="DIR", help="the store, which is made if it is new")
    sub.add_argument("--only", choices=get_args(Modality), help="take this modality alone, such as videos' audio")
    sub.add_argument("--shard", metavar="I/N", help="take the Ith of N shares, from 0; `merge` joins the stores")
    sub.add_argument("--storage", choices=["exact", "int8"], default="exact", help="int8 is smaller, and lossy")
    sub.add_argument("--features", action="store_true", help="the tower's features, from before the projector")
    sub.add_argument("--compile", action="store_true", help="replay CUDA graphs, or elsewhere use torch.compile")
    sub.add_argument("--batch-tokens", type=int, default=BATCH_TOKENS, metavar="N", help="the most tokens in a batch")
    sub.add_argument("--ray-workers", type=int, metavar="N", help="run on Ray, with this many actors")
    sub.add_argument("--dry-run", action="store_true", help="only count the tokens and the disk that are left to do")

    rows = sub.add_argument_group("data sets")
    rows.add_argument("--dataset", metavar="NAME", help="a name for load_dataset, or a folder of save_to_disk")
    rows.add_argument("--subset", metavar="NAME", help="its configuration")
    rows.add_argument("--split", metavar="NAME", help="by default, train")
    rows.add_argument("--root", metavar="DIR", help="where its paths count from; by default, its file's folder")
    help = "which column has the messages, prompt, completion, images, audios or videos"
    rows.add_argument("--column", action="append", default=[], type=assignment, metavar="ROLE=NAME", help=help)
    rows.add_argument("--fetch", action="store_true", help="download its http addresses")


def embed(args: Args) -> Exit:
    """Encode media or a data set into a store. A rerun does only what is missing, failed or changed."""
    if not args.out and not args.dry_run:
        args.parser.error("give --out DIR, or --dry-run")
    data, reading = _inputs(args)
    options = options_of(args, "device", "dtype", "features", "storage")
    part = {name: getattr(args, name) for name in ("only", "shard") if getattr(args, name)}
    inputs = data if reading is None else DataSet(data, *reading) if part or args.dry_run else None
    if args.dry_run:
        return _dry_run(args, inputs, options | part)

    started, left_out, rows = time.monotonic(), list[int](), None
    options |= {"compile": args.compile, "batch_tokens": args.batch_tokens, "ray_workers": args.ray_workers}

    def note(number: int, cause: str) -> None:
        left_out.append(number)
        print(f"left out: row {number}: {cause}", file=sys.stderr)

    if inputs is not None or reading is None:
        done = mmproj.embed(args.model, inputs, args.out, **options, **part)
    else:
        rows, done = precomputed(args.model, data, args.out.expanduser().absolute(), note, *reading, **options)
    for name in done.damaged_shards:
        print(f"shard {name} was damaged; what was whole in it has been kept", file=sys.stderr)
    if done.failed and rows is None:
        print(*failure_lines(mmproj.open_store(args.out)), sep="\n", file=sys.stderr)
    seconds = time.monotonic() - started
    report(
        args,
        done._asdict()
        | {"seconds": seconds, "store": args.out}
        | ({"rows": rows, "left_out": left_out} if rows else {}),
        f"{done.encoded:,} encoded ({done.tokens:,} tokens), {done.duplicates:,} duplicate, "
        f"{done.unchanged:,} unchanged, {done.failed:,} failed, {done.passed_over:,} passed over "
        f"in {seconds:.1f} s: {args.out}",
        *[f"{len(left_out):,} rows left out; the others are datasets.Dataset.from_file({str(rows)!r})"] * bool(rows),
    )
    return _status(done.encoded + done.duplicates + done.unchanged, done.failed + len(left_out), bool(args.shard))


def _inputs(args: Args) -> tuple[Any, tuple[Any, ...] | None]:
    """The inputs, and if they are a data set, how to read it."""
    if bool(args.inputs) == bool(args.dataset):
        args.parser.error("give either INPUT or --dataset")
    is_table = bool(args.dataset) or is_data_set(args.inputs)
    unused = [] if args.dataset else ["subset", "split"] + ["root", "column", "fetch"] * (not is_table)
    for flag in (flag for flag in unused if getattr(args, flag)):
        args.parser.error(f"--{flag} is for {'--dataset' if flag in ('subset', 'split') else 'a data set'}")
    if not is_table:
        return args.inputs, None
    columns = defaultdict[str, list[str]](list)
    for role, name in args.column:
        columns[role] += [name] if name else []
    data, folder = (args.inputs, None) if args.inputs else _data_set(args)
    return data, (args.root or folder, columns, args.fetch)


def _data_set(args: Args) -> tuple[Any, str | None]:
    """What --dataset names, and the folder of its data files if they are on this machine."""
    split = args.split or "train"
    if os.path.isfile(args.dataset):  # noqa: PTH113
        args.parser.error("--dataset takes a name or a folder; give a file as INPUT")
    # `load_dataset` would open a saved folder too, but would add the rows that `map` has cached in it.
    if (saved := saved_in(args.dataset)) is not None:
        splits = saved if isinstance(saved, dict) else {"train": saved}
        if args.subset or split not in splits:
            args.parser.error(f"{args.dataset} has no subsets, and no split but {', '.join(splits)}")
        return splits[split], None
    try:
        # A data set that declares no subsets would take any name, and give all its rows.
        if args.subset and args.subset not in (subsets := library().get_dataset_config_names(args.dataset)):
            args.parser.error(f"{args.dataset} has no subset but {', '.join(subsets)}")
        stream = library().load_dataset(args.dataset, args.subset, split=split, streaming=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise mmproj.MediaError(f"the data set {args.dataset} cannot be opened: {error}") from error
    return stream, args.dataset if os.path.isdir(args.dataset) else None  # noqa: PTH112


def _dry_run(args: Args, inputs: Any, options: dict[str, Any]) -> Exit:
    found, out = mmproj.estimate(args.model, inputs, args.out, **options), (args.out or Path()).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (out, *out.parents) if path.exists())).free
    report(
        args,
        found._asdict() | {"free_bytes": free},
        f"{found.items:,} items, {found.tokens:,} tokens, {in_bytes(found.nbytes)} of disk ({in_bytes(free)} free)",
        f"{found.unreadable:,} unreadable",
    )
    has_store = bool(args.out) and any(out.glob("store.json"))
    return _status(found.items or has_store, found.unreadable, bool(args.shard))


def _status(good: int, bad: int, may_be_empty: bool) -> Exit:
    if not good and not bad and not may_be_empty:
        raise mmproj.MediaError("the inputs hold no media; for a data set's folder, use --dataset")
    return Exit.SUCCESS if not bad else Exit.PARTIAL if good else Exit.FAILURE
