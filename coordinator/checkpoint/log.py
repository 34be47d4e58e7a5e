"""The checkpoint file: a header, then records that each carry their length and a CRC. docs/checkpoint.md has it."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import socket
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from tritune.common.errors import InputError, RunError

FORMAT = 1
FILE_NAME = "tritune.msgpack"
_MAGIC = b"TRITUNE\n"
_MARK = b"\xc1REC"  # Lets a reader find the next record after damage. 0xC1 starts no msgpack value.
_WORDS = struct.Struct("<II")
_HEADER_SIZE = len(_MAGIC) + _WORDS.size
_FRAME_SIZE = len(_MARK) + _WORDS.size
_RESERVE_BYTES = 1 << 18


@dataclass
class Scan:
    spans: list[tuple[int, int]] = field(default_factory=list)  # The runs of whole records.
    damaged_bytes: int = 0
    torn_bytes: int = 0  # A last record that was being written. It never counted, so nothing is lost.


def header(version: int = FORMAT) -> bytes:
    return _MAGIC + _WORDS.pack(version, zlib.crc32(_MAGIC + version.to_bytes(4, "little")))


def frame(payload: bytes) -> bytes:
    length = len(payload).to_bytes(4, "little")
    return _MARK + _WORDS.pack(len(payload), zlib.crc32(payload, zlib.crc32(length))) + payload


def scan(file: BinaryIO, take: Callable[[bytes, int], None]) -> Scan:
    """Hands each whole record to `take`, with its offset. Needs no lock, so it may run while a sweep writes."""
    if (start := file.read(_HEADER_SIZE)) != header():
        return _scan_without_header(file.name, start + file.read(), take)
    position, size = _HEADER_SIZE, os.fstat(file.fileno()).st_size
    while len(data := file.read(_FRAME_SIZE)) == _FRAME_SIZE:
        data += file.read(min(size, _WORDS.unpack_from(data, len(_MARK))[0]))
        if not _whole_record_end(data, 0):
            break
        take(data[_FRAME_SIZE:], position + _FRAME_SIZE)
        position += len(data)
    # Only what follows a fault is held in memory. At the end there is none, whatever a sweep has added since.
    return _scan_rest(data + file.read() if data else b"", position, Scan([(_HEADER_SIZE, position)]), take)


def _scan_without_header(path: str, data: bytes, take: Callable[[bytes, int], None]) -> Scan:
    if header().startswith(data):
        return Scan(torn_bytes=len(data))
    version = int.from_bytes(data[len(_MAGIC) : len(_MAGIC) + 4], "little")
    if data.startswith(header(version)):
        raise InputError(f"{path} has format {version}, and this tritune reads up to {FORMAT}. Upgrade tritune.")
    if not data.startswith(_MAGIC) and _MARK not in data:
        raise InputError(f"{path} is not a tritune checkpoint. Move it away, or give another -s.")
    found = Scan([(_HEADER_SIZE, _HEADER_SIZE)], damaged_bytes=min(len(data), _HEADER_SIZE))
    return _scan_rest(data[_HEADER_SIZE:], _HEADER_SIZE, found, take)


def _scan_rest(data: bytes, offset: int, found: Scan, take: Callable[[bytes, int], None]) -> Scan:
    """Goes on with the bytes from `offset`, where the last of the spans ends, and finds its way past damage."""
    position = 0
    while position < len(data):
        if end := _whole_record_end(data, position):
            take(data[position + _FRAME_SIZE : end], offset + position + _FRAME_SIZE)
            position, found.spans[-1] = end, (found.spans[-1][0], offset + end)
            continue
        following = data.find(_MARK, position + 1)
        while following >= 0 and not _whole_record_end(data, following):
            following = data.find(_MARK, following + 1)
        if following < 0 and _is_cut_short(data, position):
            found.torn_bytes = len(data) - position
            break
        start = following if following >= 0 else len(data)
        found.damaged_bytes += start - position
        found.spans.append((offset + start, offset + start))
        position = start
    return found


def _whole_record_end(data: bytes, position: int) -> int:
    if not data.startswith(_MARK, position) or position + _FRAME_SIZE > len(data):
        return 0
    length, checksum = _WORDS.unpack_from(data, position + len(_MARK))
    end = position + _FRAME_SIZE + length
    seed = zlib.crc32(length.to_bytes(4, "little"))
    return end if end <= len(data) and zlib.crc32(data[position + _FRAME_SIZE : end], seed) == checksum else 0


def _is_cut_short(data: bytes, position: int) -> bool:
    if len(data) - position < _FRAME_SIZE:
        return _MARK.startswith(data[position : position + len(_MARK)])
    length, checksum = _WORDS.unpack_from(data, position + len(_MARK))
    rest = data[position + _FRAME_SIZE :]
    only_length_is_wrong = frame(rest)[len(_MARK) + 4 : _FRAME_SIZE] == checksum.to_bytes(4, "little")
    return data.startswith(_MARK, position) and length > len(rest) and not only_length_is_wrong


class Writer:
    """Appends records to the checkpoint file, and holds the folder's lock.

    A record counts once `append` has returned.
    """

    def __init__(self, folder: Path, load: Callable[[Path], Scan], warn: Callable[[str], None]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._reserve = folder / FILE_NAME, folder / ".reserve"
        self._lock, self._holder = FileLock(folder / ".lock"), folder / ".holder"
        try:
            self._lock.acquire(timeout=0.3)  # `tritune status` takes it for an instant.
        except Timeout:
            raise InputError(f"{writer_of(folder)} is writing to {folder}. Wait for it, or give another -s.") from None
        try:
            self._holder.write_text(f"Process {os.getpid()} on {socket.gethostname()}")
            self._mend(load(self.path) if self.path.exists() else Scan(), warn)
            self._file = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        except BaseException:
            self._lock.release()
            raise
        try:  # Room for the points in hand when the disk fills up.
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))
        except OSError:
            self._reserve.unlink(missing_ok=True)

    def append(self, payloads: Iterable[bytes]) -> None:
        data = b"".join(map(frame, payloads))
        try:
            self._write(data)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._reserve.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    self._write(data)
            raise RunError(
                f"Cannot write to {self.path}: {error.strerror}. Every point reported so far is saved. "
                "Free some space, and run the same command to go on."
            ) from None

    def close(self) -> None:
        os.close(self._file)
        self._reserve.unlink(missing_ok=True)
        self._holder.unlink(missing_ok=True)
        self._lock.release()

    def _write(self, data: bytes) -> None:
        size = os.fstat(self._file).st_size
        try:
            while data:
                data = data[os.write(self._file, data) :]
            os.fdatasync(self._file)
        except OSError:
            os.ftruncate(self._file, size)
            raise

    def _mend(self, found: Scan, warn: Callable[[str], None]) -> None:
        if found.spans and not found.damaged_bytes:
            if found.torn_bytes:
                os.truncate(self.path, found.spans[-1][1])
            return
        data = self.path.read_bytes() if found.damaged_bytes else b""
        if found.damaged_bytes:
            names = (self.path.with_name(f"{FILE_NAME}.damaged-{number}") for number in itertools.count(1))
            copy = shutil.copy2(self.path, next(name for name in names if not name.exists()))
            warn(
                f"{describe_damage(self.path, found)} What was lost will be measured again. The file as found "
                f"is {copy}."
            )
        partial = self.path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.writelines([header(), *(data[start:end] for start, end in found.spans)])
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def describe_damage(path: Path, found: Scan) -> str:
    return f"{path} is damaged: {found.damaged_bytes} bytes cannot be read. Every whole record is kept."


def writer_of(folder: Path) -> str:
    """Returns who holds the folder's lock, or an empty string if nobody does."""
    try:
        with (folder / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        with contextlib.suppress(OSError):
            return (folder / ".holder").read_text(errors="replace")[:200] or "Another tritune"
        return "Another tritune"
    except OSError:
        pass
    return ""
