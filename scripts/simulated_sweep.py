"""A whole sweep of a simulated model, from a config file's options to summary.json."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
import machine
from simulated_host import SimulatedHost, Unruly
from tritune.common import model_config
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import Outcome
from tritune.coordinator.checkpoint.contents import Contents, Journal
from tritune.coordinator.config.load import load
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.options.declaration import PROFILE
from tritune.coordinator.plan.subjects import subjects
from tritune.coordinator.report.analysis.answer import Analysis
from tritune.coordinator.report.analysis.gather import gather
from tritune.coordinator.report.analysis.result import Result
from tritune.coordinator.report.render.json import Tally, as_values
from tritune.coordinator.sweep import events
from tritune.coordinator.sweep.study import SubjectStudy


@dataclass
class Swept:
    log: machine.Log
    contents: Contents
    options: Options
    results: list[Result]
    loads: int  # Of the model, on all hosts.

    @property
    def summary(self) -> dict[str, Any]:
        """The first model's part of summary.json."""
        document = as_values([Analysis(self.results[0], self.options)], Tally())
        return document["models"][self.results[0].sweep.subject]

    @property
    def winning_config(self) -> ModelConfig:
        result = self.results[0]
        return model_config.parse(result.configs.of(result.rankings[0].featured.point.variant)[0].text)


def sweep(
    models: Unruly | list[Unruly],
    seed: int = 0,
    contents: Contents | None = None,
    surprises: tuple[tuple[float, events.Event], ...] = (),
    watch: Callable[[machine.Log], None] = lambda _: None,
    **given: Any,
) -> Swept:
    """With a list of models there is an agent for each, on which the model behaves like that."""
    each = models if isinstance(models, list) else [models]
    hosts = {f"agent-{number}": SimulatedHost(model, seed + 1000 * number) for number, model in enumerate(each)}
    journal = Journal(contents or Contents())
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_repository": f"{folder}/models", "profile_models": "m"} | given
        for name in ("m", "other"):
            harness.models.sleeper(config["model_repository"], name)
        Path(folder, "config.yaml").write_text(json.dumps(config))
        options = load(PROFILE, {"config_file": f"{folder}/config.yaml"}, print)
        studies = [SubjectStudy(subject, journal) for subject in subjects(options, print)]
        for study in studies:
            study.subject.hash_files()

    def answer(start: events.StartTrial, now: float) -> Outcome:
        trial, _ = next(one for one in studies if one.name == start.subject).trial(start, machine.HARDWARE)
        return hosts[start.slot].run(trial, now)

    log = machine.drive(studies, journal, answer, len(hosts), options.time_budget, surprises=surprises, watch=watch)
    results = [gather(journal.contents, study.sweep, options) for study in studies if study.is_planned]
    return Swept(log, journal.contents, options, results, sum(host.loads for host in hosts.values()))
