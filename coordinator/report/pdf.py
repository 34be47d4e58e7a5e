"""A report as a list of blocks: headings with bookmarks, text, tables and charts."""

import contextlib
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from reportlab import rl_config
from reportlab.lib.colors import HexColor
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import (
    CondPageBreak,
    Flowable,
    KeepInFrame,
    LongTable,
    PageBreak,
    Paragraph,
    SimpleDocTemplate,
    Spacer,
    Table,
)

from tritune.coordinator.report import fonts
from tritune.coordinator.report.chart import GREY, INK, RULE, Bars, Chart

rl_config.shapeChecking = 0
rl_config.useA85 = 0
_MARGIN = 42
WIDTH = A4[0] - 2 * _MARGIN - 12
_CELL_SIZE, _CELL_PADDING = 7.5, 4
_FACT_NAME_WIDTH, _LOWEST_CHART = 52, 105
_LONGEST_CELL = 1500  # A row cannot break across pages.
_QUOTED_CODE = re.compile(r"`((?:tritune|nvidia-smi|shared-memory|output_\w+)[ :][^`<]*)`")
_TINT, _PAPER, _AMBER = HexColor("#E3F1FA"), HexColor("#F5F7FA"), HexColor("#FDF3DC")


def _style(size: float, font: str = fonts.REGULAR, colour: Any = INK, **more: Any) -> ParagraphStyle:
    return ParagraphStyle("", fontName=font, fontSize=size, leading=1.32 * size, textColor=colour, **more)


_STYLES = {
    "title": _style(16, fonts.BOLD, spaceAfter=2),
    "heading": _style(11, fonts.BOLD, spaceBefore=7, spaceAfter=3),
    "body": _style(9.5, spaceAfter=4),
    "lead-in": _style(9.5, spaceAfter=3, keepWithNext=True),
    "fact": _style(8.5),
    "fact-name": _style(8.5, fonts.BOLD),
    "warning": _style(8.5, backColor=_AMBER, borderPadding=2, spaceBefore=2, spaceAfter=6, leftIndent=2, rightIndent=2),
    "small": _style(8, colour=GREY, spaceAfter=3),
    "code": _style(
        7.8,
        fonts.MONO,
        backColor=_PAPER,
        borderPadding=3,
        spaceBefore=3,
        spaceAfter=7,
        leftIndent=3,
        rightIndent=3,
    ),
    "left": _style(_CELL_SIZE),
    "right": _style(_CELL_SIZE, alignment=2),
    "head-left": _style(_CELL_SIZE, fonts.BOLD),
    "head-right": _style(_CELL_SIZE, fonts.BOLD, alignment=2),
}


class _Heading(Paragraph):  # type: ignore[misc]
    """Draws a heading, and gives it a bookmark."""

    bookmark = ""

    def draw(self) -> None:
        super().draw()
        if self.bookmark:
            self.canv.bookmarkHorizontal(key := f"at{id(self)}", 0, self.height + 10)
            self.canv.addOutlineEntry(self.bookmark[:200], key)


class _ShrinkingChart(Flowable):  # type: ignore[misc]
    """Draws a chart lower than usual if it then fits into what is left of the page."""

    def __init__(self, chart: Chart | Bars, drawing: Any, height: float) -> None:
        super().__init__()
        self._chart, self._usual, self._height = chart, drawing, height

    def wrap(self, _: float, room: float) -> tuple[float, float]:
        lower = self._height - (self._usual.height + 1 - room)
        self._drawing = self._chart.draw(WIDTH, lower) if _LOWEST_CHART <= lower < self._height else self._usual
        return WIDTH, self._drawing.height

    def draw(self) -> None:
        self._drawing.drawOn(self.canv, 0, 0)


class Report:
    def __init__(self, title: str) -> None:
        self._title = title
        self._story: list[Any] = []
        self.charts: dict[str, Any] = {}  # The first drawing of each name, for the PNG files.

    @contextlib.contextmanager
    def one_page(self) -> Iterator[None]:
        """What is added within the block starts a page and stays on it, in smaller type if need be."""
        before, self._story = self._story, []
        yield
        blocks = [one for one in self._story if not isinstance(one, CondPageBreak)]
        self._story = [*before, KeepInFrame(0, 0, blocks, mode="shrink")]

    def text(self, text: str, style: str = "body") -> None:
        self._story.append(Paragraph(fonts.markup(text) if style == "code" else _prose(text), _STYLES[style]))

    def heading(self, text: str, style: str = "heading", room: float = 90) -> None:
        self._story += [CondPageBreak(room), _Heading(fonts.markup(text), _STYLES[style])]
        self._story[-1].bookmark = text

    def facts(self, facts: Mapping[str, str]) -> None:
        """Adds a list of names, each with its sentences beside it."""
        rows = [
            [
                Paragraph(fonts.markup(name), _STYLES["fact-name"]),
                Paragraph(_prose(text[:_LONGEST_CELL]), _STYLES["fact"]),
            ]
            for name, text in facts.items()
        ]
        padding = [(f"{side}PADDING", (0, 0), (-1, -1), 0) for side in ("LEFT", "RIGHT", "TOP")]
        style = [*padding, ("BOTTOMPADDING", (0, 0), (-1, -1), 2), ("VALIGN", (0, 0), (-1, -1), "TOP")]
        self._story.append(
            Table(rows, [_FACT_NAME_WIDTH, WIDTH - _FACT_NAME_WIDTH], style=style, hAlign="LEFT", spaceAfter=3)
        )

    def code(self, lines: Sequence[str]) -> None:
        self.text("\n".join(lines), "code")

    def new_page(self) -> None:
        self._story.append(PageBreak())

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], marked: Collection[int] = ()) -> None:
        """Adds a table. Columns without content are left out, and the header repeats on each page."""
        kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
        if not kept:
            return
        header, rows = [header[i] for i in kept], [[row[i][:_LONGEST_CELL] for i in kept] for row in rows]
        columns = list(zip(*rows, strict=True))
        sides = ["right" if all(_is_figure(cell) for cell in column) else "left" for column in columns]
        widths = _widths(header, columns)

        def cell(text: str, index: int) -> Any:
            is_plain = text.isprintable() and fonts.runs(text, "") == [("", text)]  # A Paragraph is far slower.
            if is_plain and fonts.width(text, fonts.REGULAR, _CELL_SIZE) <= widths[index] - 2 * _CELL_PADDING:
                return text
            return Paragraph(fonts.markup(text), _STYLES[sides[index]])

        head = [
            Paragraph(fonts.markup(text), _STYLES[f"head-{side}"]) for text, side in zip(header, sides, strict=True)
        ]
        style = [
            ("FONT", (0, 0), (-1, -1), fonts.REGULAR, _CELL_SIZE, 1.32 * _CELL_SIZE),
            ("TEXTCOLOR", (0, 0), (-1, -1), INK),
            ("VALIGN", (0, 0), (-1, 0), "BOTTOM"),
            ("VALIGN", (0, 1), (-1, -1), "TOP"),
            ("LINEBELOW", (0, 0), (-1, 0), 0.7, GREY),
            ("LINEBELOW", (0, 1), (-1, -1), 0.3, RULE),
            *((f"{side}PADDING", (0, 0), (-1, -1), _CELL_PADDING) for side in ("LEFT", "RIGHT")),
            *((f"{side}PADDING", (0, 0), (-1, -1), 2) for side in ("TOP", "BOTTOM")),
            *(("ALIGN", (index, 1), (index, -1), side.upper()) for index, side in enumerate(sides)),
            *(("BACKGROUND", (0, row + 1), (-1, row + 1), _TINT) for row in marked),
        ]
        body = [[cell(text, index) for index, text in enumerate(row)] for row in rows]
        self._story += [LongTable([head, *body], widths, style=style, repeatRows=1, hAlign="LEFT"), Spacer(1, 6)]

    def plot(self, charts: dict[str, Chart | Bars], height: float = 165, may_shrink: bool = False) -> None:
        """Adds charts, two to a row. One that is left over gets the whole width."""
        pending = list(charts.items())
        while pending:
            row, pending = pending[:2], pending[2:]
            drawings = [chart.draw(WIDTH / len(row), height) for _, chart in row]
            for (name, _), drawing in zip(row, drawings, strict=True):
                self.charts.setdefault(name, drawing)
            if may_shrink and len(row) == 1:
                self._story += [Spacer(1, 6), _ShrinkingChart(row[0][1], drawings[0], height)]
                continue
            flush = [(f"{side}PADDING", (0, 0), (-1, -1), 0) for side in ("LEFT", "RIGHT")]
            self._story.append(Table([drawings], WIDTH / len(row), style=[*flush, ("VALIGN", (0, 0), (-1, -1), "TOP")]))

    def render(self) -> bytes:
        buffer = io.BytesIO()
        margins = dict.fromkeys(("leftMargin", "rightMargin", "bottomMargin"), _MARGIN)
        document = SimpleDocTemplate(buffer, pagesize=A4, title=self._title, author="tritune", topMargin=34, **margins)

        def footer(canvas: Any, _: Any) -> None:
            canvas.setFont(fonts.REGULAR, 7.5)
            canvas.setFillColor(GREY)
            canvas.drawString(_MARGIN + 6, 26, "tritune")
            canvas.drawRightString(A4[0] - _MARGIN - 6, 26, f"Page {document.page}")

        document.build(self._story, onFirstPage=footer, onLaterPages=footer)
        return buffer.getvalue()


def _prose(text: str) -> str:
    """Our sentences put commands in backticks, as the terminal shows them. Paper has a typeface for that."""
    return _QUOTED_CODE.sub(rf'<font name="{fonts.MONO}">\1</font>', fonts.markup(text))


def _is_figure(text: str) -> bool:
    return not text.replace(" to ", "").strip("0123456789.,±%+-/()x \n")


def _widths(header: Sequence[str], columns: Sequence[Sequence[str]]) -> list[float]:
    """Returns the width of each column. Narrow columns keep their width, and the wide ones share the rest and wrap."""
    wanted = [
        2 * _CELL_PADDING + 0.5 + max(
            *(fonts.width(word, fonts.BOLD, _CELL_SIZE) for word in title.split() or [""]),
            *(fonts.width(line, fonts.REGULAR, _CELL_SIZE) for text in set(column) for line in text.split("\n")),
        )
        for title, column in zip(header, columns, strict=True)
    ]  # fmt: skip
    if sum(wanted) <= WIDTH:
        return [width + (WIDTH - sum(wanted)) / len(wanted) for width in wanted]
    room, cap = WIDTH, WIDTH
    for count, width in enumerate(sorted(wanted)):
        cap = room / (len(wanted) - count)
        if width > cap:
            break
        room -= width
    return [min(width, cap) for width in wanted]
