"""What all commands share: their usual arguments, their reports and their exit statuses."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from importlib.metadata import version
from typing import Any, NoReturn

from tqdm import tqdm

import mmproj
from mmproj.plumbing.files import parse_json
from mmproj.plumbing.words import suggestion

Args = argparse.Namespace

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


class Exit(IntEnum):
    SUCCESS = 0
    FAILURE = 1
    PARTIAL = 3  # 2 is argparse's, for bad usage
    INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if found := re.search(r"invalid choice: '(.*?)'(?= \(choose from (.*)\))", message):
            message = message.replace(found[0], found[0] + suggestion(found[1], re.findall(r"[\w-]+", found[2])))
        super().error(message)


class Commands:
    def __init__(self) -> None:
        self._parser = _Parser(prog="mmproj", description=mmproj.__doc__)
        self._parser.add_argument("--version", action="version", version=f"mmproj {version('mmproj')}")
        self._commands = self._parser.add_subparsers(required=True, metavar="COMMAND")

    def add(self, function: Callable[[Args], Exit], model: bool = False, runs: bool = False) -> argparse.ArgumentParser:
        """A command that is named and described as its function is."""
        sub = self._commands.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        sub.set_defaults(command=function, parser=sub)
        sub.add_argument("--json", action="store_true", help="report as JSON")
        if model:
            sub.add_argument("model", help="a Hub id or a folder")
            sub.add_argument("--revision", help="a branch, tag or commit on the Hub")
        if runs:
            help = "a preprocessing option, such as max_soft_tokens=560"
            sub.add_argument(
                "-o", "--option", action="append", default=[], type=_option, metavar="NAME=VALUE", help=help
            )
            sub.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, ...")
            dtypes = ["auto", "float32", "bfloat16", "float16", "int8"]
            sub.add_argument("--dtype", default="auto", type=_dtype, choices=dtypes, help="or fp32, bf16, fp16")
        return sub

    def parse(self, argv: Sequence[str] | None) -> Args:
        words = list(sys.argv[1:] if argv is None else argv)
        sub = self._commands.choices.get(words[0]) if words else None
        # Only a command's own parser can take flags among its other arguments.
        args, unknown = sub.parse_known_intermixed_args(words[1:]) if sub else self._parser.parse_known_args(words)
        if unknown:
            flags = re.findall(r"--[\w-]+", args.parser.format_usage())
            args.parser.error(
                f"unrecognized arguments: {' '.join(unknown)}{suggestion(unknown[0].partition('=')[0], flags)}"
            )
        return args


def _dtype(text: str) -> str:
    return _SHORT_DTYPES.get(text.lower(), text.removeprefix("torch."))


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _option(text: str) -> tuple[str, Any]:
    name, value = assignment(text)
    with suppress(ValueError):
        return name, parse_json({"True": "true", "False": "false"}.get(value, value))
    return name, value


def options_of(args: Args, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("revision", *names)} | dict(args.option)


def report(args: Args, facts: Any, *lines: str) -> None:
    """The facts for programs, or the lines for people."""
    if args.json:
        print(json.dumps(facts, default=str))
    elif lines:
        print(*lines, sep="\n")


def in_bytes(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


def one_line(key: str) -> str:
    return key if key.isprintable() else repr(key)
