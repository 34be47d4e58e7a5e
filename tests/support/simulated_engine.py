"""Whole sweeps of a language-model server whose figures are worked out, and whose flags make it misbehave."""

import argparse
import json
import math
import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

import machine
from simulated_sweep import Swept
from tritune.agent.measure.triton.outputs import generated_text
from tritune.common import outcome
from tritune.common.answers import Answer, Answers
from tritune.common.outcome import Cause, Conditions, Failure, LoadResult, LongestPrompt, Outcome
from tritune.coordinator.checkpoint.contents import Contents, Journal
from tritune.coordinator.config.load import load
from tritune.coordinator.plan.subjects import subjects
from tritune.coordinator.report.analysis.gather import gather
from tritune.coordinator.sweep.study import SubjectStudy

START_S, QUESTIONS = 3.0, 16
FLAGS = argparse.ArgumentParser()
FLAGS.add_argument("--slots", type=int, default=4)
FLAGS.add_argument("--speed", type=float, default=1.0)
FLAGS.add_argument("--context", type=int, default=10**6, help="Longer prompts are cut in silence.")
FLAGS.add_argument("--cap", type=int, default=10**6, help="Answers stop here.")
FLAGS.add_argument("--precision", default="full", help="`garbage` is twice as fast, and gives other answers.")


@dataclass
class Engine:
    most_slots: int = 10**6  # More do not fit the memory.
    tokens_per_word: float = 1.0
    sheds: bool = False  # It aborts what it cannot serve, and builds no queue.
    hurries_above: float = math.inf  # At a higher request rate, its answers stop at a sixth.
    client_streams: int = 10**6  # With more, the load generator is the limit.
    dies_at: frozenset = frozenset()  # The numbers of some trials.
    seed: int = 0
    starts: list = field(default_factory=list)
    _running: dict = field(default_factory=dict)
    _trials: int = 0

    def run(self, slot, trial):
        command, load_s = trial.server.command, 0.0
        if self._running.get(slot, [None])[0] != command or trial.fresh:
            self.starts.append(command)
            self._running[slot], load_s = (command, len(self.starts)), START_S
        self._trials += 1
        result = self._serve(FLAGS.parse_known_args(command[1:])[0], trial, str(self._running[slot][1]))
        if result.failure and result.failure.kind != outcome.MODEL_ERROR:
            del self._running[slot]
        return replace(result, seconds=result.seconds + load_s, load_s=load_s, ended_server=slot not in self._running)

    def ceiling(self, given, prompt, tokens):
        return given.slots / self._request_s(given, prompt, tokens)

    def _request_s(self, given, prompt, tokens):
        speed = given.speed * (2 if given.precision == "garbage" else 1)
        return (0.02 + 1e-4 * min(prompt, given.context) + 0.005 * min(tokens, given.cap)) / speed

    def _serve(self, given, trial, server_id):
        if given.slots > self.most_slots:
            return Outcome(Failure(outcome.OUT_OF_MEMORY, "It ran out of memory.", whole_variant=True))
        if self._trials in self.dies_at:
            return Outcome(Failure(outcome.CRASHED, "It died.", cause=Cause.DIED), seconds=1)
        if trial.outputs:
            return Outcome(answers=(self._answers(given, trial.outputs[0]),), seconds=2)
        return self._measure(given, trial, server_id) if trial.loads else Outcome()

    def _answers(self, given, wanted):
        def answers(numbers):
            spoilt = given.precision == "garbage"
            return tuple(Answer(n, (generated_text(f"{n} {spoilt}".encode()),)) for n in numbers if n < QUESTIONS)

        again = answers(wanted.alone[:4]) if wanted.again_s else ()
        return Answers(wanted.model, answers(wanted.alone), again, answers(wanted.together), QUESTIONS, 0.1, QUESTIONS)

    def _measure(self, given, trial, server_id):
        (load,), seconds = trial.loads, trial.hold_s or 3.0
        words, asked = load.prompts.input_length, load.prompts.output_length
        if load.arrivals and load.arrivals.rate > self.hurries_above:
            given.cap = asked // 6
        prompt, tokens = round(words * self.tokens_per_word), min(asked, given.cap)
        noise = random.Random(f"{self.seed} {self._trials}").gauss(1, 0.003)
        request_s, most = self._request_s(given, prompt, asked) * noise, self.ceiling(given, prompt, asked) / noise
        offered = load.arrivals.rate if load.arrivals else load.concurrency / request_s
        rate = min(offered, most)
        errors = round((offered - rate) * seconds) if self.sheds else 0
        if errors > max(2, 0.1 * offered * seconds):
            return Outcome(Failure(outcome.MODEL_ERROR, "It gave the answer up."), seconds=seconds)
        wait_ms = 0.0 if self.sheds else 1000 * request_s * (offered / rate - 1)
        figures = {"perf_throughput": rate, "output_token_throughput": rate * tokens}
        figures |= {f"perf_latency_{name}": 1000 * request_s + wait_ms for name in ("avg", "p50", "p90", "p99")}
        figures |= {"time_to_first_token_avg": 20 + wait_ms, "inter_token_latency_avg": 1000 * request_s / tokens}
        figures |= {"input_sequence_length": min(prompt, given.context), "output_sequence_length": tokens}
        count, is_open = max(3, round(rate * seconds)), bool(load.arrivals)
        result = LoadResult(
            load.model,
            figures,
            requests=count,
            overloaded=is_open and offered > most and not self.sheds,
            seconds=seconds,
            attempts=count + errors,
            errors=errors,
            asked_tokens=asked,
            prompt_words=words,
            longest_prompt=LongestPrompt(words, min(prompt, given.context)),
            longest_answer=tokens,
            completed_rate=rate if is_open else 0.0,
            first_token_delay_ms=500.0 if offered * request_s > self.client_streams + 0.5 else 0.0,
        )
        return Outcome(loads=(result,), conditions=Conditions(20.0, server_id=server_id), seconds=seconds)


def sweep(engine, *flags, tune=None, agents=1, contents=None, **given):
    section = {"engine": "command", "command": ["serve", "--port", "{port}", *flags]}
    section |= {"tune": {f"flag:{name}": values for name, values in tune.items()}} if tune else {}
    journal = Journal(contents or Contents())
    with tempfile.TemporaryDirectory() as folder:
        config = {"profile_models": {"m": section}, "input_length": 1000, "output_length": 64} | given
        Path(folder, "config.yaml").write_text(json.dumps(config))
        options = load("profile", {"config_file": f"{folder}/config.yaml"}, print)
        (subject,) = subjects(options, print)
        subject.hash_files()
    study = SubjectStudy(subject, journal)

    def answer(start, now):
        return engine.run(start.slot, study.trial(start, machine.HARDWARE)[0])

    log = machine.drive([study], journal, answer, agents, options.time_budget)
    results = [gather(journal.contents, study.sweep, options)]
    return Swept(log, journal.contents, options, results, len(engine.starts))
