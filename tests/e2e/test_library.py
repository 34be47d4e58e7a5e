"""`tritune.profile`, called as a notebook calls it: in a program whose event loop is running."""

import re
import signal
import sys

from tests.support import simulated
from tests.support.models import sleeper
from tests.support.processes import Child

NOTEBOOK = """
import asyncio, json, os, pathlib, signal, sys, tritune

async def cell():
    before = dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    config = {"model_repository": pathlib.Path("models"), "profile_models": ["m"], "latency_budget": 5}
    try:
        results = tritune.profile(config, latency_budget=100, agent=sys.argv[1], skip_detailed_reports=True)
    except KeyboardInterrupt:
        print("The notebook lives, with", len(tritune.load().rows()), "readings.")
        return
    assert results.summary() == json.loads(pathlib.Path("results/summary.json").read_text())
    assert results.summary(latency_budget=20) != results.summary()
    assert before == (dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))

asyncio.run(cell())
"""
FORKING = """
import contextlib, io, multiprocessing, sys, grpc, tritune

def sweep(concurrency):
    config = {"model_repository": "models", "profile_models": "m", "run_config_search_disable": True, "confirm": 0}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        results = tritune.profile(
            config, concurrency=concurrency, agent=sys.argv[1], skip_summary_reports=True, skip_detailed_reports=True
        )
    assert "inferences/s" in printed.getvalue()
    return {row["concurrency"] for row in results.rows()}

own = grpc.insecure_channel(sys.argv[1])  # As a program that has spoken to its Triton.
assert 1 in sweep(1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert 2 in pool.apply(sweep, [2])
    try:
        pool.apply(tritune.profile, [{"model_repository": "models", "profile_models": "gone"}])
    except tritune.InputError as error:
        print("Refused:", error)
"""


def test_a_forked_worker_runs_a_sweep_after_its_parent_has(user):
    sleeper(user.models, kind="KIND_GPU")
    with simulated.fleet(user.folder, [{}]) as (agents, _):
        output = Child([sys.executable, "-c", FORKING, agents[0]], user.environment, user.folder).finish(seconds=90)
    assert "gone" in output.partition("Refused:")[2]


def test_a_sweep_is_interrupted_and_resumed_in_a_running_loop(user):
    sleeper(user.models, kind="KIND_GPU")
    with simulated.fleet(user.folder, [{"keeps_timings": True}]) as (agents, _):
        command = [sys.executable, "-c", NOTEBOOK, agents[0]]
        with Child(command, user.environment, user.folder) as first:
            first.wait_for_text("inferences/s", count=4)
            first.process.send_signal(signal.SIGINT)
            assert re.search(r"The notebook lives, with [1-9]\d* readings", first.finish())
        output = Child(command, user.environment, user.folder).finish()
    assert user.counts()[1] and user.best()["confirmed"] and "Deploy m_config_" in user.summary_pdf()[0]
    events = output.partition("\n\n")[0].splitlines()
    assert "\x1b" not in output and "\r" not in output and all(line[0] != " " for line in events)
    for text in (
        r"\[\d+/\d+, \d+ s left\]",
        "Best so far: .* against the default's",
        "m: Holding the winner under load",
    ):
        assert any(re.search(text, line) for line in events), text
