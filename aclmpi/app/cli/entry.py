"""Arguments in; one message and an exit code out."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

from aclmpi.app.cli.commands import IN_ONE_PROCESS, ON_ALL_RANKS, relaunch
from aclmpi.app.console import Console
from aclmpi.distributed.guard import guard
from aclmpi.distributed.launch import launcher
from aclmpi.distributed.signals import stop_requests
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, RunError
from aclmpi.memory import exhaustion_explained
from aclmpi.text import printable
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


def _count(text: str, least: int = 1) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {least} up")
    return int(text)


def _times(text: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError("give numbers with commas, such as 30,365") from None


def _counts(text: str) -> list[int]:
    return sorted(set(map(_count, text.split(","))))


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
    command(
        "plan", "find groups and weights, and estimate a run's time and memory", configured=True
    )
    study = command("study", "run experiments over seeds, and write their tables and figures")
    study.add_argument("file", type=Path, metavar="FILE", help="a study, or a config")
    study.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="for all runs")
    study.add_argument(
        "--only", action="append", default=[], metavar="NAME", help="an experiment; may be repeated"
    )
    study.add_argument(
        "--seeds",
        type=partial(_count, least=0),
        default=3,
        metavar="N",
        help="default: 3; 0 only writes the tables",
    )
    study.add_argument("--short", action="store_true", help="use the study's cut-down settings")
    study.add_argument("--out", type=Path, metavar="DIR", help="default: runs/NAME-study")
    predict = command("predict", "label new examples with a client's model")
    join = command("join", "give a new client a model, with no retraining")
    export = command("export", "save a client's model as ONNX, with its preprocessing")
    for sub in (predict, join, export):
        sub.add_argument("run", type=Path, metavar="RUN", help="a run folder")
        sub.add_argument("--client", required=sub is not predict, metavar="NAME")
        code = partial(sub.add_mutually_exclusive_group().add_argument, dest="trust", default=None)
        code("--trust-code", action="store_true", help="import whatever code the run names")
        code("--no-code", action="store_false", help="refuse a run that names code")
    for sub, text in ((predict, "examples"), (join, "the client's labelled examples")):
        sub.add_argument("input", type=Path, metavar="INPUT", help=f"{text}, in the run's format")
    export.add_argument("file", type=Path, metavar="FILE.onnx")
    for sub in (predict, export):
        sub.add_argument("--method", metavar="M", help="default: auto, if the run has it")
    predict.add_argument("--at", type=_times, default=[], help="survival times, such as 30,365")
    predict.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    report = command("report", "write a run's report again, or compare runs and seeds")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    report.add_argument("--out", type=Path, metavar="FILE")
    scale = command("scale", "measure and project training time by rank count", configured=True)
    scale.add_argument("--ranks", type=_counts, default=[1, 2], help="such as 1,2,4")
    scale.add_argument("--steps", type=_count, default=5, help="steps in each of five timings")
    command("doctor", "check MPI, hosts, threads, GPUs and solvers")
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


def main(argv: Sequence[str] | None = None) -> int:
    speaks = _speaks()
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        args = parse(argv)
        if args.command in IN_ONE_PROCESS:
            if speaks:
                with exhaustion_explained():
                    IN_ONE_PROCESS[args.command](args, Console(True))
            return 0
        if args.command == "scale" and args.ranks[-1] > 1 and launcher() is None:
            relaunch(args, list(sys.argv[1:] if argv is None else argv))
        with ExitStack() as stack:
            if args.command in ("run", "study"):  # from now on, since PyTorch loads slowly
                args.stop = stack.enter_context(stop_requests())
            world = World()
            speaks = world.is_root
            with guard(world):
                ON_ALL_RANKS[args.command](args, world, Console(speaks))
    except RunError as error:
        if speaks if error.told_here is None else error.told_here:
            print(f"aclmpi: {printable(str(error))}", file=sys.stderr, flush=True)
        return error.exit_code
    except BrokenPipeError:  # as in `aclmpi predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print("aclmpi: interrupted.", file=sys.stderr)
        return 1
    return 0
