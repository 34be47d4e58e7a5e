"""`tritune compare`: a gate that fails when a checkpoint is slower than an older one."""

import argparse
import math
import re
from pathlib import Path

from tritune.common.errors import InputError
from tritune.coordinator import words
from tritune.coordinator.checkpoint import contents as checkpoint
from tritune.coordinator.config.kinds import read_number
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.ranking.regressions import Change
from tritune.coordinator.report.analysis.comparison import compare
from tritune.coordinator.terminal import Terminal

_HEADER = ("Point", "Metric", "Old", "New", "Change", "Noise", "Verdict")
_MOST_ROWS = 60
EXIT_INCONCLUSIVE = 3


def run(given: argparse.Namespace) -> int:
    terminal = Terminal()
    threshold = read_number(Node(given.threshold.removesuffix("%"), "--threshold"), 0, 1000) / 100
    comparison = compare(_read(given.old, terminal), _read(given.new, terminal), threshold)
    differences = list(dict.fromkeys(comparison.differences))
    if not comparison.changes and not comparison.broken:
        reasons = "".join(f"\n{line}" for line in differences)
        mend = "Measure the same models, configs and loads in both, on like hardware."
        raise InputError(f"{given.old} and {given.new} have no point in common. {mend}{reasons}")
    changes = sorted(
        comparison.changes, key=lambda change: (change.regressed, change.is_unclear, change.worse), reverse=True
    )
    worse = len({change.label for change in changes if change.regressed})
    points = words.plural(len({change.label for change in changes}), "common point")
    verdict = f"Regression at {worse} of {points}" if worse else f"No regression at {points}"
    if comparison.broken:
        failures = words.plural(len(comparison.broken), "new failure")
        verdict = f"{verdict}, and {failures}" if worse else f"Regression: {failures}"
    has_failed = bool(worse or comparison.broken)
    unclear = len({change.label for change in changes if change.is_unclear})
    status = 1 if has_failed else EXIT_INCONCLUSIVE if unclear else 0
    if status == EXIT_INCONCLUSIVE:
        verdict = (
            f"Inconclusive at {unclear} of {points}: the hosts were too unsteady to tell. Measure again on a quiet one"
        )
    verdict += f" (threshold {threshold:.0%}; {comparison.unpaired} others have no counterpart)."
    rows = [_row(change, threshold) for change in changes[:_MOST_ROWS]]
    notes = [*comparison.broken, *dict.fromkeys(comparison.unsteady), *differences]
    if given.format == "json":
        terminal.json(
            {
                "verdict": "regression" if has_failed else "inconclusive" if unclear else "no_regression",
                "text": verdict,
                "threshold": threshold,
                "changes": [_as_json(change, threshold) for change in changes],
                "new_failures": comparison.broken,
                "unpaired": comparison.unpaired,
                "notes": notes[len(comparison.broken) :],
            }
        )
        return status
    notes += [f"{len(changes) - _MOST_ROWS} smaller changes are not shown."] if len(changes) > _MOST_ROWS else []
    if given.format == "markdown":
        table = [_HEADER, ("---",) * len(_HEADER), *(tuple(map(_escape, row)) for row in rows)]
        terminal.say(
            "\n".join(
                [
                    f"**{verdict}**",
                    "",
                    *(f"| {' | '.join(row)} |" for row in table),
                    "",
                    *(f"- {_escape(n)}" for n in notes),
                ]
            )
        )
    else:
        terminal.table([_HEADER, *rows])
        terminal.say("\n".join(["", *notes, verdict]))
    return status


def _read(folder: Path, terminal: Terminal) -> checkpoint.Contents:
    inner = folder / "checkpoints"
    return checkpoint.read(inner if inner.is_dir() else folder, terminal.warn)


def _as_json(change: Change, threshold: float) -> dict[str, object]:
    return {
        "point": change.label,
        "metric": change.tag,
        "old": change.old,
        "new": change.new,
        "change": change.new / change.old - 1,
        "noise": change.noise if math.isfinite(change.noise) else None,
        "verdict": change.verdict(threshold).lower().replace(" ", "_"),
    }


def _row(change: Change, threshold: float) -> tuple[str, ...]:
    figures = (
        words.number(change.old),
        words.number(change.new),
        f"{round(change.new / change.old - 1, 3) + 0.0:+.1%}",
        f"{change.noise:.1%}",
    )
    return (change.label, words.heading(change.tag), *figures, change.verdict(threshold))


def _escape(text: str) -> str:
    """Escapes text for Markdown. An underscore within a word is no emphasis, so it is left and names stay readable."""
    return re.sub(r"[\\`*\[\]<>|#@~&!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text).replace("\n", " ")
