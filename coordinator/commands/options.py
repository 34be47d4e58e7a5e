"""The options of `profile` and `report`, from parsed arguments."""

import argparse

from tritune.coordinator.config.load import load
from tritune.coordinator.config.options import Options
from tritune.coordinator.terminal import Terminal


def read_options(command: str, given: argparse.Namespace) -> tuple[Options, Terminal]:
    flags = {name: text for name, text in vars(given).items() if name != "subcommand"}
    warnings: list[str] = []
    if given.subcommand == "analyze":
        warnings.append("'analyze' is an old name. It works, but write 'profile'.")
    options = load(command, flags, warnings.append)
    return options, Terminal.of(options.quiet, warnings)
