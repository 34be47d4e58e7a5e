"""The chance that an engine's settings leave it short of memory or of context.

Either runs out beyond some bound on a sum or a product of the settings. Many such measures are guessed, and those count
that put the failures beyond all that worked.
"""

import re
from collections.abc import Sequence

import numpy as np

from tritune.common import outcome
from tritune.common.settings import Setting
from tritune.coordinator.search.surrogate.columns import Array, Indices

KINDS = (outcome.OUT_OF_MEMORY, outcome.SHORT_CONTEXT)

_GUESSES = 1200
_SHARED_CAUSE = 30.0  # Each further failure that a measure explains multiplies its weight by this.
_UNSEEN = 0.25  # The chance that the largest settings fail in a way that none has yet.
_FLUKE = 1e-4
_GPUS = re.compile(r"parallel.size|\b[tpd]p.size")
_CONTEXT = re.compile(r"ctx|context|len\b|length")
_LIKE_A_CONTEXT = 1024  # A setting with such values may be a number of tokens.
_CHOICE_COUNTS = {outcome.OUT_OF_MEMORY: 0.25, outcome.SHORT_CONTEXT: 0.02}  # A setting whose values have no order.


def chance_within(
    kind: str, settings: Sequence[Setting], slots: int | None, working: Indices, failed: Indices, at: Indices
) -> Array:
    """Returns the chance that each row of choices in `at` does not fail in this way."""
    if kind != outcome.OUT_OF_MEMORY and not len(failed):
        return np.ones(len(at))
    sizes = _sizes(kind, settings, slots, np.vstack([working, failed, at]))
    good, bad, own = np.split(sizes, [len(working), len(working) + len(failed)], axis=1)
    low = good.max(1, keepdims=True, initial=0.0)
    explains = bad > low
    high = np.where(explains, bad, 1.0).min(1, keepdims=True, initial=1.0)
    gaps = np.maximum(high - low, 1e-9)
    beyond = np.clip((own - low) / gaps, 0, 1)
    if not len(failed):
        return np.asarray(1 - _UNSEEN * (gaps * beyond).mean(0))
    weights = (explains * gaps * _SHARED_CAUSE ** (explains.sum(1, keepdims=True) - 1.0)).T  # For each failure.
    risks = weights.astype(np.float32) @ beyond / (weights.sum(1, keepdims=True) + _FLUKE * _GUESSES)
    return np.asarray(1 - risks.max(0))


def _sizes(kind: str, settings: Sequence[Setting], slots: int | None, rows: Indices) -> Array:
    """Returns each row's size under each guess, from 0 to 1."""
    chance = np.random.default_rng(0)
    is_product = chance.random((_GUESSES, 1)) < (0.9 if kind == outcome.SHORT_CONTEXT else 0.5)
    tables = []
    for place, setting in enumerate(settings):
        dice = chance.random((_GUESSES, 1))
        if setting.is_ordered:
            up, down = _suspicion(kind, setting, place == slots)
            values = np.array([choice.value for choice in setting.choices], float)
            values += 1 - values.min() if values.min() <= 0 else 0
            # In a product, most settings count by their plain ratio.
            powers = np.where(chance.random(dice.shape) < 0.6, 1, chance.lognormal(0, 1, dice.shape))
            parts = np.where(
                is_product, powers * np.log(values), chance.lognormal(0, 1, dice.shape) * values / values.max()
            )
            parts = parts * ((dice < up) * 1.0 - (dice > 1 - down))
        else:
            parts = chance.normal(0, 0.5, (_GUESSES, len(setting.choices))) * (dice < _CHOICE_COUNTS[kind])
        parts -= parts.min(1, keepdims=True)
        unlisted = np.take_along_axis(parts, chance.integers(parts.shape[1], size=dice.shape), 1)  # Any of the values.
        tables.append(np.hstack([parts, unlisted]))
    spans = sum(table.max(1, keepdims=True) for table in tables) + 1e-9
    chosen = [np.eye(table.shape[1], dtype=np.float32)[:, rows[:, place]] for place, table in enumerate(tables)]
    return np.asarray((np.hstack(tables) / spans).astype(np.float32) @ np.vstack(chosen))


def _suspicion(kind: str, setting: Setting, is_slots: bool) -> tuple[float, float]:
    """Returns the chances that a setting's large values are at fault, and that its small ones are."""
    name, largest = setting.path.lower(), np.max([choice.value for choice in setting.choices])
    if kind == outcome.OUT_OF_MEMORY:
        # A share of the memory may leave too little within it, or too little beside it.
        return (0.0, 0.7) if _GPUS.search(name) else (0.35, 0.55) if largest <= 1 else (0.6, 0.05)
    if _CONTEXT.search(name):
        return 0.0, 0.95
    if is_slots:  # They may divide the context among them.
        return 0.7, 0.0
    return (0.02, 0.6) if largest >= _LIKE_A_CONTEXT else (0.08, 0.02)
