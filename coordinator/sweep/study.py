"""One subject's share of a sweep: its plan, its names, and what the checkpoint knows of it."""

from tritune.common import model_config, outcome
from tritune.common.digest import digest
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.outcome import Failure, Outcome
from tritune.common.trial import ModelSetup, Trial
from tritune.coordinator.checkpoint.contents import Checkpoint, Contents
from tritune.coordinator.checkpoint.names import VariantNames
from tritune.coordinator.checkpoint.records import Inspection, NamedVariant, Sweep, variant_id
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.plan.plan import Plan, setups
from tritune.coordinator.plan.subject import Subject
from tritune.coordinator.plan.variants import swept_fields
from tritune.coordinator.search.points import Variant


class Study:
    def __init__(self, subject: Subject, checkpoint: Checkpoint, warn: Warn) -> None:
        self.subject, self._checkpoint, self._warn = subject, checkpoint, warn
        self.failure: Failure | None = None  # Why it cannot be measured at all.
        self._planned: tuple[Plan, Sweep, VariantNames] | None = None

    @property
    def is_planned(self) -> bool:
        return self._planned is not None

    @property
    def plan(self) -> Plan:
        assert self._planned is not None
        return self._planned[0]

    @property
    def sweep(self) -> Sweep:
        assert self._planned is not None
        return self._planned[1]

    def inspection_trial(self, hardware: Hardware) -> Trial:
        subject = self.subject
        models = setups(subject, [part.config for part in subject.parts.values()], hardware)
        if subject.is_remote:  # Its default is whatever it serves.
            models = tuple(ModelSetup(name) for name in subject.parts)
        return Trial(models, (), subject.inputs_tree, subject.server(), subject.settings())

    def recall_inspection(self, hardware: Hardware) -> bool:
        known = (
            None if self.subject.is_remote else self._checkpoint.inspections.get(inspection_key(self.subject, hardware))
        )
        if known:
            self._make_plan(known.outcome)
        return known is not None

    def take_inspection(self, result: Outcome, hardware: Hardware) -> bool:
        """Whether the subject can be measured on that hardware."""
        subject = self.subject
        if result.failure:
            # Other variants may load where the default does not, but then the files must say all.
            hopeful = result.failure.kind == outcome.OUT_OF_MEMORY or (
                result.failure.whole_variant and any(p.options.model_config_parameters for p in subject.parts.values())
            )
            if not hopeful or subject.is_remote or not all(part.config.input for part in subject.parts.values()):
                self.failure = result.failure
                if result.failure.kind == outcome.UNKNOWN_MODEL:
                    raise InputError(result.failure.explain())
                return False
        elif subject.is_remote:
            subject.find_parts(lambda name, _: model_config.parse(result.configs[name]))
            subject.hash_files()
        self._make_plan(result)
        if not result.failure:
            key = inspection_key(subject, hardware)
            self._checkpoint.save([Inspection(key, self.sweep.context, hardware.class_id, result)])
        return True

    def named(self, variant: Variant) -> NamedVariant:
        assert self._planned is not None
        known = self._checkpoint.variants.get(variant_id(self.subject.name, variant))
        if known is None:
            configs, defaults = self.plan.configs(variant), self.plan.configs(self.plan.space.default)
            changes = list(map(swept_fields, defaults, configs))
            known = self._planned[2].name(variant, list(map(model_config.render, configs)), changes)
            self._checkpoint.save([known])
        return known

    def _make_plan(self, inspected: Outcome) -> None:
        if self._planned:
            return
        subject = self.subject
        plan = plan_from(subject, self._checkpoint, inspected, self._warn)
        sweep = plan.sweep(subject.context())
        last = next((one for one in reversed(self._checkpoint.sweeps) if one.subject == subject.name), None)
        self._checkpoint.save([sweep] if sweep != last else [])
        entries = [entry.member for entry in plan.space.entries]
        self._planned = (plan, sweep, VariantNames(self._checkpoint, subject.name, list(subject.parts), entries))
        for what, reason in plan.skipped:
            self._warn(f"Skipped {what}: {reason}.")
        self.named(plan.space.default)


def inspection_key(subject: Subject, hardware: Hardware) -> str:
    configs = [model_config.render(part.config) for part in subject.parts.values()]
    return f"{digest(subject.context(), configs)}-{hardware.class_id}"


def plan_from(subject: Subject, contents: Contents, inspected: Outcome, warn: Warn) -> Plan:
    """By the earliest inspection, so that the space is the same whichever hardware class answers first."""
    prefix = inspection_key(subject, Hardware()).partition("-")[0]
    earliest = next((one.outcome for key, one in contents.inspections.items() if key.startswith(prefix)), inspected)
    return Plan(subject, {name: model_config.parse(text) for name, text in earliest.configs.items()} or None, warn)
