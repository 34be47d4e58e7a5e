"""A whole `tritune pack` of simulated models, from a config file's options to packing.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
import machine
from simulated_gpu import Model, SimulatedGpu
from tritune.common.hardware import Gpu, Hardware
from tritune.common.outcome import Outcome
from tritune.coordinator.checkpoint.contents import Contents, Journal
from tritune.coordinator.config.load import load
from tritune.coordinator.config.options.declaration import PROFILE
from tritune.coordinator.plan.packing import question_of
from tritune.coordinator.report.analysis.packing import PackingAnalysis
from tritune.coordinator.report.render.packing_json import packing_values
from tritune.coordinator.sweep import events
from tritune.coordinator.sweep.packer import Packer
from tritune.coordinator.sweep.packing_record import record_of
from tritune.coordinator.sweep.study import SubjectStudy

MEMORY_MB = 24_000
GPU = Hardware((Gpu("GPU-0", "L4", MEMORY_MB),), cpu="simulated", cores=8)


@dataclass
class Packed:
    packer: Packer
    plan: dict[str, Any]  # As packing.json has it.
    started: list[events.StartTrial]


def write_config(folder: Path, sections: Mapping[str, Any], **given: Any) -> Path:
    for name in sections:
        harness.models.sleeper(folder / "models", name, kind="KIND_GPU")
    config = {"model_repository": folder / "models", "profile_models": sections} | given
    (path := folder / "config.yaml").write_text(json.dumps(config, default=str))
    return path


def pack(
    config: Path, hosts: Mapping[Hardware, Mapping[str, Model]], contents: Contents | None = None, seed: int = 0
) -> Packed:
    """There is an agent for each of the `hosts`, on which the models behave as is given."""
    options, journal = load(PROFILE, {"config_file": str(config)}, print), Journal(contents or Contents())
    question = question_of(options, print)
    for subject in question.subjects.values():
        subject.hash_files()
    slots = {f"agent-{number}": hardware for number, hardware in enumerate(hosts)}
    gpus = {name: SimulatedGpu(hosts[one], one.gpus[0].memory_mb, seed) for name, one in slots.items()}

    def answer(study: SubjectStudy, start: events.StartTrial, now: float) -> Outcome:
        return gpus[start.slot].run(study.trial(start, slots[start.slot])[0], now)

    logs = machine.drive_rounds(packer := Packer(question, journal, lambda _: None), answer, slots, options.time_budget)
    analysis = PackingAnalysis(record_of(packer), journal.contents, options)
    return Packed(packer, packing_values(analysis, set()), [start for log in logs for _, start in log.started])
