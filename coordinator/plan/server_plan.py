"""The plan of a model on an engine other than Triton."""

from msgspec.structs import replace

from tritune.common.hardware import Hardware
from tritune.common.points import Variant
from tritune.common.trial import Load, Server, Trial
from tritune.coordinator.checkpoint import records
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.engines.member import Member
from tritune.coordinator.plan.files import Bundle
from tritune.coordinator.plan.loads import entry_of
from tritune.coordinator.plan.plan import Plan
from tritune.coordinator.plan.server_subject import ServerSubject
from tritune.coordinator.plan.streams import Stream
from tritune.coordinator.search.space import Space

_PROMPTS_TO_TOKENS = Stream(has_prompt=True, has_output_length=True, has_tokens=True)
_NO_CONFIG: object = [({}, [{}])]  # As an empty config went into the output keys that checkpoints hold.


class ServerPlan(Plan):
    subject: ServerSubject

    def __init__(self, subject: ServerSubject, warn: Warn) -> None:
        name, options, engine, self._default = subject.name, subject.lead, subject.engine, subject.server()
        member = engine.member(
            name, self._default, subject.with_file_hashes(engine.settings(options, self._default, warn))
        )
        skipped: list[tuple[str, str]] = []
        is_guided = options.run_config_search_mode != "brute"
        entry = entry_of(
            0,
            member,
            options,
            subject.inputs[name],
            _PROMPTS_TO_TOKENS,
            lambda *skip: skipped.append(skip),
            is_guided=is_guided,
        )
        super().__init__(subject, Space((member,), (entry,)), {name: _PROMPTS_TO_TOKENS}, skipped, warn)

    def server(self, variant: Variant) -> Server:
        return self.subject.engine.changed(self._default, self.space.members[0].changes(variant.models[0]))

    def sweep(self, context: str) -> records.Sweep:
        subject = self.subject
        path = subject.engine.local_model(subject.lead) or subject.server_without_secrets().model_path
        return replace(super().sweep(context), model_path=str(path))

    def _served_trial(self, variant: Variant, loads: tuple[Load, ...], hardware: Hardware) -> tuple[Trial, Bundle]:
        subject = self.subject
        return Trial(subject.default_setups(hardware), loads, subject.inputs_tree, self.server(variant)), subject.bundle

    def _stored_model(self, member: Member) -> records.Model:
        tree = self.subject.trees.get(member.name, "")
        return records.Model(member.name, tree, self.subject.engine.name, settings=member.settings, is_engine=True)

    def _configs(self, variant: Variant) -> tuple[list[str], list[dict[str, str]], object]:
        return [""], [{}], _NO_CONFIG
