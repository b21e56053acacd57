"""Arguments in; one message and an exit code out."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NoReturn

from aclmpi.console import Console, printable
from aclmpi.errors import InputError, RunError
from aclmpi.parallel.guard import guard
from aclmpi.parallel.launch import launcher
from aclmpi.parallel.signals import stop_requests
from aclmpi.parallel.world import World
from aclmpi.version import VERSION


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")

    def _print_message(self, message: str, file: object = None) -> None:
        if _speaks():
            sys.stdout.write(message)


def _speaks() -> bool:
    """Whether this is the launcher's first process, which is known before MPI starts."""
    return (launcher() or ("", 1, 0))[2] == 0


def build_parser() -> Parser:
    parser = Parser(
        prog="aclmpi",
        description="Find which clients should train together, and train a model for each group.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"aclmpi {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, configured: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if configured:
            sub.add_argument("config", type=Path, metavar="CONFIG", help="a YAML file")
            sub.add_argument(
                "overrides",
                nargs="*",
                default=[],
                metavar="KEY=VALUE",
                help="such as train.lr=1e-3",
            )
            sub.add_argument(
                "--out", type=Path, metavar="DIR", help="default: a new folder in runs/"
            )
        return sub

    run = command("run", "plan, train and score every method", configured=True)
    run.add_argument("--resume", action="store_true", help="go on from the last checkpoint, if any")
    command("plan", "find groups and weights, with no training", configured=True)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at the first option.
    if stray := [word for word in rest if word.startswith("-") or "overrides" not in args]:
        raise InputError(f"Unknown argument {stray[0]}. See 'aclmpi {args.command} --help'.")
    if rest:
        args.overrides = [*args.overrides, *rest]
    return args


def _experiment(args: argparse.Namespace, world: World, console: Console, stop: list[int]) -> None:
    from aclmpi.config import load_config

    config = world.on_root(partial(load_config, args.config, args.overrides))
    from aclmpi import experiment
    from aclmpi.results.folder import default_path

    resume = args.command == "run" and args.resume
    stem = args.config.stem + ("-plan" if args.command == "plan" else "")
    out = args.out or world.on_root(partial(default_path, stem, resume))
    if args.command == "run":
        results = experiment.run(config, out, resume, world, console, stop)
    else:
        results = experiment.plan(config, out, world, console)
    console.closing_table(results)
    console.say(f"Saved in {out}, after {results['seconds']['total']:.1f} s.")


def main(argv: Sequence[str] | None = None) -> int:
    speaks = _speaks()
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        args = parse(argv)
        with stop_requests() if args.command == "run" else nullcontext([]) as stop:
            world = World()
            speaks = world.is_root
            with guard(world):
                _experiment(args, world, Console(speaks), stop)
    except RunError as error:
        if speaks:
            print(f"aclmpi: {printable(str(error))}", file=sys.stderr, flush=True)
        return error.exit_code
    except KeyboardInterrupt:
        print("aclmpi: interrupted.", file=sys.stderr)
        return 1
    return 0
