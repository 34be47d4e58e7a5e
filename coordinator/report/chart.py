"""Vector charts. Legends sit below the plot, where they cover nothing, and all reads in grey too."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pypdfium2
from reportlab.graphics import renderPDF
from reportlab.graphics.charts.axes import LogXValueAxis, XValueAxis, YValueAxis
from reportlab.graphics.shapes import Circle, Drawing, Group, Line, Path, Polygon, PolyLine, Rect, String
from reportlab.lib.colors import HexColor, linearlyInterpolatedColor, white
from reportlab.lib.utils import simpleSplit

from tritune.coordinator.report import fonts

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = [HexColor(code) for code in ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")]
INK, GREY, PALE, RULE = HexColor("#1F2933"), HexColor("#616E7C"), HexColor("#9AA5B1"), HexColor("#E4E7EB")
ALERT = HexColor("#D55E00")
_SIZE, _LEGEND_ROW, _LEFT, _TOP, _BOTTOM = 7.5, 11, 46, 20, 29
_SHAPES = ("circle", "square", "triangle", "diamond")
_DASHES = (None, (5, 2), (1.5, 1.5), (6, 2, 1.5, 2), (9, 3))
_DARKEST, _LIGHTEST = HexColor("#08306B"), HexColor("#D6E6F4")  # The parts of a bar differ in lightness.
_TITLE_SIZE, _TITLE_ROW, _MOST_TITLE_ROWS = 9, 11, 3
_LOG_SPAN = 25  # Values that differ by more than this factor get a logarithmic axis.
_FEW_DECADES = 1000
_FURTHEST_LIMIT = 8  # Times the largest value. A limit further out would squash the data into a corner.
_PNG_SCALE = 2.0
Pair = tuple[float, float]
Box = tuple[float, float, float, float]  # Left, bottom, right and top.


@dataclass
class Series:
    label: str
    points: Sequence[Pair]
    colour: Any
    marker: str = "circle"  # Or square, triangle, diamond, star, ring, dot or cross.
    line: bool = True
    dashes: tuple[float, ...] | None = None


def series(index: int, label: str, points: Sequence[Pair]) -> Series:
    return Series(
        label, points, PALETTE[index % len(PALETTE)], _SHAPES[index % len(_SHAPES)], True, _DASHES[index % len(_DASHES)]
    )


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    x_limits: dict[float, str] = field(default_factory=dict)  # Each with its figure and unit.
    y_limits: dict[float, str] = field(default_factory=dict)
    may_be_log: bool = True

    def draw(self, width: float, height: float) -> Drawing:
        drawn = [one for one in self.series if one.points]
        xs, ys = zip(*(point for one in drawn for point in one.points), strict=True)
        x_limits, y_limits = _in_view(self.x_limits, xs), _in_view(self.y_limits, ys)
        legend = [one for one in drawn if one.label]
        for limits, shown in ((self.x_limits, x_limits), (self.y_limits, y_limits)):
            labels = (f"Limit of {text}" + " (off the chart)" * (bound not in shown) for bound, text in limits.items())
            legend += [Series(label, (), ALERT, "", dashes=(3, 2)) for label in labels]
        is_log = (
            self.may_be_log and min([*xs, *x_limits]) > 0 and max([*xs, *x_limits]) > _LOG_SPAN * min([*xs, *x_limits])
        )
        drawing, box = _frame(
            self.title, self.x_label + ", on a log scale" * is_log, self.y_label, legend, width, height
        )
        x, y = _x_axis([*xs, *x_limits], box, is_log), _y_axis([*ys, *y_limits], box)
        for axis, across in ((x, y), (y, x)):
            axis.makeGrid(drawing, dim=across.getGridDims)
        drawing.add(x)
        drawing.add(y)
        for limit in x_limits:
            drawing.add(_dashes(x.scale(limit), box[1], x.scale(limit), box[3]))
        for limit in y_limits:
            drawing.add(_dashes(box[0], y.scale(limit), box[2], y.scale(limit)))
        for one in drawn:
            places = [(x.scale(a), y.scale(b)) for a, b in one.points]
            if one.line and len(places) > 1:
                drawing.add(_line([c for place in places for c in place], one))
            if one.marker == "dot":
                drawing.add(_dots(places, one.colour))
            elif len(places) <= 60 or not one.line:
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
        last = max(1, len(self.parts) - 1)
        shades = [linearlyInterpolatedColor(_DARKEST, _LIGHTEST, 0, last, index) for index in range(len(self.parts))]
        legend = [
            Series(label, (), shade, "swatch", False) for label, shade in zip(self.parts, shades, strict=True) if label
        ]
        drawing, box = _frame(self.title, self.x_label, self.y_label, legend, width, height)
        stacks = list(zip(*self.parts.values(), strict=True))
        y = _y_axis([1.08 * sum(stack) for stack in stacks], box)
        y.makeGrid(drawing, dim=(box[0], box[2]))
        drawing.add(y)
        step = (box[2] - box[0]) / len(stacks)
        for index, (name, stack, note) in enumerate(zip(self.names, stacks, self.notes, strict=True)):
            middle, half, level = box[0] + (index + 0.5) * step, min(22.0, 0.36 * step), 0.0
            for shade, value in zip(shades, stack, strict=True):
                bottom, top = y.scale(level), y.scale(level + value)
                drawing.add(
                    Rect(
                        middle - half,
                        bottom,
                        2 * half,
                        top - bottom,
                        fillColor=shade,
                        strokeColor=GREY,
                        strokeWidth=0.3,
                    )
                )
                level += value
            drawing.add(_text(_fit(note, step - 2), middle, y.scale(level) + 3, 0.5, colour=INK))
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


def _x_axis(values: Sequence[float], box: Box, is_log: bool) -> Any:
    axis = LogXValueAxis() if is_log else XValueAxis()
    axis.setPosition(box[0], box[1], box[2] - box[0])
    axis.labels.dy = -2
    return _configured(axis, values, is_log)


def _y_axis(values: Sequence[float], box: Box) -> Any:
    axis = YValueAxis()
    axis.setPosition(box[0], box[1], box[3] - box[1])
    axis.labels.dx = -4
    return _configured(axis, values, is_log=False)


def _configured(axis: Any, values: Sequence[float], is_log: bool) -> Any:
    axis.visibleTicks, axis.visibleGrid, axis.strokeColor, axis.strokeWidth = False, True, GREY, 0.5
    axis.gridStrokeColor, axis.gridStrokeWidth, axis.labelTextFormat = RULE, 0.5, _tick
    axis.labels.fontName, axis.labels.fontSize, axis.labels.fillColor = fonts.REGULAR, _SIZE, GREY
    if is_log:
        axis.valueMin, axis.valueMax, axis.maximumTicks = min(values) / 1.25, max(values) * 1.25, 10
        # ReportLab ticks only at powers of ten, which may be just one.
        if axis.valueMax < _FEW_DECADES * axis.valueMin:
            powers = range(math.floor(math.log10(axis.valueMin)), math.ceil(math.log10(axis.valueMax)))
            ticks = (part * 10.0**power for power in powers for part in (1, 3))
            axis.valueSteps = [tick for tick in ticks if axis.valueMin <= tick <= axis.valueMax]
    else:
        axis.forceZero, axis.rangeRound, axis.minimumTickSpacing = True, "ceiling", 14
    axis.configure([[*values, 1.04 * max(values) or 1.0]])
    return axis


def _in_view(limits: Iterable[float], values: Sequence[float]) -> list[float]:
    return [limit for limit in limits if 0 < limit <= _FURTHEST_LIMIT * max(values)]


def _frame(
    title: str, x_label: str, y_label: str, legend: list[Series], width: float, height: float
) -> tuple[Drawing, Box]:
    """Returns a drawing with the title, the axes' names and the legend, and the box that is left for the plot."""
    places, x, row = [], 4.0, 0
    for one in legend:
        text, key = _fit(one.label, width - 32), 20 if one.line else 10
        span = key + 12 + fonts.width(text, fonts.REGULAR, _SIZE)
        if x > 4 and x + span > width:
            x, row = 4.0, row + 1
        places.append((text, one, key, x, row))
        x += span
    below = _LEGEND_ROW * (row + 1) + 3 if legend else 0
    lines = simpleSplit(" ".join(title.split()), fonts.BOLD, _TITLE_SIZE, width - 14) or [""]
    lines[_MOST_TITLE_ROWS - 1 :] = filter(None, [" ".join(lines[_MOST_TITLE_ROWS - 1 :])])
    top = below + height + _TITLE_ROW * (len(lines) - 1)
    drawing = Drawing(width, top)
    for text, one, key, x, row in places:
        level = below - _LEGEND_ROW * (row + 1)
        if one.line:
            drawing.add(_line([x, level + 2.5, x + key, level + 2.5], one))
        if one.marker:
            drawing.add(_marker(one.marker, x + key / 2, level + 2.5, one.colour))
        drawing.add(_text(text, x + key + 4, level, 0, colour=INK))
    box = (_LEFT, below + _BOTTOM, width - 14, below + height - _TOP)
    for number, line in enumerate(lines, 1):
        text = _fit(line, width - 8, fonts.BOLD, _TITLE_SIZE)
        drawing.add(_text(text, 4, top - _TITLE_ROW * number, 0, fonts.BOLD, _TITLE_SIZE, INK))
    drawing.add(_text(_fit(x_label, width - 8), (box[0] + box[2]) / 2, below + 6, 0.5))
    room = box[3] - box[1] + _TOP
    if fonts.width(y_label, fonts.REGULAR, _SIZE) > room and y_label.endswith(")"):
        y_label = y_label.rpartition("(")[2][:-1]  # The unit alone: the title names the metric.
    upright = _text(_fit(y_label, room), 0, 0, 0.5)
    upright.transform = (0, 1, -1, 0, 10, (box[1] + box[3]) / 2)
    drawing.add(upright)
    return drawing, box


def _line(coordinates: list[float], one: Series) -> PolyLine:
    return PolyLine(coordinates, strokeColor=one.colour, strokeWidth=1.1, strokeDashArray=one.dashes)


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
    if shape == "ring":
        return Circle(x, y, 5, fillColor=None, strokeColor=colour, strokeWidth=1.3)
    if shape == "swatch":
        return Rect(x - 4, y - 3.5, 8, 7, fillColor=colour, strokeColor=GREY, strokeWidth=0.3)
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
    return Polygon(corners, fillColor=colour, strokeColor=INK if shape == "star" else white, strokeWidth=0.4)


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
