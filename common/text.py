"""Reads text files in the encodings and line ends that people save them with."""

import codecs
import gzip
import zlib
from io import BufferedReader
from pathlib import Path

from tritune.common.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit_mb: int) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or UTF-32, gzipped or not, with plain line ends."""
    try:
        too_large = path.stat().st_size > limit_mb << 20
        data = bytearray()
        with path.open("rb") as raw, unzipped(raw) as file:  # A pipe or a device has no size, so count as well.
            while not too_large and (chunk := file.read(1 << 20)):
                data += chunk
                too_large = len(data) > limit_mb << 20
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is cut off or damaged. Export it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if too_large:
        raise InputError(
            f"{path} is larger than the limit of {limit_mb} MB. Give a part of it, if it is the right file."
        )
    try:
        text = data.decode(encoding_of(bytes(data[:4])))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def unzipped(file: BufferedReader) -> gzip.GzipFile | BufferedReader:
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def encoding_of(start: bytes) -> str:
    """Returns the encoding of a file that starts with those four bytes."""
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    zeros = [byte == 0 for byte in start]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else "utf-8"
