"""The `tritune profile` command that confirms an answer: the sweep's own, with the goal that is asked now."""

import json
import os
import shlex
from pathlib import Path

from tritune.coordinator.checkpoint.records import Sweep
from tritune.coordinator.config import kinds, limits
from tritune.coordinator.config.goals import Bounds
from tritune.coordinator.config.invocation import Invocation
from tritune.coordinator.config.options import DECLARED
from tritune.coordinator.config.options.declaration import flag_of
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.plan.presentation import presentation_of
from tritune.coordinator.ranking.goal import Goal, ModelGoal

_OF_THE_PLAN = ("target_rate", "headroom", "prices_per_hour")
_OF_ONE_RUN = ("time_budget", "retry_failed", "quiet")
_REPEATS = "3"  # In place of a config file's `confirm: 0`.


def command(sweep: Sweep, goal: Goal, options: ReportOptions) -> str:
    """Returns the command, or nothing if the sweep's own is not known, or flags cannot ask for this goal."""
    began, changes = sweep.invocation, _changes(sweep, goal, options)
    if began is None or changes is None or not os.path.isdir(began.folder):
        return ""
    changed_flags, changed_bounds = changes
    flags = {name: text for name, text in began.flags.items() if name in DECLARED and name not in _OF_ONE_RUN}
    if sweep.confirms is False:
        flags.pop("confirm", None)
        if "config_file" in flags:
            changed_flags["confirm"] = _REPEATS
    if changed_flags.keys() & set(began.in_section):
        return ""
    bounds = {(tag, is_max): bound for tag, is_max, bound in began.bounds} | changed_bounds
    flags |= _folders(began, options) | changed_flags | _limit_flags(bounds)
    line = f"tritune profile {_spelt(flags)}"
    return line if began.folder == os.getcwd() else f"cd {shlex.quote(began.folder)} && {line}"


def further_flags(sweep: Sweep, goal: Goal, options: ReportOptions) -> str:
    """Returns the flags that turn the sweep's question into this one, if there are any that do."""
    flags, bounds = _changes(sweep, goal, options) or ({}, {})
    return _spelt(flags | _limit_flags(bounds))


def _changes(sweep: Sweep, goal: Goal, options: ReportOptions) -> tuple[dict[str, str], Bounds] | None:
    """Returns the options and the bounds that differ from the sweep's. Flags cannot change them for one model alone."""
    flags: dict[str, str] = {}
    bounds: Bounds = {}
    is_alone = len(sweep.entries) == 1 and len(options.profile_models) <= 1
    for before, now in zip(sweep.goal.models, goal.models, strict=True):
        old, new = _bounds_of(before), _bounds_of(now)
        own = {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
        is_for_all = own.items() <= options.bounds.items() and now.objectives in (before.objectives, options.objectives)
        if now.weight != before.weight or not (is_alone or is_for_all):
            return None
        bounds |= own
        if now.objectives != before.objectives:
            flags["objectives"] = _yaml(dict(now.objectives))
    for name, value in presentation_of(options).items():
        if name in _OF_THE_PLAN and value != sweep.presentation.get(name):
            flags[name] = _yaml(value)
    return flags, bounds


def _bounds_of(goal: ModelGoal) -> Bounds:
    return {(limit.tag, limit.is_max): limit.bound for limit in goal.limits}


def _folders(began: Invocation, options: ReportOptions) -> dict[str, str]:
    """Returns the flags for a checkpoint that has moved, and for results that now go elsewhere."""
    moved = {}
    if (checkpoints := os.path.abspath(options.checkpoint_directory)) != began.checkpoint_directory:
        moved["checkpoint_directory"] = Path(checkpoints)
    if "export_path" in options.given and options.export_path != began.export_path:
        moved["export_path"] = Path(options.export_path)
    return {
        name: str(path.relative_to(began.folder) if path.is_relative_to(began.folder) else path)
        for name, path in moved.items()
    }


def _limit_flags(bounds: Bounds) -> dict[str, str]:
    flags = {name: _yaml(bounds[key]) for name, key in limits.SHORTHANDS.items() if key in bounds}
    constraints: dict[str, dict[str, float | None]] = {}
    for (tag, is_max), bound in bounds.items():
        if (tag, is_max) not in limits.SHORTHANDS.values():
            constraints.setdefault(tag, {})["max" if is_max else "min"] = bound
    return flags | ({"constraints": _yaml(constraints)} if constraints else {})


def _yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _spelt(flags: dict[str, str]) -> str:
    words = []
    for name, text in flags.items():
        flag = "-f" if name == "config_file" else flag_of(name)
        if DECLARED[name].kind is kinds.SWITCH:
            words.append(flag)
        elif text.startswith("-"):  # On its own it would be taken for a flag.
            words.append(f"{flag_of(name)}={text}")
        else:
            words += [flag, text]
    return shlex.join(words)
