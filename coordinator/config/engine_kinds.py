"""Reads the values of the options for engines."""

import os
import re
import shlex
import urllib.parse

from tritune.common import engines
from tritune.coordinator.config.kinds import SCALAR, Kind, listing
from tritune.coordinator.config.nodes import Node, Warn

_OF_A_SHELL = ("|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1", "&>")
_API_KEY = re.compile(r"--api[-_]key(=|$)|(VLLM|LLAMA|LLAMA_ARG|OPENAI)_API_KEY=")
_USE_THE_ENVIRONMENT = "Put it into the environment where the agent runs, and name that variable as api_key_variable."


def _read_command(node: Node, _: Warn) -> tuple[str, ...]:
    words = _read_words(node, (engines.PORT, engines.MODEL_PATH))
    if match := next(filter(None, map(_API_KEY.match, words)), None):
        raise node.error(f"our client must send the key after {match[0].rstrip('=')} too. {_USE_THE_ENVIRONMENT}")
    return words


def _read_evaluation(node: Node, _: Warn) -> tuple[str, ...]:
    words = _read_words(node, (engines.URL, engines.MODEL), may_hold_code=True)
    if engines.URL not in " ".join(words):
        raise node.error(f'it must be told where the server is. Write it as `[python3, eval.py, "{engines.URL}"]`.')
    return words


def _read_words(node: Node, placeholders: tuple[str, ...], may_hold_code: bool = False) -> tuple[str, ...]:
    """Reads a command. Within code, as after `python -c`, braces are no misspelt placeholder."""
    if isinstance(node.value, list):
        words = [_word(item) for item in node.value]
    else:
        try:
            words = shlex.split(node.text("a list of words").replace("\\\n", " "))
        except ValueError:
            raise node.error("a quote in this command is never closed. Write the command as a list.") from None
    for word in words:
        if word in _OF_A_SHELL:
            raise node.error(f"'{word}' needs a shell, and a command gets none. Put such a command into a script.")
        if re.match(r"--?[\w-]+ \S", word):
            raise node.error(f"'{word}' is two words. Put a comma between the flag and its value.")
        other = None if may_hold_code and " " in word else re.search(r"(?<![$\w]){(\w+)}", word)
        if other and other[0] not in placeholders:
            raise node.error(f"{other[0]} stands for nothing. A command may have {' and '.join(placeholders)}.")
    if words and " " in words[0] and not os.path.exists(words[0]):
        raise node.error(f"'{words[0][:60]}' is taken for a program's name. Put commas between the words.")
    if words and re.match(r"\w+=", words[0]):
        raise node.error(f"only a shell sets a variable by '{words[0][:60]}'. Put it under triton_server_environment.")
    # An agent runs in a folder of its own, so a file that is named from here gets its whole path.
    return tuple(
        _from_here(word) if "/" in word or (place and "." in word) else word for place, word in enumerate(words)
    )


def _word(node: Node) -> str:
    if isinstance(node.value, dict) and len(node.value) == 1 and next(iter(node.value.values())).value is None:
        return f"{{{next(iter(node.value))}}}"  # YAML reads {port} without quotes as a section.
    return node.text("a word of the command")


def _from_here(word: str) -> str:
    path = os.path.expanduser(word)
    return os.path.abspath(path) if os.path.exists(path) else word


def _read_model_path(node: Node, _: Warn) -> str:
    if not (text := node.text("a path or a name").strip()) or text.startswith("-"):
        raise node.unexpected("a path or a name")
    return text


def _read_url(node: Node, _: Warn) -> str:
    text = node.text("an address").strip().rstrip("/")
    try:
        parts = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and " " not in text
    except ValueError:
        is_valid = False
    if "@" in text or "?" in text:
        raise node.error(f"a password or a query in url would be stored and shown. {_USE_THE_ENVIRONMENT}")
    if not is_valid:
        raise node.unexpected("an address such as http://HOST:8000/v1")
    return parts.geturl().removesuffix("/models")


def _read_variable(node: Node, _: Warn) -> str:
    name = node.text("the name of a variable").strip().removeprefix("$").strip("{}")
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", name):  # It is not quoted, as it may be the key itself.
        raise node.error("this is the name of an environment variable, such as MY_API_KEY, and not the key.")
    return name


COMMAND_LINE = Kind("WORDS", _read_command, listing({"type": ["string", "number", "boolean", "object"]}))
EVALUATION = Kind("WORDS", _read_evaluation, COMMAND_LINE.schema)
MODEL_PATH = Kind("PATH", _read_model_path, SCALAR)
URL = Kind("URL", _read_url, {"type": "string"})
VARIABLE = Kind("NAME", _read_variable, {"type": "string"})
