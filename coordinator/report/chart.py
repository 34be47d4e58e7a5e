"""Vector charts. Legends sit below the plot, so they cover nothing; series differ in shape as well as colour."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pypdfium2
from reportlab.graphics import renderPDF
from reportlab.graphics.shapes import Circle, Drawing, Group, Line, Path, Polygon, PolyLine, Rect, String
from reportlab.lib.colors import HexColor, white

from tritune.coordinator.report import fonts

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = [HexColor(code) for code in ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")]
INK, GREY, PALE, RULE = HexColor("#1F2933"), HexColor("#616E7C"), HexColor("#B8C0C9"), HexColor("#E4E7EB")
ALERT = HexColor("#D55E00")
_SIZE, _LEGEND_ROW, _LEFT, _TOP, _BOTTOM = 7.5, 11, 46, 20, 29
_SHAPES = ("circle", "square", "triangle", "diamond")
_PNG_SCALE = 2.0
Pair = tuple[float, float]


@dataclass
class Series:
    label: str
    points: Sequence[Pair]
    colour: Any
    marker: str = "circle"  # Or square, triangle, diamond, star, dot, cross or none.
    line: bool = True


def series(index: int, label: str, points: Sequence[Pair]) -> Series:
    return Series(label, points, PALETTE[index % len(PALETTE)], _SHAPES[index % len(_SHAPES)])


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    x_limits: list[float] = field(default_factory=list)
    y_limits: list[float] = field(default_factory=list)
    may_be_log: bool = True

    def draw(self, width: float, height: float) -> Drawing:
        drawn = [one for one in self.series if one.points]
        legend = [(one.label, one.colour, one.marker) for one in drawn if one.label]
        xs, ys = zip(*(point for one in drawn for point in one.points), strict=True)
        x_limits, y_limits = _in_view(self.x_limits, xs), _in_view(self.y_limits, ys)
        legend += [("Constraint", ALERT, "dashes")] if x_limits or y_limits else []
        drawing, box = _frame(self.title, self.x_label, self.y_label, legend, width, height)
        x = _Axis([*xs, *x_limits], box[0], box[2], may_be_log=self.may_be_log)
        y = _Axis([*ys, *y_limits], box[1], box[3], may_be_log=False)
        _grid(drawing, box, y, x)
        for limit in x_limits:
            drawing.add(_dashes(x.at(limit), box[1], x.at(limit), box[3]))
        for limit in y_limits:
            drawing.add(_dashes(box[0], y.at(limit), box[2], y.at(limit)))
        for one in drawn:
            places = [(x.at(a), y.at(b)) for a, b in one.points]
            if one.line and len(places) > 1:
                drawing.add(PolyLine([c for place in places for c in place], strokeColor=one.colour, strokeWidth=1.1))
            if one.marker == "dot":
                drawing.add(_dots(places, one.colour))
            elif one.marker != "none" and (len(places) <= 60 or not one.line):
                for place in places:
                    drawing.add(_marker(one.marker, *place, one.colour))
        return drawing


@dataclass
class Bars:
    """Draws stacked bars, each with a note above it."""

    title: str
    x_label: str
    y_label: str
    names: list[str]
    parts: dict[str, list[float]]
    notes: list[str]

    def draw(self, width: float, height: float) -> Drawing:
        legend = [(label, PALETTE[index], "square") for index, label in enumerate(self.parts)]
        drawing, box = _frame(self.title, self.x_label, self.y_label, legend, width, height)
        stacks = list(zip(*self.parts.values(), strict=True))
        y = _Axis([1.08 * sum(stack) for stack in stacks], box[1], box[3], may_be_log=False)
        _grid(drawing, box, y, None)
        step = (box[2] - box[0]) / len(stacks)
        for index, (name, stack, note) in enumerate(zip(self.names, stacks, self.notes, strict=True)):
            middle, half, level = box[0] + (index + 0.5) * step, min(22.0, 0.36 * step), 0.0
            for colour, value in zip(PALETTE, stack, strict=False):
                top = y.at(level + value)
                drawing.add(
                    Rect(middle - half, y.at(level), 2 * half, top - y.at(level), fillColor=colour, strokeColor=None)
                )
                level += value
            drawing.add(_text(_fit(note, step - 2), middle, y.at(level) + 3, 0.5, colour=INK))
            drawing.add(_text(_fit(name, step - 2), middle, box[1] - 10, 0.5))
        return drawing


def png(drawing: Drawing) -> bytes:
    return pages_as_png(renderPDF.drawToString(drawing))[0]


def pages_as_png(pdf: bytes) -> list[bytes]:
    document = pypdfium2.PdfDocument(pdf)
    pictures = []
    for page in document:
        pictures.append(io.BytesIO())
        page.render(scale=_PNG_SCALE).to_pil().save(pictures[-1], "PNG", compress_level=2)
    document.close()
    return [picture.getvalue() for picture in pictures]


class _Axis:
    def __init__(self, values: Sequence[float], start: float, end: float, may_be_log: bool) -> None:
        low, high = min(values), max(values)
        self._start, self._end = start, end
        self.is_log = may_be_log and low > 0 and high / low > 25
        if self.is_log:
            self._low, self._high = math.log10(low / 1.25), math.log10(high * 1.25)
            parts = (1, 2, 5) if (self._high - self._low) * 75 < end - start else (1,)
            decades = range(math.floor(self._low), math.ceil(self._high) + 1)
            self.ticks = [
                t for decade in decades for part in parts if low / 1.25 <= (t := part * 10.0**decade) <= high * 1.25
            ]
            return
        rough = (1.04 * high or 1.0) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(part * power for part in (1, 2, 5, 10) if part * power >= rough)
        self.ticks = [index * step for index in range(math.ceil((1.04 * high or 1.0) / step) + 1)]
        self._low, self._high = 0.0, self.ticks[-1]

    def at(self, value: float) -> float:
        position = math.log10(value) if self.is_log else value
        return self._start + (position - self._low) / (self._high - self._low) * (self._end - self._start)


def _in_view(limits: Sequence[float], values: Sequence[float]) -> list[float]:
    """Returns the limits that are near enough to draw. One far beyond the data would squash it into a corner."""
    return [limit for limit in limits if 0 < limit <= 8 * max(values)]


def _frame(
    title: str, x_label: str, y_label: str, legend: list[tuple[str, Any, str]], width: float, height: float
) -> tuple[Drawing, tuple[float, float, float, float]]:
    places, x, row = [], 4.0, 0
    for label, colour, marker in legend:
        text = _fit(label, width - 24)
        span = 22 + fonts.width(text, fonts.REGULAR, _SIZE)
        if x > 4 and x + span > width:
            x, row = 4.0, row + 1
        places.append((text, colour, marker, x, row))
        x += span
    below = _LEGEND_ROW * (row + 1) + 3 if legend else 0
    drawing = Drawing(width, height + below)
    for text, colour, marker, x, row in places:
        level = below - _LEGEND_ROW * (row + 1)
        if marker in ("dashes", "none"):
            drawing.add(
                _dashes(x, level + 2.5, x + 10, level + 2.5)
                if marker == "dashes"
                else Line(x, level + 2.5, x + 10, level + 2.5, strokeColor=colour)
            )
        else:
            drawing.add(_marker(marker, x + 5, level + 2.5, colour))
        drawing.add(_text(text, x + 13, level, 0, colour=INK))
    box = (_LEFT, below + _BOTTOM, width - 10, below + height - _TOP)
    drawing.add(_text(_fit(title, width - 8, fonts.BOLD, 9), 4, below + height - 11, 0, fonts.BOLD, 9, INK))
    drawing.add(_text(x_label, (box[0] + box[2]) / 2, below + 6, 0.5))
    room = box[3] - box[1] + _TOP / 2
    if fonts.width(y_label, fonts.REGULAR, _SIZE) > room and y_label.endswith(")"):
        y_label = y_label.rpartition("(")[2][:-1]  # The unit alone: the title names the metric.
    upright = _text(_fit(y_label, room), 0, 0, 0.5)
    upright.transform = (0, 1, -1, 0, 10, (box[1] + box[3]) / 2)
    drawing.add(upright)
    return drawing, box


def _grid(drawing: Drawing, box: tuple[float, float, float, float], y: _Axis, x: _Axis | None) -> None:
    for tick in y.ticks:
        drawing.add(Line(box[0], y.at(tick), box[2], y.at(tick), strokeColor=RULE if tick else GREY, strokeWidth=0.5))
        drawing.add(_text(_tick(tick), box[0] - 4, y.at(tick) - 2.5, 1))
    for tick in x.ticks if x else ():
        assert x is not None
        drawing.add(Line(x.at(tick), box[1], x.at(tick), box[3], strokeColor=RULE, strokeWidth=0.5))
        drawing.add(_text(_tick(tick), x.at(tick), box[1] - 10, 0.5))


def _tick(value: float) -> str:
    return f"{value / 1e6:,.6g}M" if value >= 1e6 else f"{value:,.6g}"


def _dashes(*ends: float) -> Line:
    return Line(*ends, strokeColor=ALERT, strokeWidth=1, strokeDashArray=[3, 2])


def _dots(places: Sequence[Pair], colour: Any) -> Path:
    """Returns the dots as one path of round line ends, as hundreds of separate circles are slow to draw."""
    path = Path(strokeColor=colour, strokeWidth=3, strokeLineCap=1, fillColor=None)
    for x, y in places:
        path.moveTo(x, y)
        path.lineTo(x + 0.01, y)
    return path


def _marker(shape: str, x: float, y: float, colour: Any) -> Any:
    if shape in ("circle", "dot"):
        return Circle(x, y, 2.6 if shape == "circle" else 1.5, fillColor=colour, strokeColor=white, strokeWidth=0.3)
    if shape == "cross":
        return Group(*(Line(x - 2, y - side, x + 2, y + side, strokeColor=colour, strokeWidth=0.9) for side in (2, -2)))
    radii, turn = {
        "square": ([3.3] * 4, 45),
        "triangle": ([3.6] * 3, 90),
        "diamond": ([3.4] * 4, 0),
        "star": ([6.5, 2.8] * 5, 90),
    }[shape]
    angles = (math.radians(turn + 360 * index / len(radii)) for index in range(len(radii)))
    corners = [
        c for r, angle in zip(radii, angles, strict=True) for c in (x + r * math.cos(angle), y + r * math.sin(angle))
    ]
    return Polygon(corners, fillColor=colour, strokeColor=white, strokeWidth=0.3)


def _text(
    text: str,
    x: float,
    y: float,
    anchor: float,
    font: str = fonts.REGULAR,
    size: float = _SIZE,
    colour: Any = GREY,
) -> Group:
    group = Group()
    x -= anchor * fonts.width(text, font, size)
    for name, piece in fonts.runs(text.replace("\n", " "), font):
        group.add(String(x, y, piece, fontName=name, fontSize=size, fillColor=colour))
        x += fonts.width(piece, name, size)
    return group


def _fit(text: str, room: float, font: str = fonts.REGULAR, size: float = _SIZE) -> str:
    """Shortens text to fit the room. It cuts the middle, as variants' names differ at their ends."""
    keep = len(text)
    short = text
    while keep > 2 and (wide := fonts.width(short, font, size)) > room:
        keep = min(keep - 1, int(keep * room / wide) + 1)
        short = f"{text[: keep // 2]}…{text[-(keep - keep // 2) :]}"
    return short
