"""The agent's files, kept by content hash within a size limit."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tritune.common.digest import file_sha256
from tritune.common.errors import RunError
from tritune.common.tree import File, Tree, is_plain_path

# Models get copies of small blobs, and hard links to large ones. One that writes to a large file of its own changes
# this time. The blob is then sent again, and copied from there on.
_INTACT_MTIME_S = 1_000_000_000
_SMALLEST_LINKED = 16 << 20


class Store:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit = folder, limit_bytes
        self._in_use: dict[int, dict[str, int]] = {}  # By slot: hash to size.
        self._written_to: set[str] = set()
        folder.mkdir(parents=True, exist_ok=True)

    def reserve(self, slot: int, sizes: dict[str, int]) -> dict[str, int]:
        """Makes room for the files that a slot will use. Returns the offset from which each missing one is needed."""
        wanted = {}
        for sha256 in sizes:
            if self._is_intact(sha256):
                self._touch(self._path(sha256))
            else:
                self._written_to |= {sha256} if self._path(sha256).exists() else set()
                self._path(sha256).unlink(missing_ok=True)
                partial = self._partial(sha256)
                wanted[sha256] = min(partial.stat().st_size, sizes[sha256]) if partial.exists() else 0
        self._in_use[slot] = sizes
        try:
            self._evict()
        except RunError:
            del self._in_use[slot]
            raise
        return wanted

    def release(self) -> None:
        self._in_use.clear()

    def write(self, sha256: str, offset: int, data: bytes) -> None:
        """Appends to a reserved blob, and admits it once it is whole and its hash is right."""
        size = next((sizes[sha256] for sizes in list(self._in_use.values()) if sha256 in sizes), None)
        if size is None or offset + len(data) > size:
            raise RunError("This chunk belongs to no file that was offered.")
        partial = self._partial(sha256)
        with partial.open("ab") as file:
            if offset > file.tell():
                raise RunError("This chunk would leave a gap in its file.")
            file.truncate(offset)
            file.write(data)
        if offset + len(data) == size:
            if file_sha256(partial) != sha256:
                partial.unlink()
                raise RunError("A file changed while it was sent. Leave the model alone while it is measured.")
            self._touch(partial)
            partial.replace(self._path(sha256))

    def lay_out(self, tree_sha256: str, target: Path, linked: set[str]) -> None:
        """Makes the folder that a tree describes. No blob is `linked` twice, so equal files stay separate files."""
        try:
            tree = msgspec.json.decode(self._whole(tree_sha256).read_bytes(), type=Tree)
        except msgspec.DecodeError as error:
            raise RunError(f"The list of files is not valid: {error}") from None
        _refuse_escapes([*tree.folders, *(file.path for file in tree.files)])
        for folder in ("", *tree.folders):
            (target / folder).mkdir(parents=True, exist_ok=True)
        for file in tree.files:
            path = target / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                raise RunError(f"The list of files names '{file.path}' twice.")
            self._place(file, path, linked)
            path.chmod(0o755)

    def _place(self, file: File, path: Path, linked: set[str]) -> None:
        blob = self._whole(file.sha256)
        if file.size >= _SMALLEST_LINKED and file.sha256 not in linked | self._written_to:
            with contextlib.suppress(OSError):  # Some file systems have no hard links.
                os.link(blob, path)
                linked.add(file.sha256)
                return
        shutil.copyfile(blob, path)

    def _evict(self) -> None:
        in_use = {sha256: size for sizes in self._in_use.values() for sha256, size in sizes.items()}
        total = sum(in_use.values())
        if total > self._limit:
            raise RunError(
                f"The models need {total / 1e9:.3g} GB, but the agent's store is limited to "
                f"{self._limit / 1e9:.3g} GB. Raise --store-limit on the agent, or set TRITUNE_STORE_LIMIT."
            )
        others = [(path.stat(), path) for path in self._folder.iterdir() if path.stem not in in_use]
        # Old files are only a convenience, so they also give way before the disk runs short.
        room = shutil.disk_usage(self._folder).free + sum(status.st_size for status, _ in others)
        limit = min(self._limit, room // 2)
        for status, path in sorted(others, key=lambda entry: -entry[0].st_atime_ns):
            total += status.st_size
            if total > limit:
                path.unlink()

    def _path(self, sha256: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise RunError(f"'{sha256[:80]}' is not a SHA-256 hash.")
        return self._folder / sha256

    def _partial(self, sha256: str) -> Path:
        return self._path(sha256).with_suffix(".partial")

    def _is_intact(self, sha256: str) -> bool:
        path = self._path(sha256)
        return path.exists() and path.stat().st_mtime == _INTACT_MTIME_S

    def _whole(self, sha256: str) -> Path:
        if not self._is_intact(sha256):
            raise RunError("A file is missing from the agent's store, or a model has written to it.")
        return self._path(sha256)

    @staticmethod
    def _touch(path: Path) -> None:
        os.utime(path, ns=(time.time_ns(), _INTACT_MTIME_S * 10**9))


def _refuse_escapes(paths: Iterable[str]) -> None:
    for path in paths:
        if not is_plain_path(path):
            raise RunError(f"The file name '{path[:200]}' would leave its folder.")
