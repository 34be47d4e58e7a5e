"""`tritune profile --dry-run`: the plan and its likely time."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from tritune.common.points import CRASH, HOLD, REFERENCE, Point
from tritune.common.settings import Setting
from tritune.coordinator import words
from tritune.coordinator.checkpoint import log
from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.commands import likely_time
from tritune.coordinator.config.nodes import quoted
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines import parallelism
from tritune.coordinator.engines.member import Member
from tritune.coordinator.plan.plan import Plan
from tritune.coordinator.plan.subjects import plan_for
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.space import Entry
from tritune.coordinator.sweep.budget import REPEAT_COST
from tritune.coordinator.sweep.study import earliest_configs
from tritune.coordinator.sweep.time_left import POINTS_FOR_CAPACITY
from tritune.coordinator.terminal import Terminal


def show_plan(options: Options, plans: list[Plan], terminal: Terminal) -> None:
    contents, path = Contents(), Path(options.checkpoint_directory, log.FILE_NAME)
    if path.is_file():
        contents.load(path)
    slots, seconds, paces = max(len(options.agent), options.slots), 0.0, list[str]()
    stored_subjects = {sweep.subject for sweep in contents.sweeps}
    for first_plan in plans:
        is_stored = first_plan.subject.name in stored_subjects
        if is_stored:  # Only then is it worth reading gigabytes of weights.
            first_plan.subject.hash_files()
        served = earliest_configs(first_plan.subject, contents) if is_stored else {}
        plan = plan_for(first_plan.subject, served, terminal.warn) if served else first_plan
        space, sampler = plan.space, plan.proposer.sampler
        work = holds_s = 0.0
        terminal.say(
            f"{plan.subject.name}: {sampler.description}, over {words.plural(space.count_variants(), 'config')}"
        )
        for line in (
            *map(_describe_member, space.members),
            *(f"{member.name}: {_describe_setting(one)}" for member in space.members for one in member.settings),
            *(_describe_entry(e, space.members) for e in space.entries),
        ):
            terminal.say(f"  {line}")
        for inputs in plan.subject.inputs.values():
            if inputs.log:
                terminal.say(f"  {words.describe_traffic(inputs.log.about)}")
            for note in inputs.notes:
                terminal.say(f"  {note}")
        if plan.wants_capacity:
            terminal.say("  Afterwards the winner is measured in an open loop, to find what one replica holds.")
            work, holds_s = work + POINTS_FOR_CAPACITY, holds_s + options.min_duration * (options.confirm != 0)
        terminal.say(f"  Goal: {words.describe_goal(plan.goal, list(plan.subject.entries))}")
        if command := plan.subject.server_without_secrets().command:
            terminal.say(f"  The default starts with: {shlex.join(command)}")
        if plan.is_provisional:
            terminal.say("  Triton has yet to complete a config, so the real plan may have other configs.")
        for what, reason in plan.skipped:
            terminal.say(f"  Skipped: {what}: {reason}")
        stored = _stored(plan, contents) if is_stored else set()
        firsts, repeats = plan.proposer.expected(History())
        stored_repeats = sum(repeat > 0 for _, repeat in stored)
        work += max(0, firsts - len(stored) + stored_repeats) + REPEAT_COST * max(0, repeats - stored_repeats)
        holds_s += options.min_duration if repeats > stored_repeats else 0.0
        planned = f"{words.plural(firsts, 'point')} and {words.plural(repeats, 'repeat')}"
        terminal.say(f"  About {planned}; the checkpoint has {len(stored):,} of them.")
        pace = likely_time.pace_of(plan, contents)
        starts = likely_time.starts_left(plan, len({point.variant for point, _ in stored})) if pace.start_s else 0
        if starts:
            terminal.say(f"  About {starts:g} starts of the server.")
        seconds += (work * pace.point_s + starts * pace.start_s) / slots + holds_s
        paces.append(pace.describe())
    seconds = min(seconds, options.time_budget or seconds)
    terminal.say(f"Likely time with {slots} at once: {words.duration(seconds)}, at {'; '.join(dict.fromkeys(paces))}.")
    for line in _suggestions(plans):
        terminal.say(line)


def _stored(plan: Plan, contents: Contents) -> set[tuple[Point, int]]:
    """Returns the points and repeats that the sweep can reuse, also from other sweeps of the same files."""
    sweep, space = plan.sweep(plan.subject.context()), plan.space
    return {
        (proposal.point, proposal.repeat)
        for scope in contents.related_scopes(sweep)
        for proposal, one in contents.asked(scope)
        if proposal.role not in (REFERENCE, CRASH, HOLD) and (scope == sweep.scope or space.has_point(proposal.point))
        if plan.subject.engine.uses_perf_analyzer or one.counts_aborts
    }


def _suggestions(plans: list[Plan]) -> Iterator[str]:
    """Yields YAML in the form of a config file."""
    sections: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for plan in plans:
        for name, lines in plan.suggestions().items():
            sections[plan.section_of(name)][name] = lines
    if sections:
        yield from ("", "# Settings that are worth trying. Paste those that you want into the model's own section.")
    for section, by_model in sections.items():
        yield f"{section}:"
        for name, lines in by_model.items():
            yield from (f"  {quoted(name)}:", "    tune:", *(f"      {line}" for line in lines))


def _describe_member(member: Member) -> str:
    if not member.is_automatic:
        return f"{member.name}: the default config" + (
            f" and {len(member.variants)} written ones" if member.written else ""
        )
    axes = {
        "instances": {model_variant.instances for model_variant in member.variants},
        "max batch size": {model_variant.max_batch_size for model_variant in member.variants},
        "batch limit": {one.batch_limit for one in member.variants if one.batching},
        "queue delay (us)": {model_variant.delay_us for model_variant in member.variants},
    }
    return f"{member.name}: " + "; ".join(
        f"{name} {_span(sorted(values))}" for name, values in axes.items() if any(values)
    )


def _describe_setting(setting: Setting) -> str:
    where = " (only on hosts with GPUs)" if setting.is_automatic and parallelism.is_about_gpus(setting.path) else ""
    return f"{setting.path} {_span(setting.labels)}{where}"


def _describe_entry(entry: Entry, members: tuple[Member, ...]) -> str:
    steps = entry.loads if entry.loads_written else entry.ladder
    loads = f"{'request rate' if entry.is_rate else 'concurrency'} {_span(steps)}"
    if entry.log_rate:
        scales = [f"{entry.demand(load, 1).traffic_scale:g}" for load in entry.loads]
        loads = f"the log, sped up by {_span(scales) if entry.loads_written else 'the largest factor that holds'}"
    elif entry.arrivals:
        loads = (
            f"{words.ARRIVALS[entry.arrivals]}, at {loads if entry.loads_written else 'the highest rate that holds'}"
        )
    return f"Load on {members[entry.member].name}: {loads}; client batch size {_span(entry.batch_sizes)}"


def _span(values: Sequence[object]) -> str:
    return ", ".join(map(str, values)) if len(values) <= 5 else f"{values[0]} to {values[-1]}"
