"""Hosts that are not there: agents that speak the real gRPC but work their figures out, and checkpoints of such."""

import asyncio
import contextlib
import json
import random
import sys
import time
from pathlib import Path

import grpc
import numpy as np
from msgspec.structs import replace

from tests.support.processes import Child
from tritune.common import model_config, wire
from tritune.common.about import PROTOCOL
from tritune.common.hardware import Gpu, Hardware
from tritune.common.histogram import Histogram
from tritune.common.outcome import (
    Conditions,
    Distribution,
    Evidence,
    GpuReading,
    LoadResult,
    Outcome,
    Sample,
    Stage,
    Trace,
)
from tritune.common.points import Demand, Variant
from tritune.common.trial import Load, Trial
from tritune.coordinator.checkpoint import records
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.engines.triton.configs import model_variant_of, swept_fields
from tritune.coordinator.ranking.goal import Goal, ModelGoal
from tritune.proto import agent_pb2 as pb
from tritune.proto import agent_pb2_grpc


def hardware_of(gpus=1, gpu="Sim A", triton="2.51.0", **_):
    boards = tuple(Gpu(f"GPU-{index:08}-0000-0000-0000-000000000000", gpu, 16000) for index in range(gpus))
    return Hardware(boards, "Simulated CPU", 8, triton, "2.51.0")


def work_out(config, load, hardware, slowdown=1.0, watts=200.0):
    """A batch takes 6 ms and 0.5 for each item on its own, and 8 ms and 1 for each item on the one device."""
    instances, clients = model_config.instance_count(config), load.concurrency
    batch = max(1.0, min(model_config.batch_limit(config), clients / (instances + 0.7)))
    own, device = slowdown * (6 + 0.5 * batch), slowdown * (8 + batch)
    throughput = 1000 * min(min(instances, clients) * batch / (own + device), batch / device)
    mean, compute = 1000 * clients / throughput, own + device
    metrics = {
        "perf_throughput": throughput,
        "perf_server_queue": max(0.0, mean - compute),
        "perf_client_send_recv": 0.01,
    }
    metrics |= {
        f"perf_latency_{name}": mean * k
        for name, k in (("avg", 1), ("p50", 1), ("p90", 1.05), ("p95", 1.08), ("p99", 1.12))
    }
    metrics |= {
        f"perf_server_compute_{name}": ms for name, ms in (("input", 0.05), ("infer", compute - 0.1), ("output", 0.05))
    }
    memory = 900 + instances * (400 + 5 * config.max_batch_size)
    readings = {
        "gpu_used_memory": memory,
        "gpu_utilization": min(100, throughput / batch * device / 10),
        "gpu_power_usage": watts,
    }
    seconds = tuple(0.2 * step for step in range(12))
    traces = tuple(
        Trace(gpu.uuid, tag, seconds, (value,) * 12) for gpu in hardware.gpus for tag, value in readings.items()
    )
    return Outcome(
        loads=(
            LoadResult(
                load.model, metrics | {"perf_client_response_wait": mean}, 500, seconds=500 / metrics["perf_throughput"]
            ),
        ),
        gpus=tuple(
            GpuReading(gpu.uuid, readings | {"gpu_free_memory": 16000 - memory, "gpu_total_memory": 16000})
            for gpu in hardware.gpus
        ),
        host={"cpu_used_ram": 300.0 * instances, "cpu_available_ram": 30000.0},
        stages=(
            Stage(load.model, 500, metrics["perf_server_queue"], 0.05, compute - 0.1, 0.05, 1.0, {round(batch): 50}),
        ),
        placement={load.model: f"{instances}:{'GPU' if hardware.gpus else 'CPU'}"},
        seconds=2.0,
        evidence=Evidence((f"perf_analyzer -m {load.model} --concurrency-range={clients}",), traces, 2.4),
    )


def with_timings(result, seconds, slowdown=1.0):
    """As a current agent gives it. Without this, an outcome is one of 0.1.0."""
    (load,), (stage,) = result.loads, result.stages
    requests = round(seconds * load.metrics["perf_throughput"])
    latencies = np.linspace(0.88, 1.12, requests) * load.metrics["perf_latency_avg"]
    timings = Distribution("perf_latency", Histogram.of(latencies).encode(), batches := requests / stage.mean_batch)
    load = replace(load, requests=requests, attempts=requests, seconds=seconds, batches=batches)
    load = replace(load, distributions=(timings,), stalled_above_ms=2 * latencies[-1].item())
    return replace(result, loads=(load,), conditions=Conditions(15.5 * slowdown))


def write_checkpoint(
    folder, variants=4, loads=6, model="m", hosts=({},), noise=0.0, seed=0, bend=lambda outcome, *_: outcome
):
    """The first variant is the default. `bend` may change each outcome, given the variant's number and the load."""
    chance, base = random.Random(seed), model_config.parse('backend: "python" max_batch_size: 8')
    sweep = records.Sweep(
        "scope", "context", model, (records.Model(model, "", "python"),), (model,), Goal((ModelGoal(),))
    )
    checkpoint = Checkpoint(Path(folder), print)
    checkpoint.save([sweep, *(records.HardwareClass(h := hardware_of(**host), h.short_name) for host in hosts)])
    for number in range(variants):
        changes = (
            f"max_batch_size: {4 + 4 * (number // 4)} instance_group {{ count: {1 + number % 4} }} dynamic_batching "
            f"{{}}"
        )
        config = model_config.parse(f'backend: "python" {changes}') if number else base
        variant, name = (
            Variant((model_variant_of(config, str(number), not number),)),
            f"{model}_config_{number - 1 if number else 'default'}",
        )
        named = records.NamedVariant(
            name, model, name, variant, (name,), (model_config.render(config),), (swept_fields(base, config),)
        )
        new = [named]
        for host in hosts:
            hardware = hardware_of(**host)
            for clients in (2**step if loads <= 10 else step + 1 for step in range(loads)):
                slowdown = host.get("slowdown", 1) * chance.gauss(1, noise)
                result = bend(
                    work_out(config, Load(model, 1, clients), hardware, slowdown, host.get("watts", 200)),
                    number,
                    clients,
                )
                fields = (
                    name,
                    (Demand(1, clients),),
                    0,
                    hardware.class_id,
                    "simulated",
                    time.time(),
                    replace(result, evidence=None),
                )
                evidence = records.pack(result.evidence) if result.evidence else b""
                new.append(
                    records.Measurement(f"{number}-{clients}-{hardware.class_id}", "scope", "search", *fields, evidence)
                )
        checkpoint.save(new)
    checkpoint.close()
    return Path(folder)


class _Agent:
    def __init__(self, name, host, point_s, journal):
        self.name, self.host, self.point_s, self.journal = name, host, point_s, journal
        self.hardware = hardware_of(**host)
        self.slots = [pb.Slot(hardware=wire.to_wire(self.hardware, pb.Hardware))]
        self.count = 0

    async def Describe(self, request, context):
        protocol = self.host.get("protocol", PROTOCOL)
        return pb.Description(protocol=protocol, version="9.9", name=self.name, instance=self.name, slots=self.slots)

    async def Lease(self, pings, context):
        async for _ in pings:
            yield pb.Pong()

    async def Prepare(self, request, context):
        return pb.Prepared(slots=self.slots)

    async def Offer(self, request, context):
        return pb.Wanted()

    async def Upload(self, chunks, context):
        return pb.Uploaded()

    async def Measure(self, request, context):
        started, trial = time.time(), wire.from_wire(request.trial, Trial)
        if not trial.loads:
            yield wire.event_to_wire(Outcome(configs={model.name: model.config for model in trial.models}))
            return
        if trial.loads[0].concurrency == self.host.get("dies_at"):
            print(json.dumps([started, started, "died"]), file=self.journal, flush=True)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the host went down")
        self.count += 1
        slowdown = self.host.get("slowdown", 1) if self.count > self.host.get("slow_after", 0) else 1
        result = work_out(
            model_config.parse(trial.models[0].config),
            trial.loads[0],
            self.hardware,
            slowdown,
            self.host.get("watts", 200),
        )
        if self.host.get("keeps_timings"):
            result = with_timings(result, trial.hold_s or 2.4, slowdown)
        sample = wire.event_to_wire(Sample(result.gpus, result.host))
        while (left := started + self.point_s - time.time()) > 0:
            yield sample
            await asyncio.sleep(min(0.2, left))
        print(json.dumps([started, time.time(), self.name]), file=self.journal, flush=True)
        yield wire.event_to_wire(result)


async def _serve(folder):
    orders, servers, addresses = json.loads((folder / "fleet.json").read_text()), [], []
    with (folder / "journal.jsonl").open("w") as journal:
        for index, host in enumerate(orders["hosts"]):
            servers.append(grpc.aio.server(options=wire.GRPC_OPTIONS))
            agent_pb2_grpc.add_AgentServicer_to_server(
                _Agent(f"sim-{index}", host, orders["point_s"], journal), servers[-1]
            )
            addresses.append(f"127.0.0.1:{servers[-1].add_insecure_port('127.0.0.1:0')}")
            await servers[-1].start()
        print("serving", *addresses, "now", flush=True)
        await asyncio.Future()


@contextlib.contextmanager
def fleet(folder, hosts, point_s=0.05):
    """Yields the addresses, and a function that gives the start, end and agent of each point so far."""
    (folder / "fleet.json").write_text(json.dumps({"hosts": hosts, "point_s": point_s}))
    with Child([sys.executable, "-m", "tests.support.simulated", folder], folder=Path(__file__).parents[2]) as child:
        child.wait_for_text(" now")
        addresses = child.output().split("serving")[1].split()[: len(hosts)]
        yield addresses, lambda: [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1])))
