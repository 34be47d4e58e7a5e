"""Finds tokens, keys and passwords, and puts a mark such as `{secret:HF_TOKEN}` in their place.

The real values reach the server and nothing else. The coordinator stores and hashes a server only as `hide_server`
gives it, and an agent passes all that it says through `scrub`. A mark names the environment variable from which a
start script takes the value.
"""

import contextlib
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from tritune.common.secret_names import MENTION, is_further_secret, is_secret
from tritune.common.trial import Flag, Server

MARK = re.compile(r"\{secret:(\w+)\}")
_UNQUOTED = "{number}"  # Before the mark of a number in JSON, which must not become a string.
_NUMBER = re.compile(rf'"{_UNQUOTED}({MARK.pattern})"')
_SHORTEST = 4  # A shorter value is hidden only where its name stands before it.
_SHORTEST_IN_A_WORD = 8  # A shorter one may be a part of any word.
_SHORTEST_UNNAMED = 12  # A shorter one may be a model's name, so under an innocent flag it is taken for a setting.
_SHORTEST_STUMP = 6  # Of a secret that was cut off with the end of a line.

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)
_HEADER = r"\w{1,60}[_-][\w-]{1,60}|(?i:authorization|cookie|password)"  # Prose has `token: x` too.
_SCHEME = r"(?:(?:Bearer|Basic|Token) +)?"
_QUOTE = r"""\\?["']"""
_QUOTED = r"""(?<=")[^"\n]*?(?=\\?")|(?<=')[^'\n]*(?=')"""
_BARE = rf"""(?![\[{{]+ *(?:{_QUOTE}|[\]}}]))(?:(?<=["']: )[^\s"',)\]}}]+|[^\s"',;&)]+)"""  # No bracket of JSON's.
_VALUE = rf"(?P<list>\[ *(?={_QUOTE}))?(?:{_QUOTE})?{_SCHEME}(?P<value>{_QUOTED}|{_BARE})"
_NEXT_ITEM = re.compile(rf"{_QUOTE}, *(?={_QUOTE}){_VALUE}")
_NEXT_WORD = re.compile(rf"""["']? +(?![|<>#]|\d>){_VALUE}""")
# Within a script, JSON, a URL's query, a header or a log. Each looks ahead, so that one value may hold another name.
_NAMED = (
    re.compile(rf"""(?<![\w.{{-])(?=(?P<name>[\w.-]+)(?:=|\\?["']: ?){_VALUE})"""),
    re.compile(rf"""(?<![\w.-])(?=(?P<name>--?[A-Za-z][\w.-]*)(?: +|["'], ?)(?!["']?-){_VALUE})"""),
    re.compile(rf"(?<![\w.{{-])(?=(?P<name>{_HEADER}): ?{_VALUE})"),
)
# What is a secret under any name.
_SHAPED = (
    ("URL_PASSWORD", re.compile(r"""://[^\s/:@"'\[]*:(?P<value>[^\s/"]+|(?!\d+[/,]|\{port\})[^\s"@]+)@""")),
    ("URL_PASSWORD", re.compile(r"^[\w.-]+:(?P<value>[^\s/]+)@[\w.-]+:\d+(/|$)")),
    ("URL_TOKEN", re.compile(r"://(?P<value>[\w-]{16,})@")),
    ("HF_TOKEN", re.compile(r"\b(?P<value>hf_[A-Za-z0-9]{30,})\b")),
    ("API_KEY", re.compile(r"\b(?P<value>(sk|nvapi|ghp|glpat)[_-](?=[\w-]*[A-Za-z0-9]{20})[\w-]+)")),
    ("API_KEY", re.compile(r"\bBearer (?P<value>[\w.~+/=-]{12,})")),
)


class Secrets:
    """Holds the secrets that are known. Hiding one makes it known, so that it is also found without its name."""

    def __init__(self) -> None:
        self._marks: dict[tuple[str, str], str] = {}  # By variable and value.
        self._spellings: dict[str, str] = {}  # The mark for each way in which a known value may be written.

    @classmethod
    def around(cls, server: Server, environment: Mapping[str, str]) -> "Secrets":
        """Returns all that a server could print which was started in that environment."""
        secrets = cls()
        secrets.hide_server(server, environment)
        secrets.add(server.key_variable, environment.get(server.key_variable, ""))
        return secrets

    def add(self, name: str, value: str) -> str:
        """Makes a secret known, and returns its mark. A second value of one name gets a number."""
        variable = re.sub(r"\W|^(?=\d)", "_", name.lstrip("-"), flags=re.ASCII).upper() or "SECRET"
        if variable in ("USER", "PWD"):  # Every shell sets these, so a start script would not miss them.
            variable += "_SECRET"
        if (variable, value) not in self._marks:
            count = sum(known == variable for known, _ in self._marks)
            mark = f"{{secret:{variable}_{count + 1}}}" if count else f"{{secret:{variable}}}"
            self._marks[variable, value] = mark
            escaped = (json.dumps(value)[1:-1], repr(value)[1:-1], urllib.parse.quote(value, safe=""))
            parts = (*value.splitlines(), *value.split(","), value.partition(":")[2])  # Of a list, or of a login.
            for spelling in (*escaped, urllib.parse.unquote(value), *parts):
                if len(spelling := re.sub(f"^{_SCHEME}", "", spelling.strip())) >= _SHORTEST:
                    self._spellings.setdefault(spelling, mark)
        return self._marks[variable, value]

    def hide(self, name: str, value: str) -> str:
        """Returns the value of a flag or variable: its mark if it is a secret, or else with marks for those in it."""
        return self.add(name, value) if is_secret(name, value) else self._hide_within(value)

    def hide_words(self, words: Sequence[str]) -> tuple[str, ...]:
        """Returns a command with marks for its secrets."""
        hidden, flag = [], ""  # The flag of the word before, if that word was a secret.
        for before, word in itertools.pairwise(("", *words)):
            if _FLAG.fullmatch(before) and not word.startswith("--") and is_secret(before, word):
                flag = before
            elif flag and not is_further_secret(flag, word):
                flag = ""
            if flag:
                hidden.append(self.add(flag, word))
            elif re.fullmatch(r"-[a-z]{0,3}c", before):  # In a script, a value ends at the first space.
                hidden.append(self._hide_within(word, is_script=True))
            elif assignment := _ASSIGNMENT.fullmatch(word):
                hidden.append(f"{assignment[1]}={self.hide(*assignment.groups())}")
            else:
                hidden.append(self._hide_within(word))
        return tuple(hidden)

    def hide_flags(self, flags: Iterable[Flag]) -> tuple[Flag, ...]:
        return tuple(flag if flag.is_file else replace(flag, value=self.hide(flag.name, flag.value)) for flag in flags)

    def hide_server(self, server: Server, environment: Mapping[str, str]) -> Server:
        """Returns the server as it may be stored and shown. One without secrets stays as it is.

        A secret of the server or of that environment is also found where a shell has put it under another name.
        """
        docker = server.docker
        server = replace(
            server,
            environment={name: self.hide(name, value) for name, value in server.environment.items()},
            command=self.hide_words(server.command),
            flags=self.hide_flags(server.flags),
            client_flags=self.hide_flags(server.client_flags),
            model_path=self._hide_within(server.model_path),
            endpoint=self._hide_within(server.endpoint),
            metrics_url=self._hide_within(server.metrics_url),
            docker=docker and replace(docker, arguments_json=self._hide_within(docker.arguments_json)),
        )
        for name, value in environment.items():
            self.hide(name, value)
        return replace(
            server,
            environment={name: self._hide_known(value) for name, value in server.environment.items()},
            command=tuple(map(self._hide_known, server.command)),
            flags=tuple(replace(flag, value=self._hide_known(flag.value)) for flag in server.flags),
            model_path=self._hide_known(server.model_path),
        )

    def scrub(self, text: str) -> str:
        """Returns what a program printed without the known secrets, and without what else looks like one."""
        for spelling in sorted(self._spellings, key=len, reverse=True):
            if spelling[:_SHORTEST_STUMP] in text:
                text = re.sub(_pattern_of(spelling), self._spellings[spelling], text, flags=re.MULTILINE)
        # What only looks like a secret is not remembered: a log must not be able to blank out words elsewhere.
        return "\n".join(Secrets()._hide_within(line) for line in text.split("\n"))

    def _hide_known(self, text: str) -> str:
        for (_, value), mark in self._marks.items():
            if len(value) >= _SHORTEST_UNNAMED:
                text = text.replace(value, mark)
        return text

    def _hide_in_json(self, name: str, value: object) -> object:
        if isinstance(value, dict):
            outer = f"{name}_" if is_secret(name, "any") else ""  # As in {"api_keys": {"alice": ...}}.
            return {
                key: self._hide_in_json(key if is_secret(key, "any") else outer + key, child)
                for key, child in value.items()
            }
        if isinstance(value, list):
            if all(isinstance(item, str) and not is_secret(name, item) for item in value):
                return list(self.hide_words(value))
            return [self._hide_in_json(name, item) for item in value]
        if isinstance(value, str):
            return self.hide(name, value)
        return _UNQUOTED + self.add(name, str(value)) if is_secret(name, str(value)) else value

    def _hide_within(self, text: str, is_script: bool = False) -> str:
        if text.lstrip().startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):
                hidden = self._hide_in_json("", parsed := json.loads(text))
                # Without a secret it keeps its spelling, on which stored keys depend.
                return text if hidden == parsed else _NUMBER.sub(r"\1", json.dumps(hidden, ensure_ascii=False))
        found = [(*one.span("value"), name) for name, shape in _SHAPED for one in shape.finditer(text)]
        if MENTION.search(text):
            found += _named_secrets(text, is_script)
        parts, done = [], 0
        for start, end, name in sorted(found, key=lambda one: (one[0], -one[1])):
            if start >= done and not MARK.match(text, start):
                parts += [text[done:start], self.add(name, text[start:end])]
                done = end
        return "".join(parts) + text[done:]


def holds_secret(name: str, value: str) -> bool:
    return Secrets().hide(name, value) != value


def _named_secrets(text: str, is_script: bool) -> Iterator[tuple[int, int, str]]:
    """Yields the start, the end and the name of each secret that follows its name, alone or as one of several."""
    for first in (one for pattern in _NAMED for one in pattern.finditer(text)):
        name, values = first["name"], [first]
        if first["list"]:
            while item := _NEXT_ITEM.match(text, values[-1].end("value")):
                values.append(item)
        elif is_script and name.startswith("-") and text[first.end("name")] == " " and is_secret(name, first["value"]):
            while (word := _NEXT_WORD.match(text, values[-1].end("value"))) and is_further_secret(name, word["value"]):
                values.append(word)
        yield from ((*one.span("value"), name) for one in values if is_secret(name, one["value"]))


def _pattern_of(spelling: str) -> str:
    whole = re.escape(spelling)
    if len(spelling) < _SHORTEST_IN_A_WORD:
        return rf"(?<![A-Za-z0-9])(?<!secret:){whole}(?![A-Za-z0-9])"
    stumps = (re.escape(spelling[:length]) for length in range(_SHORTEST_STUMP, min(len(spelling), 400)))
    return rf"(?<!secret:){whole}|(?:{'|'.join(stumps)})(?=\.*$)"
