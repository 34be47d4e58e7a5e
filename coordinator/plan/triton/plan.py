"""The plan of models on Triton: their variants, how those depend on each other, and the configs that serve them."""

from collections.abc import Iterator, Mapping

from msgspec import structs

from tritune.common import model_config
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.input_data import given_shapes
from tritune.common.outcome import Failure
from tritune.common.points import Variant
from tritune.common.settings import Role
from tritune.common.trial import Load, ModelSetup, Trial, flag_values
from tritune.coordinator.checkpoint import records
from tritune.coordinator.checkpoint.records import Sweep
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.engines.member import Member
from tritune.coordinator.engines.triton import backends, batch_ties, shared_memory
from tritune.coordinator.engines.triton.configs import deciding_outputs, swept_fields
from tritune.coordinator.engines.triton.model import Launch, Model, Variants
from tritune.coordinator.engines.triton.settings import render, settings_of, suggest, variants_of
from tritune.coordinator.plan.files import Bundle, Source
from tritune.coordinator.plan.loads import entry_of
from tritune.coordinator.plan.plan import Plan
from tritune.coordinator.plan.triton import checks
from tritune.coordinator.plan.triton.streams import stream_of
from tritune.coordinator.plan.triton.subject import TritonSubject
from tritune.coordinator.search.space import Entry, Space

BatchBounds = dict[str, tuple[int, int]]  # By model: the least and the most max_batch_size that it takes.


class TritonPlan(Plan):
    subject: TritonSubject

    def __init__(
        self, subject: TritonSubject, served: Mapping[str, str] | None, warn: Warn, bounds: BatchBounds | None = None
    ) -> None:
        """`served` has the configs as Triton completes them, and without it the plan rests on the files alone."""
        self.subject, self._inspected, self.bounds = subject, served, bounds or {}
        self._served = {name: model_config.parse(text) for name, text in (served or {}).items()} or {
            name: part.config for name, part in subject.parts.items()
        }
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
        self.models: list[Model] = []
        self._variants: list[Variants] = []
        for name in reversed(subject.parts):  # Callers first, as their largest batches are their members' smallest.
            model = self._model(name, guided)
            settings = subject.with_file_hashes(settings_of(model, warn))
            self._variants.insert(0, variants_of(model, settings))
            self.models.insert(0, model)
        checks.check_shared_settings([one.member for one in self._variants], [one.options for one in self.models])
        self.skipped = [skip for one in self._variants for skip in one.skipped]
        entries = tuple(map(self._entry, subject.entries))
        names = list(subject.parts)
        steps = ((name, step) for name in names for step in model_config.steps(self._served[name]))
        space = Space(
            tuple(one.member for one in self._variants),
            entries,
            self._gpu_counts(),
            steps=tuple((names.index(name), names.index(step)) for name, step in steps),
            calls=tuple((names.index(caller), names.index(called)) for caller, called in self._calls()),
            batch_bounds={names.index(name): ends for name, ends in self.bounds.items()},
        )
        super().__init__(subject, space, self._streams, self.skipped, warn)

    @property
    def is_provisional(self) -> bool:
        return not self._inspected and not all(part.config.input for part in self.subject.parts.values())

    def taught_by(self, variant: Variant, failure: Failure) -> "TritonPlan":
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
        return self if bounds == self.bounds else TritonPlan(self.subject, self._inspected, lambda _: None, bounds)

    def suggestions(self) -> dict[str, list[str]]:
        return without_repeats({model.name: suggest(model) for model in self.models})

    def section_of(self, name: str) -> str:
        if name in self.subject.entries:
            return super().section_of(name)
        is_ensemble = any(model_config.is_ensemble(model.served) for model in self.models)
        return "ensemble_composing_models" if is_ensemble else "bls_composing_models"

    def sweep(self, context: str) -> Sweep:
        made_up = tuple(
            tensor
            for name, inputs in self.subject.inputs.items()
            for tensor in checks.guessed_inputs(self._served[name], inputs, self._streams[name])
        )
        repository = self.subject.options.model_repository
        return structs.replace(super().sweep(context), repository=repository, made_up_integers=made_up)

    def render(self, variant: Variant) -> list[Launch]:
        """Returns each model's launch. They share a server, so the last has the changes of all."""
        launches, server = [], self.subject.server(any(self._streams.values()))
        for model, variants, own in zip(self.models, self._variants, variant.models, strict=True):
            base = variants.config(variants.member.base_of(own).key)
            launches.append(render(model, base, variants.member.changes(own), server))
            server = launches[-1].server
        return launches

    def _configs(self, variant: Variant) -> tuple[list[str], list[dict[str, str]], object]:
        configs = [launch.config for launch in self.render(variant)]
        fields = [
            swept_fields(one.config(one.member.default.key), one.config(one.member.base_of(own).key))
            for one, own in zip(self._variants, variant.models, strict=True)
        ]
        return list(map(model_config.render, configs)), fields, deciding_outputs(configs)

    def _served_trial(self, variant: Variant, loads: tuple[Load, ...], hardware: Hardware) -> tuple[Trial, Bundle]:
        subject, launches = self.subject, self.render(variant)
        bundle = Bundle(subject.bundle.blobs | self._bundle.blobs)
        models = list(subject.setups([launch.config for launch in launches], hardware, variant.gpu_count))
        for index, launch in enumerate(launches):
            if launch.files:
                bundle, tree = bundle.with_files(models[index].tree, launch.files)
                models[index] = ModelSetup(models[index].name, models[index].config, tree)
        kinds = [kind for load in loads for kind in flag_values(load.flags, "shared-memory")]
        server = shared_memory.prepared(launches[-1].server, kinds, hardware.triton)
        return Trial(tuple(models), loads, self._inputs_tree, server), bundle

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
            self.subject.trees.get(member.name, ""),
            served.platform or served.backend,
            model_config.is_ensemble(served),
            automatic_range(Role.INSTANCES, [base.instances for base in member.bases]),
            automatic_range(Role.BATCH, [size for base in member.bases for size in base.sizes]),
            member.settings,
            member.written,
            self.subject.parts[member.name].config_file,
            member.is_engine,
        )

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
        inputs, stream, in_sequence = (
            self.subject.inputs[name],
            self._streams[name],
            model_config.is_sequence(model.served),
        )
        return entry_of(
            index, member, model.options, inputs, stream, self._skip, knows_size, in_sequence, model.is_guided
        )

    def _skip(self, what: str, reason: str) -> None:
        self.skipped.append((what, reason))


def without_repeats(suggestions: dict[str, list[str]]) -> dict[str, list[str]]:
    """Models that run in one server share its variables and flags, so each of those is left to the first model."""
    owners: dict[str, str] = {}

    def is_own(name: str, line: str) -> bool:
        return not line.startswith(("env:", "flag:")) or owners.setdefault(line.split()[0], name) == name

    kept = {name: [line for line in lines if is_own(name, line)] for name, lines in suggestions.items()}
    return {name: lines for name, lines in kept.items() if lines}
