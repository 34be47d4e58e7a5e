"""A subject's space, course and trials, once its configs are known."""

import itertools
import math
from dataclasses import replace

from tritune.common import model_config
from tritune.common.about import version
from tritune.common.digest import digest
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.model_config import ModelConfig
from tritune.common.points import Point, Variant
from tritune.common.trial import Flag, Load, ModelSetup, Prompts, Trial
from tritune.coordinator.checkpoint.records import Model, Sweep
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.triton import variants
from tritune.coordinator.plan import checks
from tritune.coordinator.plan.goal import model_goal_of
from tritune.coordinator.plan.presentation import presentation_of
from tritune.coordinator.plan.strategies import proposer_of
from tritune.coordinator.plan.subject import Subject
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.search.proposer import Proposer
from tritune.coordinator.search.space import Entry, Space, doubling, fine_steps

MOST_POINTS = 100_000
_USUAL_LENGTHS = (128, 32)


class Plan:
    def __init__(self, subject: Subject, served: dict[str, ModelConfig] | None, warn: Warn) -> None:
        """Without `served`, the configs as Triton completes them, the plan rests on the files alone."""
        self.subject = subject
        self._served = served or {name: part.config for name, part in subject.parts.items()}
        self._known = {name for name, config in self._served.items() if served or config.input}
        self._streams = {
            name: checks.streams(self._served[name], options, self._served) for name, options in subject.entries.items()
        }
        for name, options in subject.entries.items():
            if name in self._known:
                checks.check_entry(name, self._served[name], options, subject.inputs[name], self._streams[name], warn)
        guided = subject.lead.run_config_search_mode != "brute"
        self._choices = [
            variants.choices(name, part.config, self._served[name], part.options, self._floor(name), guided)
            for name, part in subject.parts.items()
        ]
        self.skipped = [skip for choice in self._choices for skip in choice.skipped]
        entries = tuple(self._entry(name, options, guided) for name, options in subject.entries.items())
        self.space = Space(tuple(choice.member for choice in self._choices), entries, subject.lead.gpu_counts or (0,))
        self.goal = Goal(tuple(map(model_goal_of, subject.entries.values())))
        self.proposer = proposer_of(self.space, self.goal, subject.lead)
        self._check_size()

    def proposer_on(self, gpus: int) -> Proposer:
        """For slots with that many GPUs, each of which gets a config's count of instances."""
        return proposer_of(replace(self.space, gpus=gpus), self.goal, self.subject.lead)

    def sweep(self, context: str) -> Sweep:
        subject, space = self.subject, self.space
        models = []
        for member, part in zip(space.members, subject.parts.values(), strict=True):
            automatic = () if member.written else member.variants
            counts, sizes = (
                [model_variant.instances for model_variant in automatic],
                [model_variant.max_batch_size for model_variant in automatic],
            )
            ranges = [(min(values, default=0), max(values, default=0)) for values in (counts, sizes)]
            served = self._served[member.name]
            platform = served.platform or served.backend
            models.append(Model(member.name, part.tree, platform, model_config.is_ensemble(served), *ranges))
        model_variants = [
            [model_variant.key for model_variant in (member.default, *member.variants)] for member in space.members
        ]
        method = (self.proposer.strategy.stored_name, subject.lead.early_exit_enable)
        return Sweep(
            scope=digest(context, model_variants, list(map(_stored_entry, space.entries)), space.gpu_counts, method),
            context=context,
            subject=subject.name,
            models=tuple(models),
            entries=tuple(subject.entries),
            goal=self.goal,
            repository=subject.options.model_repository,
            launch_mode=subject.options.triton_launch_mode,
            server=" ".join([*_spelt(subject.server().flags), *(f"${name}" for name in subject.server().environment)]),
            client=" ".join(word for inputs in subject.inputs.values() for word in _spelt(inputs.flags)),
            version=version(),
            top_loads=tuple(0 if entry.loads_written else entry.loads[-1] for entry in space.entries),
            skipped=tuple(self.skipped),
            presentation=presentation_of(subject.options),
            hold_s=subject.options.min_duration,
        )

    def configs(self, variant: Variant) -> list[ModelConfig]:
        return [
            choice.configs[model_variant.key]
            for choice, model_variant in zip(self._choices, variant.models, strict=True)
        ]

    def trial(self, point: Point, hardware: Hardware, repeat: bool) -> Trial:
        subject = self.subject
        loads = []
        for (name, options), demand in zip(subject.entries.items(), point.demands, strict=True):
            inputs, prompts = subject.inputs[name], None
            if self._streams[name]:
                lengths = (demand.input_length, options.input_length_stddev, demand.output_length)
                prompts = Prompts(
                    inputs.prompts_file, *lengths, options.prompt_count, options.prompt_seed, options.token_output
                )
            if demand.batch_size:
                loads.append(
                    Load(name, demand.batch_size, demand.concurrency, demand.request_rate, inputs.flags, prompts)
                )
        models = setups(subject, self.configs(point.variant), hardware, point.variant.gpu_count)
        server = subject.server(any(self._streams.values()))
        return Trial(
            models, tuple(loads), subject.inputs_tree, server, subject.settings(), point.variant.gpu_count, repeat
        )

    def _floor(self, name: str) -> int:
        """Triton silently unloads an ensemble when a member's max_batch_size is below its own."""
        callers = [config for config in self._served.values() if name in model_config.steps(config)]
        if not callers and name not in self.subject.entries:  # A BLS model passes its requests' batches on.
            return max(max(options.batch_sizes, default=1) for options in self.subject.entries.values())
        return max((int(config.max_batch_size) for config in callers), default=0)

    def _entry(self, name: str, options: Options, guided: bool) -> Entry:
        index = list(self.subject.parts).index(name)
        member, config = self._choices[index].member, self._served[name]
        is_rate = bool(options.request_rate) or options.request_rate_search_enable
        is_rate |= not options.concurrency and any(key.endswith("_request_rate") for key in options.given)
        written = options.request_rate or options.concurrency
        if any(flag.name == "request-intervals" for flag in self.subject.inputs[name].flags):
            written, is_rate = (0,), False  # The file is the load.
        low, high = variants.search_range(options, "request_rate" if is_rate else "concurrency")
        if options.run_config_search_disable:
            written = written or ((low,) if is_rate else (1,))

        largest = max(1, *(model_variant.max_batch_size for model_variant in (member.default, *member.variants)))
        in_sequence = model_config.is_sequence(config)
        sweeps_batches = guided and options.mode == "offline" and not options.batch_sizes and not in_sequence
        sizes = doubling(1, largest) if sweeps_batches and not options.run_config_search_disable else ()
        asked = options.batch_sizes or (1,)
        if name in self._known:
            asked = self._fitting_batches(name, options, asked, 1 if in_sequence else largest)
            for model_variant in (member.default, *member.variants) if member.written else (member.default,):
                if over := [size for size in asked if size > max(1, model_variant.max_batch_size)]:
                    whose = "its default config" if model_variant.is_default else "a variant"
                    reason = f"the max_batch_size of {whose} is {model_variant.max_batch_size}"
                    self._skip(f"{name} at batch size {', '.join(map(str, over))}", reason)
            if not member.written and any(
                max(asked) > max(1, model_variant.max_batch_size) for model_variant in member.variants
            ):
                self._skip(
                    f"{name} at batch size {max(asked)}", "variants with a smaller max_batch_size do not take it"
                )

        lengths = [(0, 0)]
        if self._streams[name]:
            inputs = (0,) if options.prompts_file else options.input_length or _USUAL_LENGTHS[:1]
            lengths = list(itertools.product(inputs, options.output_length or _USUAL_LENGTHS[1:]))
        return Entry(
            member=index,
            loads=written or fine_steps(low, high),
            ladder=written or doubling(low, high),
            batch_sizes=sizes or asked,
            is_rate=is_rate,
            loads_written=bool(written),
            batches_written=not sizes,
            lengths=tuple(lengths),
            streams=self._streams[name],
        )

    def _fitting_batches(self, name: str, options: Options, asked: tuple[int, ...], largest: int) -> tuple[int, ...]:
        reason = f"no config of '{name}' takes a batch of more than {largest}"
        if asked[0] > largest:
            raise InputError(f"{options.given['batch_sizes']}: {reason}. Lower batch_sizes, or raise max_batch_size.")
        if over := [size for size in asked if size > largest]:
            self._skip(f"{name} at batch size {', '.join(map(str, over))}", reason)
        return asked[: len(asked) - len(over)]

    def _skip(self, what: str, reason: str) -> None:
        if (what, reason) not in self.skipped:
            self.skipped.append((what, reason))

    def _check_size(self) -> None:
        space, whole = self.space, self.proposer.strategy.is_exhaustive
        sizes = (len(entry.ladder) * len(entry.batch_sizes) * len(entry.lengths) for entry in space.entries)
        variants_at_most = space.count_variants() if whole or space.is_single else 2
        if (count := variants_at_most * math.prod(sizes)) > MOST_POINTS:
            raise InputError(
                f"The sweep of '{self.subject.name}' has {count:,} points, and the limit is {MOST_POINTS:,}. "
                f"Shorten the lists or narrow the ranges{', or use the quick search' if whole else ''}."
            )


def _stored_entry(entry: Entry) -> tuple[object, ...]:
    """Spells out what goes into a scope, as a new field of the class must not change the stored ones."""
    loads = (entry.loads, entry.ladder, entry.batch_sizes, entry.is_rate, entry.loads_written, entry.batches_written)
    return (entry.member, *loads, entry.lengths, entry.streams)


def _spelt(flags: tuple[Flag, ...]) -> list[str]:
    """Headers are left out, as they may hold secrets."""
    return [f"--{flag.name}={flag.value}".removesuffix("=") for flag in flags if flag.name != "http-header"]


def setups(
    subject: Subject, configs: list[ModelConfig], hardware: Hardware, gpu_count: int = 0
) -> tuple[ModelSetup, ...]:
    has_gpu = bool(hardware.gpus) or subject.is_remote
    return tuple(
        ModelSetup(
            part.name,
            model_config.render(variants.for_host(config, has_gpu, gpu_count)),
            "" if subject.is_remote else part.tree,
        )
        for part, config in zip(subject.parts.values(), configs, strict=True)
    )
