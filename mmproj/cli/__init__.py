"""The mmproj command."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from mmproj.cli import embedding, models, serving, stores
from mmproj.cli.parsing import Commands, Exit
from mmproj.errors import MmprojError


def main(argv: Sequence[str] | None = None) -> int:
    commands = Commands()
    for module in (embedding, stores, models, serving):
        module.declare(commands)
    args = commands.parse(argv)
    try:
        return args.command(args)
    except MmprojError as error:
        print(f"mmproj: {error}", file=sys.stderr)
        return Exit.FAILURE
    except KeyboardInterrupt:
        print("mmproj: interrupted; the same command goes on from here", file=sys.stderr)
        return Exit.INTERRUPTED


def program() -> NoReturn:
    """The command itself. A scheduler's SIGTERM acts as Ctrl-C does, so that work is committed and drafts removed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`. Python would meet it again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = Exit.FAILURE
    sys.exit(status)
