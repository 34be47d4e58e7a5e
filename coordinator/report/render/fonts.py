"""Picks fonts for text in any script. Helvetica has only Western letters, so others borrow the host's or viewer's."""

import functools
import itertools
import shutil
import subprocess
from pathlib import Path
from xml.sax.saxutils import escape

from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFError, TTFont

from tritune.common.errors import printable

REGULAR, BOLD, MONO = "Helvetica", "Helvetica-Bold", "Courier"
_USUAL_FILES = ("DejaVuSans.ttf", "LiberationSans-Regular.ttf", "DroidSansFallbackFull.ttf", "wqy-*.ttc")
_loaded: dict[str, TTFont | None] = {}


def runs(text: str, font: str) -> list[tuple[str, str]]:
    """Returns the text in pieces, each with a font that has its letters."""
    text = printable(text)
    if text.isascii():
        return [(font, text)]
    text = "".join(letter if ord(letter) <= 0xFFFF else f"U+{ord(letter):X}" for letter in text)
    return [(name, "".join(letters)) for name, letters in itertools.groupby(text, lambda one: _font_for(one) or font)]


def markup(text: str) -> str:
    """Escapes text for a Paragraph, and picks its fonts.

    A Paragraph would otherwise obey tags in a user's text, and open the files that they name.
    """
    pieces = (
        f'<font name="{font}">{escape(piece)}</font>' if font else escape(piece) for font, piece in runs(text, "")
    )
    return "".join(pieces).replace("\n", "<br/>")


def width(text: str, font: str, size: float) -> float:
    return float(sum(pdfmetrics.stringWidth(piece, name, size) for name, piece in runs(text, font)))


@functools.cache
def _font_for(letter: str) -> str:
    if letter.encode("cp1252", "ignore"):
        return ""
    for path in itertools.chain(list(_loaded), _candidates(letter)):
        font = _load(path)
        if font is not None and font.face.charToGlyph.get(ord(letter)):
            return str(font.fontName)
    # Not embedded: every PDF viewer supplies these. The Chinese one has Cyrillic, Greek and kana too.
    name = "HYSMyeongJo-Medium" if "\uac00" <= letter <= "\ud7af" else "STSong-Light"
    pdfmetrics.registerFont(UnicodeCIDFont(name))
    return name


def _candidates(letter: str) -> list[str]:
    found = [str(path) for pattern in _USUAL_FILES for path in Path("/usr/share/fonts").rglob(pattern)]
    if shutil.which("fc-list"):
        query = ["fc-list", "--format=%{file}\n", f":charset={ord(letter):x}:fontformat=TrueType:slant=0"]
        found += sorted(subprocess.run(query, capture_output=True, text=True, errors="replace").stdout.splitlines())[:5]
    return found


def _load(path: str) -> TTFont | None:
    if path not in _loaded:
        try:
            _loaded[path] = TTFont(f"Borrowed{len(_loaded)}", path)
            pdfmetrics.registerFont(_loaded[path])
        except (TTFError, OSError):
            _loaded[path] = None
    return _loaded[path]
