"""Shows a document in the terminal."""

from collections.abc import Iterable, Iterator

from tritune.coordinator.report.document import Block, Code, Document, Facts, Heading, Page, Text
from tritune.coordinator.terminal import Terminal

_TEXT, _CODE = "  ", "    "  # Their indents. The terminal never breaks a line that is indented as code.


def show(document: Document, terminal: Terminal) -> None:
    for line in _lines(document.blocks):
        terminal.paragraph(line)  # It also makes control characters harmless.


def _lines(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Heading():
                yield from ("", block.text)
            case Text():
                yield _TEXT + block.text
            case Code():
                yield from (_CODE + line for line in block.lines)
            case Facts():
                yield from (f"{_TEXT}{name}: {text}" for name, text in block.facts.items())
            case Page():
                yield from _lines(block.blocks)
            case _:
                raise TypeError(f"The terminal cannot show a block of the kind {type(block).__name__}.")
