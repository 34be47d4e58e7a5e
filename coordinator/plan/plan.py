"""A subject's search space, proposer and trials, once its configs are known."""

import math
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from tritune.common import model_config
from tritune.common.about import version
from tritune.common.digest import digest
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.input_data import given_shapes
from tritune.common.metrics import OUTPUT_TAGS, TOKEN_THROUGHPUT, TOKENS_PER_GPU
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import Failure
from tritune.common.points import Demand, ModelVariant, Point, Variant
from tritune.common.secrets import Secrets
from tritune.common.settings import Role
from tritune.common.trial import Arrivals, Flag, Load, ModelSetup, Prompts, Trial, flag_values
from tritune.coordinator.checkpoint import records
from tritune.coordinator.checkpoint.records import Sweep
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.engines import parallelism
from tritune.coordinator.engines.engine import Launch, Model, Variants
from tritune.coordinator.engines.member import Member, choice_key
from tritune.coordinator.engines.registry import ENGINES
from tritune.coordinator.engines.triton import backends, batch_ties
from tritune.coordinator.engines.triton.configs import for_host, swept_fields
from tritune.coordinator.plan import checks, engine_server, shared_memory
from tritune.coordinator.plan.files import Bundle, Source
from tritune.coordinator.plan.goal import model_goal_of
from tritune.coordinator.plan.loads import arrivals_of, entry_of, open_entry
from tritune.coordinator.plan.presentation import presentation_of
from tritune.coordinator.plan.stages import proposer_of
from tritune.coordinator.plan.streams import stream_of
from tritune.coordinator.plan.subject import Subject
from tritune.coordinator.ranking.goal import Goal, ModelGoal
from tritune.coordinator.search.proposer import Proposer
from tritune.coordinator.search.space import Entry, Space
from tritune.coordinator.traffic.request_log import Replay

MOST_POINTS = 100_000

BatchBounds = dict[str, tuple[int, int]]  # By model: the least and the most max_batch_size that it takes.


class Plan:
    def __init__(
        self, subject: Subject, served: dict[str, ModelConfig] | None, warn: Warn, bounds: BatchBounds | None = None
    ) -> None:
        """Plans a subject's sweep.

        `served` has the configs as Triton completes them, and without it the plan rests on the files alone.
        """
        self.subject, self._inspected, self.bounds = subject, served, bounds or {}
        self._served = served or {name: part.config for name, part in subject.parts.items()}
        # Only of these is it known already what Triton will serve.
        self._known = {name for name, part in subject.parts.items() if served or part.is_whole}
        self._streams = {
            name: stream_of(name, self._served, options, subject.inputs[name])
            for name, options in subject.entries.items()
        }
        for name, options in subject.entries.items():
            details = (subject.inputs[name], self._streams[name], name in self._known)
            checks.check_entry(name, self._served[name], options, *details, warn)
        self._bundle, self._inputs_tree = self._encode_inputs()
        guided = subject.lead.run_config_search_mode != "brute"
        self.engine = ENGINES[subject.lead.engine]
        self.models: list[Model] = []
        self._variants: list[Variants] = []
        for name in reversed(subject.parts):  # Callers first, as their largest batches are their members' smallest.
            model = self._model(name, guided)
            settings = subject.with_file_hashes(self.engine.settings(model, warn))
            self._variants.insert(0, self.engine.variants(model, settings))
            self.models.insert(0, model)
        checks.check_shared_settings([one.member for one in self._variants], [one.options for one in self.models])
        self.skipped = [skip for one in self._variants for skip in one.skipped]
        entries = tuple(map(self._entry, subject.entries))
        names = list(subject.parts)
        steps = ((name, step) for name in names for step in model_config.steps(self._served[name]))
        self.space = Space(
            tuple(one.member for one in self._variants),
            entries,
            self._gpu_counts(),
            steps=tuple((names.index(name), names.index(step)) for name, step in steps),
            calls=tuple((names.index(caller), names.index(called)) for caller, called in self._calls()),
            batch_bounds={names.index(name): ends for name, ends in self.bounds.items()},
        )
        self.goal = Goal(tuple(model_goal_of(one, self._usual_goal()) for one in subject.entries.values()))
        self.proposer = proposer_of(self.space, self.goal, subject.lead)
        self._check_size()
        self._checks_outputs()

    def taught_by(self, variant: Variant, failure: Failure) -> "Plan":
        """Returns the plan within the batch sizes that a refusal has named, or this plan if it names none."""
        pairs = list(zip(self.space.members, variant.models, strict=True))
        found = batch_ties.bounds_from(failure, {member.name: own.max_batch_size for member, own in pairs})
        # What is written is tried whatever comes.
        searched = [one.name for one, _ in pairs if one.is_automatic and batch_ties.has_one_limit(one.settings)]
        if found is None or found[0] not in searched:
            return self
        name, (least, most) = found
        earlier_least, earlier_most = self.bounds.get(name, found[1])
        bounds = self.bounds | {name: (max(least, earlier_least), min(most, earlier_most))}
        return self if bounds == self.bounds else Plan(self.subject, self._inspected, lambda _: None, bounds)

    def suggestions(self) -> dict[str, list[str]]:
        """Returns lines of YAML for `tune`, for each model that has settings which are worth trying."""
        return without_repeats({model.name: self.engine.suggest(model) for model in self.models})

    def proposer_on(self, gpus: int, has_room: bool = True) -> Proposer:
        """Returns a proposer for slots with that many GPUs, each of which gets a config's count of instances."""
        space = self.space if has_room else self.space.without_room()
        if gpus:
            return proposer_of(replace(space, gpus=gpus), self.goal, self.subject.lead)
        members = tuple(map(_without_gpu_settings, space.members))
        return proposer_of(replace(space, members=members), self.goal.without_gpus(), self.subject.lead)

    @property
    def writes_prompts(self) -> bool:
        return any(stream and stream.has_prompt and stream.has_tokens for stream in self._streams.values())

    @property
    def wants_capacity(self) -> bool:
        """Returns whether what one replica holds is wanted, and the sweep does not find that by itself."""
        options, space = self.subject.options, self.space
        is_searched = space.is_open_loop and not any(entry.loads_written for entry in space.entries)
        has_arrivals = any(model.arrivals or model.traffic for model in self.subject.entries.values())
        # With --confirm 0 an open loop measures only the loads that are written.
        is_asked = options.target_rate or (has_arrivals and (options.confirm != 0 or not space.is_open_loop))
        is_found = is_searched and self.goal.wants_most_requests
        return bool(is_asked) and not is_found and options.triton_launch_mode != "c_api"

    def capacity_proposer(self, gpus: int, winner: Point) -> Proposer:
        """Returns a proposer that looks for the highest rate which the winner's variant holds in an open loop."""
        pairs = zip(self.space.entries, self.subject.entries, winner.demands, strict=True)
        entries = (
            replace(
                open_entry(entry, self.subject.entries[name], self.subject.inputs[name], is_searched=True),
                batch_sizes=(demand.batch_size,),
                lengths=entry.lengths[-1:],
                share=demand.request_rate or entry.share,
            )
            for entry, name, demand in pairs
        )
        chosen = zip(self.space.members, winner.variant.models, strict=True)
        members = (Member(one.name, own, is_engine=one.is_engine) for one, own in chosen)
        space = Space(tuple(members), tuple(entries), gpus=gpus, chosen=winner.variant)
        return proposer_of(space, self.goal.for_capacity(), self.subject.lead)

    def replay(self, name: str, demand: Demand) -> Replay | None:
        log = self.subject.inputs[name].log
        return log.replay(demand.traffic_scale, demand.replay_s) if log and demand.arrivals else None

    def sweep(self, context: str) -> Sweep:
        subject, space = self.subject, self.space
        keys = [[base.key for base in (member.default, *member.variants)] for member in space.members]
        method = (self.proposer.sampler.stored_name, subject.lead.early_exit_enable)
        searched = [context, keys, list(map(_stored_entry, space.entries)), space.gpu_counts, method]
        # A sweep without such settings keeps the scope that 0.1.0 gave it.
        overlays = [
            [choice_key(one, label) for one in member.overlays for label in one.labels] for member in space.members
        ]
        server = subject.server_without_secrets()
        client_flags = Secrets().hide_flags(flag for inputs in subject.inputs.values() for flag in inputs.flags)
        return Sweep(
            scope=digest(*searched, *([overlays] if any(overlays) else [])),
            context=context,
            subject=subject.name,
            models=tuple(map(self._stored_model, space.members)),
            entries=tuple(subject.entries),
            goal=self.goal,
            repository=subject.options.model_repository if subject.is_triton else "",
            launch_mode=server.launch_mode,
            server=" ".join([*_spelt(server.flags), *(f"${name}" for name in server.environment)]),
            client=" ".join(_spelt(client_flags)),
            version=version(),
            top_loads=tuple(0 if entry.loads_written else round(entry.loads[-1]) for entry in space.entries),
            skipped=tuple(self.skipped),
            presentation=presentation_of(subject.options),
            hold_s=subject.options.min_duration,
            confirms=subject.lead.confirm != 0,
            invocation=subject.lead.invocation,
            engine=subject.lead.engine,
            command=server.command,
            model_path=str(engine_server.local_model(subject.lead) or server.model_path),
            url=subject.lead.url,
            shared_prefix=subject.lead.shared_prefix_length,
            checks_outputs=self._checks_outputs(),
            compares_parts=True,
            server_flags=server.flags,
            server_variables=tuple(server.environment),
            made_up_integers=tuple(
                tensor
                for name, inputs in subject.inputs.items()
                for tensor in checks.guessed_inputs(self._served[name], inputs, self._streams[name])
            ),
            beside=subject.beside.paths,
            unnamed_files=subject.beside.unnamed,
            beside_tree=subject.beside.hashes[0] if subject.beside.paths else "",
            arrivals=tuple(arrivals_of(options, subject.inputs[name]) for name, options in subject.entries.items()),
            traffic=tuple(inputs.log.about if inputs.log else None for inputs in subject.inputs.values()),
            inputs=tuple(
                subject.inputs[name].sent(subject.entries[name], bool(stream and stream.has_prompt))
                for name, stream in self._streams.items()
            ),
        )

    def render(self, variant: Variant) -> list[Launch]:
        """Returns each model's launch. They share a server, so the last has the changes of all."""
        launches, server = [], self.subject.server(any(self._streams.values()))
        for model, variants, own in zip(self.models, self._variants, variant.models, strict=True):
            base = variants.config(variants.member.base_of(own).key)
            launches.append(self.engine.render(model, base, variants.member.changes(own), server))
            server = launches[-1].server
        return launches

    def differences(self, member: Member, variant: ModelVariant) -> dict[str, str]:
        """Returns what one model's variant changes: the fields of its base, and its settings as `tune` names them."""
        variants = self._variants[self.space.members.index(member)]
        fields = swept_fields(variants.config(member.default.key), variants.config(member.base_of(variant).key))
        return fields | dict(variant.settings)

    def trial(self, point: Point, hardware: Hardware) -> tuple[Trial, Bundle]:
        """Returns the trial, and the files that it needs."""
        subject = self.subject
        loads = []
        for (name, options), demand in zip(subject.entries.items(), point.demands, strict=True):
            inputs, prompts = subject.inputs[name], None
            if stream := self._streams[name]:
                lengths = (demand.input_length, options.input_length_stddev, demand.output_length)
                drawn = (options.prompt_count if stream.has_prompt else 1, options.prompt_seed)
                file = inputs.prompts_file if stream.has_prompt else ""
                prompts = Prompts(file, *lengths, *drawn, options.token_output, without_tokens=not stream.has_tokens)
                prompts = structs.replace(
                    prompts, output_stddev=options.output_length_stddev, shared_prefix=options.shared_prefix_length
                )
            load = Load(name, demand.batch_size, demand.concurrency, 0, inputs.flags, prompts)
            if demand.arrivals:
                stretch = replay[:-1] if (replay := self.replay(name, demand)) else ()
                loads.append(structs.replace(load, arrivals=Arrivals(demand.arrivals, demand.request_rate, *stretch)))
            elif demand.batch_size:
                loads.append(structs.replace(load, request_rate=demand.request_rate))
        launches, gpu_count = self.render(point.variant), point.variant.gpu_count
        bundle = Bundle(subject.bundle.blobs | self._bundle.blobs)
        models = list(setups(subject, [launch.config for launch in launches], hardware, gpu_count))
        for index, launch in enumerate(launches):
            if launch.files:
                bundle, tree = bundle.with_files(models[index].tree, launch.files)
                models[index] = ModelSetup(models[index].name, models[index].config, tree)
        kinds = [kind for load in loads for kind in flag_values(load.flags, "shared-memory")]
        server, settings = shared_memory.prepared(launches[-1].server, kinds, hardware.triton), subject.settings()
        gpu_count = gpu_count or self.space.gpus_to_give(point.variant, len(hardware.gpus))
        parts = (tuple(models), tuple(loads), self._inputs_tree, server, settings, gpu_count)
        return Trial(*parts, beside=subject.beside.trees), bundle

    def _usual_goal(self) -> ModelGoal:
        """An engine is asked for tokens, and for each GPU's where it may take several, or the most GPUs would win."""
        if self.subject.is_triton:
            return ModelGoal()
        return ModelGoal(((TOKENS_PER_GPU if self.space.members[0].gpus_needed else TOKEN_THROUGHPUT, 1.0),))

    def _encode_inputs(self) -> tuple[Bundle, str]:
        bundle, sources = Bundle(), dict[str, Source | None]()
        for name, inputs in self.subject.inputs.items():
            config, shapes = self._served[name], given_shapes(inputs.flags)
            sources |= inputs.other_sources
            for path, file in inputs.data.items() if config.input else ():
                sources[path] = file.encoded(name, config, shapes, is_whole=name in self._known)
        return bundle, bundle.add_tree(sources) if sources else ""

    def _model(self, name: str, guided: bool) -> Model:
        part, served = self.subject.parts[name], self._served[name]
        config = model_config.copy(part.config)
        if config.max_batch_size:  # A Python model may overwrite it, and then that is what its default has.
            config.max_batch_size = served.max_batch_size
        sizes = (self._caller_batches(name), self.bounds.get(name, (0, 0))[1])
        return Model(name, part.options, config, served, self.subject.server(), part.folder, *sizes, guided)

    def _gpu_counts(self) -> tuple[int, ...]:
        """Leaves out the counts that lack a GPU which every variant of a model names."""
        options, counts = self.subject.lead, self.subject.lead.gpu_counts
        for variants in self._variants if counts else ():
            name, configs = variants.member.name, (variants.config(base.key) for base in variants.member.bases)
            needed = min(map(model_config.gpus_needed, configs))
            reason = f"an instance group of '{name}' names GPU {needed - 1}, which takes {needed} GPUs"
            if counts[-1] < needed:
                raise InputError(f"{options.given['gpu_counts']}: {reason}. Raise gpu_counts, or remove its `gpus`.")
            for count in (count for count in counts if count < needed):
                self._skip(f"a gpu_count of {count}", reason)
            counts = tuple(count for count in counts if count >= needed)
        return counts or (0,)

    def _stored_model(self, member: Member) -> records.Model:
        served, tuned_roles = self._served[member.name], {setting.role for setting in member.settings}

        def automatic_range(role: Role, values: list[int]) -> tuple[int, int]:
            return (min(values), max(values)) if member.is_automatic and role not in tuned_roles else (0, 0)

        return records.Model(
            member.name,
            self.subject.parts[member.name].tree,
            served.platform or served.backend if self.subject.is_triton else self.subject.lead.engine,
            model_config.is_ensemble(served),
            automatic_range(Role.INSTANCES, [base.instances for base in member.bases]),
            automatic_range(Role.BATCH, [size for base in member.bases for size in base.sizes]),
            member.settings,
            member.written,
            self.subject.parts[member.name].config_file,
            member.is_engine,
        )

    def _checks_outputs(self) -> bool:
        """Returns whether the sweep checks outputs.

        The default alone has nothing to be compared with, unless the goal asks how it compares with itself.
        """
        options = self.subject.options
        tags = [*(tag for _, tag, _ in self.goal.terms()), *(limit.tag for _, limit in self.goal.limits())]
        asked = next((tag for tag in tags if tag in OUTPUT_TAGS), None)
        if asked and options.skip_output_check:
            raise InputError(
                f"{options.given['skip_output_check']}: '{asked}' needs the output check. Remove one of the two."
            )
        return not options.skip_output_check and (bool(asked) or self.space.count_variants() > 1)

    def _caller_batches(self, name: str) -> tuple[int, ...]:
        """Returns the sizes that a model's callers need it to have, under one of their variants or another."""
        callers = [one.member for one in self._variants if name in model_config.steps(self._served[one.member.name])]
        if not callers and name not in self.subject.entries:  # A BLS model passes its requests' batches on.
            return (max(max(options.batch_sizes, default=1) for options in self.subject.entries.values()),)
        sizes = [{base.max_batch_size for base in (member.default, *member.bases)} for member in callers]
        least = max(map(min, sizes), default=0)
        return tuple(sorted({size for own in sizes for size in own if size >= least}))

    def _calls(self) -> Iterator[tuple[str, str]]:
        """Yields each BLS model with each member to which it may hand a whole batch."""
        members, subject = {one.member.name: one.member for one in self._variants}, self.subject
        for name, part in subject.parts.items():
            called = set(part.mentions.texts) if part.mentions.calls_models else set()
            if name in subject.entries:
                called |= set(part.options.bls_composing_models or subject.options.bls_composing_models)
            for other in sorted((called & set(members)) - {name}):
                if members[name].may_outgrow(members[other]):
                    yield name, other

    def _entry(self, name: str) -> Entry:
        index = list(self.subject.parts).index(name)
        model, member = self.models[index], self._variants[index].member
        # Only a Python model can overwrite a size that is written.
        knows_size = name in self._known or bool(
            model.config.max_batch_size and not backends.backend_of(model).is_python
        )
        return entry_of(index, model, member, self.subject.inputs[name], self._streams[name], knows_size, self._skip)

    def _skip(self, what: str, reason: str) -> None:
        if (what, reason) not in self.skipped:
            self.skipped.append((what, reason))

    def _check_size(self) -> None:
        space, whole = self.space, self.proposer.is_grid
        # An open-loop search takes a few rates for each variant, however wide their range.
        loads = (1 if entry.arrivals and not entry.loads_written else len(entry.ladder) for entry in space.entries)
        sizes = (count * len(e.batch_sizes) * len(e.lengths) for count, e in zip(loads, space.entries, strict=True))
        bases = len(space.gpu_counts) * len(space.members[0].bases) + 1
        variants_at_most = space.count_variants() if whole else bases if space.is_single else 2
        if (count := variants_at_most * math.prod(sizes)) > MOST_POINTS:
            raise InputError(
                f"The sweep of '{self.subject.name}' has {count:,} points, and the limit is {MOST_POINTS:,}. "
                f"Shorten the lists or narrow the ranges{', or use the quick search' if whole else ''}."
            )


def _without_gpu_settings(member: Member) -> Member:
    """Leaves out what an engine would search for the sake of its GPUs. What the user tunes stays."""
    kept = (one for one in member.overlays if not (one.is_automatic and parallelism.is_about_gpus(one.path)))
    return replace(member, overlays=tuple(kept))


def _stored_entry(entry: Entry) -> tuple[object, ...]:
    """Returns the fields of an entry that go into a scope.

    They are spelt out, as a new field of the class must not change the stored scopes.
    """
    loads = (entry.loads, entry.ladder, entry.batch_sizes, entry.is_rate, entry.loads_written, entry.batches_written)
    arrivals = (entry.arrivals, entry.replay_s) if entry.arrivals else ()
    return (entry.member, *loads, entry.lengths, entry.streams, *arrivals)


def _spelt(flags: tuple[Flag, ...]) -> list[str]:
    """Returns the flags as command-line words. Headers are left out, as they may hold secrets."""
    return [f"--{flag.name}={flag.value}".removesuffix("=") for flag in flags if flag.name != "http-header"]


def setups(
    subject: Subject, configs: list[ModelConfig], hardware: Hardware, gpu_count: int = 0
) -> tuple[ModelSetup, ...]:
    has_gpu = bool(hardware.gpus) or subject.is_remote
    return tuple(
        ModelSetup(
            part.name,
            model_config.render(for_host(config, has_gpu, gpu_count)) if subject.is_triton else "",
            part.tree if subject.sends_files else "",
        )
        for part, config in zip(subject.parts.values(), configs, strict=True)
    )


def without_repeats(suggestions: dict[str, list[str]]) -> dict[str, list[str]]:
    """Models that run in one server share its variables and flags, so each of those is left to the first model."""
    owners: dict[str, str] = {}

    def is_own(name: str, line: str) -> bool:
        return not line.startswith(("env:", "flag:")) or owners.setdefault(line.split()[0], name) == name

    kept = {name: [line for line in lines if is_own(name, line)] for name, lines in suggestions.items()}
    return {name: lines for name, lines in kept.items() if lines}
