"""The load generators, in the order in which they are preferred."""

from typing import Any

from tritune.agent.load.client.openai import OpenAiClients
from tritune.agent.load.client.triton import TritonClients
from tritune.agent.load.generator import LoadGenerator
from tritune.agent.load.perf_analyzer.generator import PerfAnalyzer
from tritune.agent.load.work import Work

GENERATORS: tuple[type[LoadGenerator[Any]], ...] = (PerfAnalyzer, TritonClients, OpenAiClients)


def generators_for(work: Work) -> list[LoadGenerator[Any]]:
    kinds = [kind for kind in GENERATORS if kind.supports(work)]
    return [kind(work, is_alone=len(kinds) == 1) for kind in kinds]
