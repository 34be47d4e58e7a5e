"""The list of a folder's files. It travels as a blob itself, and its hash names the folder."""

import os

import msgspec

from tritune.common.digest import digest

LEVELS_ABOVE = 3  # Of the folders above a repository, in which a model can find files.


class File(msgspec.Struct, frozen=True):
    path: str
    sha256: str
    size: int


class Tree(msgspec.Struct, frozen=True):
    files: tuple[File, ...] = ()
    folders: tuple[str, ...] = ()  # An ensemble's version folder is empty, yet needed.

    def encode(self) -> bytes:
        return msgspec.json.encode(self)


def sent_copy_of(word: str) -> str:
    """Returns where, in its repository, an agent has the file that a word of an engine's command names."""
    return f".sent/{digest(os.fsencode(word))}/{os.path.basename(word)}"


def is_plain_name(name: str) -> bool:
    """Returns whether a name, joined to a folder, stays directly inside it."""
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def is_plain_path(path: str) -> bool:
    return all(is_plain_name(part) for part in path.split("/"))
