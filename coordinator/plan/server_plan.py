"""The plan of a model on an engine other than Triton."""

import dataclasses
import os

import msgspec
from msgspec.structs import replace

from tritune.common.engines import POOLING
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.metrics import METRICS, OUTPUT_COSINE, OUTPUT_ERROR, PER_GPU, THROUGHPUT
from tritune.common.points import ModelVariant, Variant
from tritune.common.secrets import Secrets
from tritune.common.settings import Change, Choice, StoredBuild, Target
from tritune.common.trial import Load, Server, Trial
from tritune.coordinator.checkpoint import records
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.engines.member import Member
from tritune.coordinator.plan import builds
from tritune.coordinator.plan.files import Bundle
from tritune.coordinator.plan.loads import entry_of
from tritune.coordinator.plan.plan import Plan
from tritune.coordinator.plan.server_subject import ServerSubject
from tritune.coordinator.plan.streams import Stream
from tritune.coordinator.ranking.goal import ModelGoal
from tritune.coordinator.search.space import Space

_NO_CONFIG: object = [({}, [{}])]  # As an empty config went into the output keys that checkpoints hold.


class ServerPlan(Plan):
    subject: ServerSubject

    def __init__(self, subject: ServerSubject, warn: Warn) -> None:
        self.subject, name, options = subject, subject.name, subject.lead
        self._servers = {label: build.server for label, build in subject.builds.items()}
        member = self._member(warn)
        gives_tokens = subject.endpoint not in POOLING
        stream = Stream(has_prompt=True, has_output_length=gives_tokens, has_tokens=gives_tokens)
        skipped: list[tuple[str, str]] = []
        is_guided = options.run_config_search_mode != "brute"
        entry = entry_of(
            0, member, options, subject.inputs[name], stream, lambda *skip: skipped.append(skip), is_guided=is_guided
        )
        super().__init__(subject, Space((member,), (entry,)), {name: stream}, skipped, warn)
        self._check_metrics()

    def server(self, variant: Variant) -> Server:
        member, model = self.space.members[0], variant.models[0]
        label = self._build_of(member, model)
        return self.subject.builds[label].engine.changed(self._servers[label], member.changes(model))

    def sweep(self, context: str) -> records.Sweep:
        stored = self._stored_build(self.subject.default_label)
        return replace(
            super().sweep(context),
            model_path=stored.model_path,
            precision=stored.precision,
            endpoint=self.subject.endpoint,
            server_variables=tuple(self.subject.lead.triton_server_environment),
        )

    def _usual_goal(self) -> ModelGoal:
        chooses_gpus = self.space.members[0].gpus_needed is not None
        if self.subject.endpoint in POOLING:
            return ModelGoal(((PER_GPU if chooses_gpus else THROUGHPUT, 1.0),))
        return super()._usual_goal()

    def _member(self, warn: Warn) -> Member:
        """Returns the variants of all the builds as one model's."""
        subject = self.subject
        settings = builds.settings_of(subject.builds, subject.inputs[subject.name].has_real_prompts, warn)
        settings = {label: subject.with_file_hashes(own) for label, own in settings.items()}
        if subject.lead.builds is None:
            return subject.engine.member(subject.name, subject.server(), settings[subject.default_label])
        overlays = builds.joined(subject.lead.builds.name, list(map(self._choice, subject.builds)), settings)
        members = {
            label: build.engine.member(subject.name, build.server, [one for one in overlays[1:] if one.is_for(label)])
            for label, build in subject.builds.items()
        }
        whole = dataclasses.replace(members[subject.default_label], overlays=tuple(overlays))

        def gpus_needed(variant: ModelVariant) -> int:
            own = members[self._build_of(whole, variant)]
            return own.gpus_needed(variant) if own.gpus_needed else 0

        return dataclasses.replace(
            whole,
            allows=lambda variant: members[self._build_of(whole, variant)].allows(variant),
            gpus_needed=gpus_needed if any(one.gpus_needed for one in members.values()) else None,
        )

    def _build_of(self, member: Member, variant: ModelVariant) -> str:
        return member.build_of(member.labels(variant)) or self.subject.default_label

    def _choice(self, label: str) -> Choice:
        change = Change(Target.BUILD, ("build",), msgspec.json.decode(msgspec.json.encode(self._stored_build(label))))
        return Choice(label, label, (change,), self.subject.build_hashes.get(label, ""))

    def _stored_build(self, label: str) -> StoredBuild:
        build, server = self.subject.builds[label], Secrets().hide_server(self._servers[label], os.environ)
        path = str(build.local_model or server.model_path)
        return StoredBuild(server.engine, server.command, path, build.precision, builds.own_variables(build))

    def _check_metrics(self) -> None:
        endpoint, goal = self.subject.endpoint, self.goal
        for tag in (*(tag for _, tag, _ in goal.terms()), *(limit.tag for _, limit in goal.limits())):
            if endpoint in POOLING and METRICS[tag].source == "token":
                raise InputError(f"{self.subject.lead.where}: {endpoint} has no tokens, so no '{tag}'. Remove it.")
            if endpoint != POOLING[0] and tag in (OUTPUT_COSINE, OUTPUT_ERROR):
                mend = "Use output_agreement, the share of answers that are as good as the default's."
                raise InputError(f"{self.subject.lead.where}: the answers of {endpoint} have no '{tag}'. {mend}")

    def _served_trial(self, variant: Variant, loads: tuple[Load, ...], hardware: Hardware) -> tuple[Trial, Bundle]:
        subject = self.subject
        models = subject.setups_of(self._build_of(self.space.members[0], variant.models[0]))
        return Trial(models, loads, subject.inputs_tree, self.server(variant)), subject.bundle

    def _stored_model(self, member: Member) -> records.Model:
        tree = self.subject.trees.get(member.name, "")
        return records.Model(member.name, tree, self.subject.engine.name, settings=member.settings, is_engine=True)

    def _configs(self, variant: Variant) -> tuple[list[str], list[dict[str, str]], object]:
        """The files that a value names decide its outputs too, so an edit has them checked again."""
        member = self.space.members[0]
        labels = dict(variant.models[0].settings)
        hashes = [
            files for one in member.overlays if one.path in labels and (files := one.choice(labels[one.path]).files)
        ]
        return [""], [{}], [_NO_CONFIG, hashes] if hashes else _NO_CONFIG
