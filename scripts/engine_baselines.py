"""Other ways to choose an engine's next config, which the engine sampler's own model has to beat."""

import math
import random
from collections.abc import Callable, Sequence

from tritune.common.points import Variant
from tritune.coordinator.config.options import Options
from tritune.coordinator.search.engine_model.starts import Start
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.samplers.bayes import BayesSampler
from tritune.coordinator.search.samplers.engine import EngineSampler
from tritune.coordinator.search.samplers.sampler import Sampler

_TRIES, _RANDOM_STARTS = 50, 4
_PENALTY = 2  # Off the score, for each share of a limit by which it is broken.


class AtRandom:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.member = problem, problem.space.members[0]

    def choose(self, starts: dict[Variant, Start], busy: Sequence[Variant]) -> Variant | None:
        chance = random.Random(f"{self.problem.goal} {len(starts)}")
        drawn = ({one.path: chance.choice(one.labels) for one in self.member.overlays} for _ in range(_TRIES))
        return next(filter(None, (self.untried(labels, starts) for labels in drawn)), None)

    def untried(self, labels: dict[str, str], starts: dict[Variant, Start]) -> Variant | None:
        space = self.problem.space
        variant = Variant((self.member.overlay(self.member.default, labels),))
        return variant if variant not in starts and space.points(variant, [space.entries[0].loads[:1]]) else None


class ByOptunasGaussianProcess(AtRandom):
    """It learns each config's best score. One that fails counts as the worst. It needs PyTorch."""

    def choose(self, starts: dict[Variant, Start], busy: Sequence[Variant]) -> Variant | None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        settings, kinds = self.member.overlays, optuna.distributions
        ranges = {
            one.path: kinds.IntDistribution(0, len(one.labels) - 1)
            if one.is_ordered
            else kinds.CategoricalDistribution(range(len(one.labels)))
            for one in settings
        }
        merits = {
            variant: max(map(self.problem.merit, one.working.values()), default=None) for variant, one in starts.items()
        }
        scores = {variant: merit.score + _PENALTY * merit.slack for variant, merit in merits.items() if merit}
        worst = min(filter(math.isfinite, scores.values()), default=0.0) - 0.1
        sampler = optuna.samplers.GPSampler(seed=len(starts), n_startup_trials=_RANDOM_STARTS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for variant in starts:
            labels = self.member.labels(variant.models[0])
            if all(labels[one.path] in one.labels for one in settings):
                places = {one.path: one.labels.index(labels[one.path]) for one in settings}
                study.add_trial(
                    optuna.trial.create_trial(params=places, distributions=ranges, value=scores.get(variant, worst))
                )
        places = study.ask(ranges).params
        chosen = self.untried({one.path: one.labels[places[one.path]] for one in settings}, starts)
        return chosen or super().choose(starts, busy)


def _choosing(chooser: type[AtRandom]) -> Callable[[Problem, Options], Sampler]:
    """Each config gets its best load from the same finder, so that only the choice of configs differs."""

    def sampler(problem: Problem, options: Options) -> Sampler:
        own = EngineSampler(problem, options.max_starts)
        own.next_start = chooser(problem)
        return own

    return sampler


BASELINES: dict[str, Callable[[Problem, Options], Sampler]] = {
    "random": _choosing(AtRandom),
    "optuna-gp": _choosing(ByOptunasGaussianProcess),
    "guided": lambda problem, _: BayesSampler(problem),
}
