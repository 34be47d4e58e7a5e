"""The `tritune` command. It imports little, so that `--help` is quick."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tritune.common import signals
from tritune.common.about import PrintVersion
from tritune.common.errors import InputError, nearest, run_command
from tritune.coordinator.config.kinds import NAMES, SWITCH
from tritune.coordinator.config.options import DECLARED
from tritune.coordinator.config.options.declaration import PROFILE, REPORT, flag_of


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class _Join(argparse.Action):
    """A list's flag may be repeated."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, "")
        setattr(namespace, self.dest, f"{earlier},{values}" if earlier else values)


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Children only exec.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A name that the locale cannot spell must not end a sweep.
            stream.reconfigure(errors="backslashreplace")

    def command() -> int:
        with signals.handling(signals.interrupt, then_exits=arguments is None):
            return _run(arguments)

    return run_command(command)


def _run(arguments: Sequence[str] | None) -> int:
    parser, commands = build_parser()
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        flags = [flag for action in commands[given.subcommand]._actions for flag in action.option_strings]
        near = nearest(unknown[0].partition("=")[0], flags)
        hint = (
            f"Did you mean '{near}'?" if near and unknown[0].startswith("-") else "Lists take commas, without spaces."
        )
        raise InputError(f"`tritune {given.subcommand}` has no argument '{unknown[0]}'. {hint}")
    module = {"analyze": "profile", "import": "import_"}.get(given.subcommand, given.subcommand)
    status: int = importlib.import_module(f"tritune.coordinator.commands.{module}").run(given)
    return status


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(prog="tritune", description="Finds the best way to serve a model on NVIDIA Triton.")
    parser.add_argument("--version", action=PrintVersion, nargs=0, default=argparse.SUPPRESS, help="show the version")
    for name, short in (("mode", "-m"), ("quiet", "-q"), ("verbose", "-v")):
        _add_option(parser, name, short)
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for command, place, text in (
        ("profile", PROFILE, "run or resume a sweep"),
        ("analyze", PROFILE, "an old name of profile"),
        ("report", REPORT, "write results again from a checkpoint, under any goal"),
    ):
        sub = commands.add_parser(command, help=text, description=f"{text.capitalize()}.", usage="%(prog)s [options]")
        group: Any = sub
        for name, declared in DECLARED.items():
            group = sub.add_argument_group(declared.group) if declared.group else group
            if place in declared.places:
                _add_option(group, name, *declared.aliases)
        sub.add_argument("--analysis-models", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        sub.add_argument("--summarize", default=argparse.SUPPRESS, nargs="?", const="true", help=argparse.SUPPRESS)

    status = commands.add_parser("status", help="say what a checkpoint holds, also while a sweep writes it")
    take_in = commands.add_parser("import", help="take in a Model Analyzer checkpoint")
    take_in.add_argument("file", type=_path, metavar="FILE", help="an N.ckpt file, or its folder for the latest")
    for sub in (status, take_in):
        sub.add_argument("-s", "--checkpoint-directory", type=_path, default="checkpoints", metavar="DIR")
    agents = commands.add_parser("agents", help="list the agents that answer")
    for name in ("agent", "discover", "key"):
        _add_option(agents, name)
    compare = commands.add_parser(
        "compare",
        help="exit 1 if a checkpoint is worse than an older one, and 3 if the hosts were too unsteady to tell",
    )
    compare.add_argument("old", type=_path, metavar="OLD_DIR")
    compare.add_argument("new", type=_path, metavar="NEW_DIR")
    compare.add_argument("--threshold", default="10", metavar="PERCENT", help="how much worse is too much; default: 10")
    compare.add_argument("--format", choices=("table", "markdown"), default="table")
    compare.add_argument("--markdown", dest="format", action="store_const", const="markdown", help="for a pull request")
    keygen = commands.add_parser("keygen", help="write agent.key and coordinator.key")
    keygen.add_argument("folder", type=_path, metavar="DIR")
    return parser, dict(commands.choices)


def _add_option(parser: Any, name: str, *aliases: str) -> None:
    declared = DECLARED[name]
    settings: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": declared.help.replace("%", "%%")}
    if declared.kind is SWITCH:
        settings |= {"action": "store_const", "const": "true"}
    else:
        settings |= {"metavar": declared.kind.name, "action": _Join if declared.kind is NAMES else "store"}
    parser.add_argument(*sorted([flag_of(name), *aliases], key=lambda flag: flag.startswith("--")), **settings)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))
