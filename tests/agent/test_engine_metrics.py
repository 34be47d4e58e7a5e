"""An engine's own metrics, from a scrape to what limits it."""

import pytest

from tritune.agent.servers import engine_metrics
from tritune.coordinator.engines.registry import ENGINES
from tritune.coordinator.report.analysis import engine_limits


def test_a_real_scrape_of_vllm_has_what_is_looked_for(shared):
    found = engine_metrics.parse((shared / "data/vllm-metrics.txt").read_text(), ENGINES["openai"].metrics)
    assert found == {"running": 0, "waiting": 0, "kv_use": 0, "queried": 74, "hit": 0, "preempted": 0}


def test_workers_add_up_but_for_their_shares():
    text = "".join(
        f'vllm:{name}{{engine="{n}"}} 0.{n}\n'
        for name in ("kv_cache_usage_perc", "num_requests_waiting")
        for n in (2, 5)
    )
    assert engine_metrics.parse(text, ENGINES["vllm"].metrics) == {"kv_use": 0.5, "waiting": pytest.approx(0.7)}


def test_only_the_measured_time_counts():
    uses = (1.0, 0.2, 0.4, 0.3, 1.0)
    scrapes = [
        (n, {"kv_use": use, "preempted": 90 + n, "drafted": 10 * n, "accepted": 4 * n}) for n, use in enumerate(uses)
    ]
    figures = engine_metrics.figures_of(scrapes, [(0.5, 3.5)], requests_per_s=10)
    assert figures == {"kv_cache_usage": 0.4, "preemptions": 0.1, "draft_acceptance_rate": 0.4}


@pytest.mark.parametrize(
    ("figures", "kinds"),
    [
        ({}, []),
        ({"kv_cache_usage": 0.97, "waiting_requests": 9, "running_requests": 4}, ["kv_cache"]),
        ({"kv_cache_usage": 0.6, "preemptions": 0.2}, ["kv_cache"]),
        ({"kv_cache_usage": 0.2, "waiting_requests": 9, "running_requests": 4}, ["queueing"]),
        (
            {"waiting_requests": 0.1, "running_requests": 4, "draft_acceptance_rate": 0.1},
            ["compute", "rejected_drafts"],
        ),
    ],
)
def test_the_metrics_say_what_limits_an_engine(figures, kinds):
    assert [one.kind for one in engine_limits.findings("m", figures)] == kinds
