"""How an engine's program takes its model and its flags, and which of those are searched unasked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

Values = tuple[str, ...]


@dataclass(frozen=True)
class Program:
    """Flags are named here without their leading dashes, and with dashes between their words."""

    words: tuple[str, ...] = ()  # Those that start it. None for a program of which nothing is known.
    other_words: tuple[str, ...] = ()  # Another way to start it, which a user may choose.
    model_words: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()  # Switches without which it would not tell of its cache and its queue.
    endpoint_switches: Mapping[str, str] = field(default_factory=dict)  # By endpoint: the one that it needs for that.
    space: Mapping[str, Values] = field(default_factory=dict)
    prefix_cache: str = ""  # The switch that turns its prefix cache on or off.
    # The flags with which it drafts tokens from the prompt's own n-grams, and from the user's draft model.
    ngram_flags: Mapping[str, str] = field(default_factory=dict)
    draft_flags: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)  # Those that depend on neither version nor hardware.
    aliases: Mapping[str, str] = field(default_factory=dict)
    hub_words: tuple[str, ...] = ()  # In place of `model_words`, for a name on a hub.
    reads_config: bool = False  # It takes further flags from --config FILE.
    config_wins: bool = False  # What that file sets, no flag can change.
    config_sections: Mapping[str, Values] = field(default_factory=dict)  # The flags that a section of it stands for.
    negatable: str = ""  # A pattern of the switches that are turned off by --no-NAME. The others are left out.
    spelt_out: str = ""  # A pattern of the flags that take `true` or `false` as their value.
    underscored: str = ""  # A pattern of the flags that it takes only with underscores.
    spellings: Mapping[str, str] = field(default_factory=dict)  # Of the flags that are not written as they are named.
    abbreviates: bool = False  # It takes the start of a flag for the whole, as argparse does.

    def name_of(self, flag: str) -> str:
        """Returns one name for all the ways to write a flag."""
        name, dot, keys = flag.lstrip("-").partition("=")[0].partition(".")
        name = name.replace("_", "-")
        if self.abbreviates and name not in self.aliases and not re.match(r"-[^-]", flag):
            name = self._written_out(name)
        return self.aliases.get(name, name) + dot + keys  # After a dot come JSON's keys, which keep their underscores.

    def flag_of(self, name: str) -> str:
        """Returns a flag as the program takes it."""
        written = name.replace("-", "_") if re.fullmatch(self.underscored, name) else name
        return self.spellings.get(name, f"--{written}")

    def _written_out(self, start: str) -> str:
        """Returns the one flag that begins so, of those that we set or read. The engine refuses an ambiguous start."""
        known = {*self.space, *self.aliases, *self.aliases.values(), "host", "port"}
        names = {self.aliases.get(name, name) for name in known if name.startswith(start)}
        return names.pop() if len(names) == 1 else start

    def words_for(self, flag: str, value: str | bool | None) -> list[str]:
        """Returns the words that give a flag a value, or turn a switch on or off. None leaves it out."""
        if not isinstance(value, bool):
            return [] if value is None else [flag, value]
        name = self.name_of(flag)
        if re.fullmatch(self.spelt_out, name):
            return [flag, str(value).lower()]
        if value:
            return [flag]
        return [f"--{opposite_of(name)}"] if re.fullmatch(self.negatable, name.removeprefix("no-")) else []


def opposite_of(switch: str) -> str:
    return switch.removeprefix("no-") if switch.startswith("no-") else f"no-{switch}"


def aliases(**short_forms: str) -> dict[str, str]:
    """Takes the other names of each flag, with spaces between them."""
    return {short: name.replace("_", "-") for name, shorts in short_forms.items() for short in shorts.split()}
