"""From runs to a reading."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tritune.agent.host.gpu_meter import GpuMeter
from tritune.agent.host.neighbours import Neighbours
from tritune.agent.host.slot import Slot
from tritune.agent.load import runs
from tritune.agent.load.pacing import Capacity
from tritune.agent.load.timeline import Timeline
from tritune.agent.load.trend import Trend
from tritune.agent.load.triton.work import capacity_of
from tritune.agent.measure import pooling
from tritune.agent.servers import cpu_watch, telemetry
from tritune.agent.servers.telemetry import Telemetry
from tritune.common import model_config
from tritune.common.hardware import Gpu
from tritune.common.trial import Load


def run_of(batch_ms, batch=8, in_line=1):
    """One instance that runs full batches, with `in_line` of them in flight."""
    ends = np.cumsum([0] * in_line + batch_ms) / 1000
    timeline = Timeline(0.0, ends[-1], ends[:-in_line].repeat(batch), ends[in_line:].repeat(batch))
    served = {"m": Counter({"requests": timeline.requests, batch: len(batch_ms)})}
    return runs.Run(Trend.of(timeline, 1, holds_start=False), {"perf_latency_avg": 20.0}, timeline, served)


def pooled(some, clients):
    return pooling.pool(some, Load("m", 1, clients), Capacity(1, 8, False), as_reported=False)


def test_a_percentile_comes_from_all_the_requests_and_a_stalled_run_counts():
    calm, stalled = run_of([20] * 50), run_of([20] * 48 + [220] * 2)
    result = pooled([calm, stalled, calm], 8)
    assert result.metrics["perf_latency_p99"] == pytest.approx(220)
    assert result.metrics["perf_latency_p95"] == pytest.approx(20)
    assert result.metrics["perf_throughput"] == pytest.approx(1200 / 3.4)
    assert (result.requests, result.seconds) == (1200, pytest.approx(3.4))


def test_a_batch_and_those_that_queue_behind_it_are_one_sample():
    assert pooled([run_of([20] * 400)], 8).distributions[0].independent == pytest.approx(400)
    queued = pooled([run_of([20] * 200 + [220] + [20] * 199, in_line=4)], 32)
    assert queued.distributions[0].independent == pytest.approx(100, rel=0.01)
    assert (queued.batches, queued.stalls) == (400, 1)


@pytest.mark.parametrize(("stops_at_s", "pause_ms"), [(4.0, 0), (3.5, 500)])
def test_a_pause_under_a_request_rate_shows_though_its_requests_are_still_unanswered(stops_at_s, pause_ms):
    sent = np.arange(0, stops_at_s, 1 / 40)
    run = replace(run_of([20] * 200), timeline=Timeline(0.0, 4.0, sent, sent + 0.02))
    result = pooling.pool([run], Load("m", 1, request_rate=40), Capacity(1, 8, False), as_reported=False)
    assert result.pause_ms == pytest.approx(pause_ms, rel=0.1)


def test_an_instance_count_is_for_each_gpu():
    config = model_config.parse("instance_group { kind: KIND_GPU count: 2 } instance_group { kind: KIND_CPU }")
    assert capacity_of([config], 4).instances == 9


def test_an_error_in_sampling_ends_the_reading(tmp_path):
    def broken(_):
        raise OSError("the driver has gone")

    launcher = SimpleNamespace(slot=Slot(tmp_path), processes=tuple)
    nvml = SimpleNamespace(read=broken)
    watch = Telemetry(nvml, [GpuMeter(nvml, "GPU-a")], launcher, print)
    with pytest.raises(OSError, match="driver has gone"):
        asyncio.run(watch.during(asyncio.sleep(30), 0.1))


def test_a_sample_in_the_windows_of_two_models_counts_once(monkeypatch, tmp_path):
    watch = Telemetry(None, [], SimpleNamespace(slot=Slot(tmp_path), processes=tuple), print)
    for second, megabytes in enumerate([100, 200, 300, 400]):
        monkeypatch.setattr(telemetry, "time", SimpleNamespace(monotonic=lambda second=second: second))
        monkeypatch.setattr(telemetry, "_ram", lambda _, megabytes=megabytes: {"cpu_used_ram": megabytes})
        asyncio.run(watch.sample())
    (trace,) = watch.traces([(1, 3), (0, 2)])
    assert (trace.seconds, trace.values) == ((0, 1, 2, 3), (100, 200, 300, 400))


@pytest.mark.parametrize("server_pid", [20, 7], ids=["on the host", "in a container"])
def test_the_server_is_no_neighbour_of_its_own(server_pid):
    on_gpu = {10: 500.0}
    neighbours = Neighbours(SimpleNamespace(processes=lambda _: on_gpu), [Gpu("GPU-a")])
    on_gpu[20] = 900.0
    assert neighbours.find([SimpleNamespace(pid=server_pid)]) == ("process 10 on GPU-a, with 500 MB",)
    on_gpu[30] = on_gpu.pop(10)
    assert neighbours.find([SimpleNamespace(pid=server_pid)]) == ("process 30 on GPU-a, with 500 MB",)


@pytest.mark.parametrize(("busy_s", "share"), [(0.1, 0.2), (7.8, 0.025)])
def test_stolen_time_is_a_share_of_one_core_or_of_all_that_work(monkeypatch, tmp_path, busy_s, share):
    watch = cpu_watch.CpuWatch(Slot(tmp_path, cores=(0,)), list)
    for second in (0, 1):
        core = SimpleNamespace(user=second * busy_s, nice=0, system=0, steal=50 + second * 0.2)
        monkeypatch.setattr(cpu_watch.psutil, "cpu_times", lambda percpu, core=core: [core])
        monkeypatch.setattr(cpu_watch, "time", SimpleNamespace(monotonic=lambda second=second: second))
        interval = watch.sample()
    assert interval.stolen == pytest.approx(share)
