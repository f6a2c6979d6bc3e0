"""The commands that read and keep stores."""

import json
from itertools import islice
from typing import get_args

import mmproj
from mmproj.cli.parsing import Args, Commands, Exit, in_bytes, one_line, report
from mmproj.spec.config import Modality


def declare(commands: Commands) -> None:
    for function in (verify, reclaim):
        commands.add(function).add_argument("store", metavar="STORE")
    for function in (keys, failures):
        commands.add(function).add_argument("stores", nargs="+", metavar="STORE")

    sub = commands.add(remove)
    sub.add_argument("store", metavar="STORE")
    sub.add_argument("keys", nargs="+", metavar="KEY")

    sub = commands.add(prune)
    sub.add_argument("store", metavar="STORE")
    sub.add_argument("--dry-run", action="store_true", help="only list them")

    sub = commands.add(merge)
    sub.add_argument("stores", nargs="+", metavar="STORE")
    sub.add_argument("--out", required=True, metavar="DIR", help="a new folder, on the same file system")

    sub = commands.add(export)
    sub.add_argument("stores", nargs="+", metavar="STORE")
    sub.add_argument("--out", required=True, metavar="FILE", help="its name ends in .parquet or .npz")
    help = "one vector an item, the mean of its tokens; unlike CLIP's, it shares no space with text"
    sub.add_argument("--pooled", action="store_true", help=help)
    sub.add_argument("--only", choices=get_args(Modality), help="take this modality alone")


def failure_lines(store: mmproj.Store) -> list[str]:
    failed = store.failures
    lines = [f"failed: {one_line(key)}: {cause}" for key, cause in islice(failed.items(), 10)]
    return lines + [f"... and {len(failed) - 10:,} more, which `mmproj failures` lists"] * (len(failed) > 10)


def verify(args: Args) -> Exit:
    """Check every byte of a store, and say what is in it."""
    store = mmproj.open_store(args.store)
    made, found = store.manifest, store.verify()
    maker = {name: getattr(made, name) for name in ("model", "revision", "fingerprint", "storage", "settings")}
    report(
        args,
        maker | found._asdict() | {"failed": len(store.failures)},
        f"model    {made.model}{f' at {made.revision}' if made.revision else ''}, weights {made.fingerprint}",
        f"dtype    {made.settings['dtype']}, stored {made.storage}",
        f"items    {', '.join(f'{count:,} {kind}' for kind, count in found.items.items()) or 'none'}",
        f"size     {found.tokens:,} tokens, {found.shards:,} shards, {in_bytes(found.nbytes)}",
        *failure_lines(store),
        *found.damaged.values(),
        "run the job again to mend the store" if found.damaged else "all whole",
    )
    return Exit.FAILURE if found.damaged else Exit.SUCCESS


def keys(args: Args) -> Exit:
    """List the keys that have embeddings."""
    store = mmproj.open_store(args.stores)
    for line in [json.dumps(list(iter(store)))] if args.json else map(one_line, store):
        print(line)
    return Exit.SUCCESS


def failures(args: Args) -> Exit:
    """List the keys that gave no embedding, each with the cause."""
    failed = mmproj.open_store(args.stores).failures
    report(args, failed, *(f"{one_line(key)}: {cause}" for key, cause in failed.items()))
    return Exit.SUCCESS


def remove(args: Args) -> Exit:
    """Take keys out of a store. `reclaim` then frees their space."""
    mmproj.open_store(args.store).remove(args.keys)
    report(args, {"removed": args.keys}, f"{len(args.keys):,} removed")
    return Exit.SUCCESS


def prune(args: Args) -> Exit:
    """Take out the keys whose files are gone. Run it from the folder that the job ran in."""
    gone = mmproj.open_store(args.store).prune(args.dry_run)
    report(args, {"gone": gone}, *map(one_line, gone), f"{len(gone):,} {'would be ' * args.dry_run}removed")
    return Exit.SUCCESS


def reclaim(args: Args) -> Exit:
    """Free the space of rows that were removed or replaced."""
    freed = mmproj.open_store(args.store).reclaim()
    report(args, {"freed_bytes": freed}, f"{in_bytes(freed)} freed")
    return Exit.SUCCESS


def merge(args: Args) -> Exit:
    """Join stores into a new one, with no encoding and no copying."""
    store = mmproj.merge(args.stores, args.out)
    facts = {"items": len(store), "failed": len(store.failures), "store": args.out}
    report(args, facts, "{items:,} items, {failed:,} failed: {store}".format(**facts))
    return Exit.SUCCESS


def export(args: Args) -> Exit:
    """Write embeddings as Parquet or numpy, whole or pooled."""
    count = mmproj.open_store(args.stores).export(args.out, pooled=args.pooled, only=args.only)
    report(args, {"items": count, "file": args.out}, f"{count:,} items: {args.out}")
    return Exit.SUCCESS
