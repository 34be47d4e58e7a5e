"""The files that travel to agents, named by their hashes."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tritune.common.about import cache_dir
from tritune.common.digest import digest, file_sha256
from tritune.common.errors import InputError
from tritune.common.tree import File, Tree

Source = Path | bytes
_REMEMBER_ABOVE = 32 << 20


@dataclass
class Bundle:
    """Holds all the blobs that one subject's trials need."""

    blobs: dict[str, tuple[int, Source]] = field(default_factory=dict)  # By hash: size and source.

    def with_files(self, tree: str, files: Mapping[str, bytes]) -> tuple["Bundle", str]:
        """Returns a bundle that also has the tree with those files replaced, and the hash of that tree."""
        bundle, listing = Bundle(dict(self.blobs)), self.blobs[tree][1]
        assert isinstance(listing, bytes)
        old = msgspec.json.decode(listing, type=Tree)
        new = (File(one.path, *bundle._add(files[one.path])) if one.path in files else one for one in old.files)
        return bundle, bundle._add(Tree(tuple(new), old.folders).encode())[0]

    def add_tree(self, sources: dict[str, Source | None]) -> str:
        """Adds a tree of files, and returns the hash that names it. A source of `None` stands for a folder."""
        files = tuple(File(path, *self._add(source)) for path, source in sorted(sources.items()) if source is not None)
        folders = tuple(sorted(path for path, source in sources.items() if source is None))
        return self._add(Tree(files, folders).encode())[0]

    def _add(self, source: Source) -> tuple[str, int]:
        if isinstance(source, bytes):
            sha256, size = hashlib.sha256(source).hexdigest(), len(source)
        else:
            sha256, size = hash_of(source), source.stat().st_size
        self.blobs[sha256] = (size, source)
        return sha256, size


@dataclass(frozen=True)
class Beside:
    """Describes what a subject uses from outside its models' folders."""

    paths: tuple[str, ...] = ()  # From the repository.
    hashes: tuple[str, ...] = ()  # Of all that is used, so that an edit is measured again. The repository's come first.
    trees: tuple[str, ...] = ()  # What travels to agents: for the repository, and for each folder above it.
    unnamed: tuple[str, ...] | None = None  # Set where a model may use more: what else lies in the repository.


def walk(
    folder: Path, prefix: str = "", above: tuple[Path, ...] = (), is_strict: bool = True
) -> Iterator[tuple[str, Path | None]]:
    """Yields a folder's files and subfolders, following links.

    It skips Python's and git's own folders, which change without the model changing. Unless it `is_strict`, it also
    skips links that lead nowhere or in a circle, of which an environment has many.
    """
    if folder.resolve() in above:
        if not is_strict:
            return
        raise InputError(f"{folder} is a link to a folder that contains it. Remove the link.")
    for entry in sorted(folder.iterdir()):
        if entry.name in ("__pycache__", ".git", ".ipynb_checkpoints"):
            continue
        if entry.name != entry.name.encode(errors="replace").decode():
            raise InputError(f"The name of {entry} is not UTF-8. Rename it.")
        if entry.is_dir():
            yield prefix + entry.name, None
            yield from walk(entry, f"{prefix}{entry.name}/", (*above, folder.resolve()), is_strict)
        elif entry.is_file():
            yield prefix + entry.name, entry
        elif is_strict and not entry.exists():
            raise InputError(f"{entry} is a link to {os.readlink(entry)}, which does not exist. Mend or remove it.")


def hash_of(path: Path) -> str:
    """Returns a file's SHA-256.

    A large file's hash is remembered, for as long as the file's change time stays the same.
    """
    status = path.stat()
    if status.st_size < _REMEMBER_ABOVE or not status.st_nlink:  # A file without a name is gone after this run.
        return file_sha256(path)
    state = digest(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_dir() / "hashes" / digest(os.fsencode(path.resolve()))
    with contextlib.suppress(OSError, ValueError):
        known_state, sha256 = note.read_text().split()
        if known_state == state and len(sha256) == 64:
            return sha256
    sha256 = file_sha256(path)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{state} {sha256}")
    return sha256
