"""Writes the export tree, and removes only what an earlier run wrote there."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from tritune.common.digest import digest
from tritune.common.tree import is_plain_path

_MANIFEST = ".tritune-written.json"
_LONGEST_NAME = 200


def safe_name(name: str) -> str:
    """Returns a user's name as one part of a path."""
    safe = re.sub(r"[/\x00-\x1f\ud800-\udfff]|^\.(?=\.?$)", "_", name) or "_"
    if safe == name and len(safe.encode()) <= _LONGEST_NAME:
        return safe
    return f"{safe.encode()[:_LONGEST_NAME].decode(errors='ignore')}-{digest(ascii(name))[:8]}"


def replace_file(path: Path, content: bytes | Path) -> None:
    """Writes a file whole or not at all. A link in its place is replaced, not followed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".tritune-{os.getpid()}.partial")
    try:
        if isinstance(content, bytes):
            partial.write_bytes(content)
        else:
            shutil.copy2(content, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Output:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._now: dict[str, str] = {}  # Each path, and the subject that it is about.
        try:
            self._earlier = {
                str(k): str(v) for k, v in json.loads((root / _MANIFEST).read_bytes()).items() if is_plain_path(k)
            }
        except (OSError, ValueError, AttributeError):
            self._earlier = {}

    def write(self, subject: str, parts: Iterable[str], content: bytes | Path | None) -> Path:
        """Writes one file of the export tree, and returns its path. A `content` of None makes a folder."""
        path = self.root.joinpath(*map(safe_name, parts))
        self._now[str(path.relative_to(self.root))] = subject
        if content is None:
            path.mkdir(parents=True, exist_ok=True)
        elif isinstance(content, bytes) or not _is_copy(path, content):
            replace_file(path, content)
        return path

    def close(self, renewed: Collection[str]) -> None:
        """Removes outdated files and saves the manifest.

        A file is outdated if it was written earlier about a renewed subject, and not now.
        """
        subjects = {"", *renewed} if renewed else set()
        stale = [p for p, subject in self._earlier.items() if subject in subjects and p not in self._now]
        for name in sorted(stale, reverse=True):
            path = self.root / name
            del self._earlier[name]
            with contextlib.suppress(OSError):  # A folder with anything else in it stays.
                if path.is_dir():
                    shutil.rmtree(path / "__pycache__", ignore_errors=True)  # Left by serving it.
                    path.rmdir()
                else:
                    path.unlink(missing_ok=True)
                for folder in Path(name).parents[:-1]:
                    if str(folder) in self._now:
                        break
                    (self.root / folder).rmdir()
        replace_file(self.root / _MANIFEST, json.dumps(self._earlier | self._now, indent=0).encode())


def _is_copy(path: Path, source: Path) -> bool:
    """Returns whether `path` is already a copy of a large source file, which saves copying gigabytes again."""
    if not path.is_file() or source.stat().st_size < 1 << 26:
        return False
    ours, theirs = path.stat(), source.stat()
    return (ours.st_size, ours.st_mtime_ns) == (
        theirs.st_size,
        theirs.st_mtime_ns,
    ) and ours.st_ctime_ns > theirs.st_ctime_ns
