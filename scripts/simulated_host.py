"""An agent whose Triton and model are simulated, request by request. It sums up its runs with the real agent's code."""

import bisect
import heapq
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tritune.agent.load import pacing, runs, schedule
from tritune.agent.load.replayed import Replayed
from tritune.agent.load.timeline import Timeline
from tritune.agent.load.trend import Trend, part_of
from tritune.agent.load.triton.work import capacity_of
from tritune.agent.measure import pooling
from tritune.common import model_config
from tritune.common.answers import Answer, Answers, OutputRequest, OutputTensor
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import CRASHED, TIMEOUT, Cause, Conditions, Failure, Outcome, RowsSent, Slice
from tritune.common.row_order import row_order
from tritune.common.trial import Purpose, Trial

ROUND_TRIP_S = 0.0004
_CHECK_S = 0.2


def echoes(wanted: OutputRequest) -> Answers:
    """Every variant answers each request with that request's number."""

    def answers(numbers: Sequence[int]) -> tuple[Answer, ...]:
        return tuple(Answer(number, (OutputTensor("OUT", (1,), str(number), is_exact=True),)) for number in numbers)

    alone = answers(wanted.alone[:8])
    again = alone if wanted.again_s else ()
    return Answers(wanted.model, alone, again, answers(wanted.together), 8, 0.015, len(wanted.together))


class Crash(Exception):
    pass


@dataclass(frozen=True)
class Unruly:
    """Timed as the sleeping test model is. Each fault is off unless it is given."""

    own_ms: float = 6.0
    own_ms_per_item: float = 0.5
    device_ms: float = 8.0
    device_ms_per_item: float = 1.0
    load_s: float = 2.0
    jitter: float = 0.02  # Of each batch.
    load_scatter: float = 0.005  # Of each load of the model.
    stall_share: float = 0.0
    stall_ms: float = 0.0
    stalls_above: int = 0  # Only a batch of more items than this can stall.
    stalls_on_device: bool = False  # And so holds up every instance.
    crash_above: float = math.inf
    crash_during: tuple[float, float] = (0.0, 0.0)
    hang_after: float = math.inf  # Requests since its load.
    fail_every: int = 0
    slow_during: tuple[float, float] = (0.0, 0.0)
    slowdown: float = 3.0
    row_ms: tuple[float, ...] = ()  # What each input row costs besides.
    skips_queue: float = 0.0  # The share of an open loop's requests that are answered at once, as by a cache.
    ageing: float = 0.0  # The share by which it slows for each second since its load.


class SimulatedHost:
    def __init__(self, model: Unruly, seed: int) -> None:
        self.model, self._chance = model, random.Random(seed)
        self._loaded, self._loaded_at, self._speed, self._served = "", 0.0, 1.0, 0
        self.loads = 0

    def run(self, trial: Trial, now: float) -> Outcome:
        text, load_s = trial.models[0].config, 0.0
        if trial.fresh or text != self._loaded:
            load_s, self.loads = self.model.load_s, self.loads + 1
            self._loaded, self._loaded_at, self._served = text, now + load_s, 0
            self._speed = self._chance.lognormvariate(0, self.model.load_scatter)
        result = self._run_loaded(trial, now + load_s)
        return replace(result, seconds=result.seconds + load_s, load_s=load_s)

    def _run_loaded(self, trial: Trial, now: float) -> Outcome:
        text, started = trial.models[0].config, now
        if not trial.loads:
            return Outcome(configs={one.name: one.config for one in trial.models})
        if trial.outputs:
            return Outcome(answers=tuple(map(echoes, trial.outputs)), seconds=now - started + _CHECK_S)
        try:
            measure = self._measure_open_loop if trial.loads[0].arrivals else self._measure
            result, now = measure(trial, model_config.parse(text), now)
        except Crash:
            self._loaded = ""
            return Outcome(Failure(CRASHED, "The stub died.", cause=Cause.DIED), seconds=now - started + 2)
        self._served += result.loads[0].requests
        if self._served > self.model.hang_after:
            self._loaded = ""
            return Outcome(Failure(TIMEOUT, "The model hangs.", cause=Cause.HUNG), seconds=now - started + 60)
        return replace(result, seconds=now - started)

    def long_run(self, config: ModelConfig, clients: int, seconds: float) -> tuple[float, float]:
        """The true throughput and p99: over many loads of the model, on the host at its best."""
        self._speed, self._loaded_at, self.model = 1.0, 0.0, Unruly(**vars(self.model) | {"slow_during": (0, 0)})
        timeline = self._serve(config, clients, 0.0, seconds, 1)[0].between(2.0, seconds)
        return timeline.requests / timeline.seconds, float(np.quantile(timeline.latencies_ms, 0.99))

    def poisson_p99(self, config: ModelConfig, rate: float, seconds: float) -> float:
        """The true p99 under plain Poisson arrivals."""
        self._speed, self._loaded_at = 1.0, 0.0
        due = np.random.default_rng(self._chance.randrange(2**32)).exponential(1 / rate, round(rate * seconds)).cumsum()
        return float(np.quantile(self._answer(config, due)[0] - due, 0.99)) * 1000

    def _measure_open_loop(self, trial: Trial, config: ModelConfig, now: float) -> tuple[Outcome, float]:
        load, arrivals = trial.loads[0], trial.loads[0].arrivals
        lone_s = self._batch_s(1, now, 0.0, False) + self._batch_s(1, now, 0.0, True) + ROUND_TRIP_S
        lone_s += config.dynamic_batching.max_queue_delay_microseconds / 1e6
        lead_in_s, seconds = pacing.open_loop_span(arrivals.rate, lone_s, trial.purpose is Purpose.REPEAT)
        taken = []
        while not taken or (sum(run.seconds for run in taken) < trial.hold_s and taken[-1].replayed.served_share == 1):
            if arrivals.times_s:
                plan = schedule.from_log(arrivals, 1.5, pacing.lead_in_for(lone_s))
            else:
                plan = schedule.at_rate(arrivals, max(seconds, trial.hold_s), lead_in_s, (trial.draw, len(taken), 0))
            answered, counts = self._answer(config, now + plan.due_s)
            replayed = Replayed(plan, Timeline(now, answered.max(), now + plan.due_s, answered))
            counters = ({load.model: Counter()}, {load.model: counts})
            taken.append(runs.of_replay(replayed, load, *counters, {load.model}))
            now += min(math.ceil(answered.max() - now), plan.ends_s + 6) + 0.15
        result = pooling.pool(taken, load, capacity_of([config], 0))
        stages, placement = pooling.stages_of(taken), {load.model: model_config.placement(config, 0)}
        conditions = Conditions(1000 * lone_s, server_id=f"{id(self)} {self._loaded_at}")
        loads = (replace(result, attempts=result.requests),)
        return Outcome(None, loads, stages=stages, placement=placement, conditions=conditions), now

    def _answer(self, config: ModelConfig, due: np.ndarray) -> tuple[np.ndarray, Counter]:
        """An open loop. Returns when each request is answered, and Triton's counters."""
        answered = due + ROUND_TRIP_S
        queued = np.diff(np.floor(np.arange(len(due) + 1) * self.model.skips_queue)) == 0
        answered[queued], counts = self._answer_in_turn(config, due[queued])
        return answered, counts

    def _answer_in_turn(self, config: ModelConfig, due: np.ndarray) -> tuple[np.ndarray, Counter]:
        model, limit, counts = self.model, model_config.batch_limit(config), Counter()
        delay_s = config.dynamic_batching.max_queue_delay_microseconds / 1e6 * (limit > 1)
        free, device_free, first = [0.0] * model_config.instance_count(config), 0.0, 0
        answered, times = np.empty(len(due)), due.tolist()
        while first < len(times):
            is_full_at = times[first + limit - 1] if first + limit <= len(times) else math.inf
            begin = max(heapq.heappop(free), min(times[first] + delay_s, is_full_at))
            items = min(limit, bisect.bisect_right(times, begin) - first)
            if items > model.crash_above:
                raise Crash
            end = begin + self._batch_s(items, begin, 0.0, on_device=False)
            if device_s := self._batch_s(items, begin, 0.0, on_device=True):
                end = device_free = max(end, device_free) + device_s
            end += self._stall_s(items)
            answered[first : first + items] = end + ROUND_TRIP_S
            waited_s = items * begin - sum(times[first : first + items])
            counts.update({items: 1, "requests": items, "queue": round(1e9 * waited_s)})
            counts.update({"compute_infer": round(1e9 * items * (end - begin)), "busy": round(1e9 * (end - begin))})
            heapq.heappush(free, end)
            first += items
        return answered, counts

    def _measure(self, trial: Trial, config: ModelConfig, now: float) -> tuple[Outcome, float]:
        load, capacity, model = trial.loads[0], capacity_of([config], 0), self.model
        latency_s = float(np.median(self._serve(config, load.concurrency, now, 2.0, 0)[0].latencies_ms)) / 1000
        span = pacing.span_for(latency_s, load, capacity, trial.purpose is Purpose.REPEAT)
        span /= 2 if trial.purpose is Purpose.CONTROL else 1
        start_s = capacity.start_s(load, latency_s)
        seconds = start_s + (trial.hold_s + 0.1 if trial.hold_s else span)
        window_s = seconds / 3
        while True:  # As perf_analyzer does, it goes on until three windows running hold an answer.
            state = self._chance.getstate()
            timeline, sizes = self._serve(config, load.concurrency, now, seconds, trial.draw)
            timeline = timeline.between(now, now + seconds)
            parts = timeline.parts(round(timeline.seconds / window_s))[-3:]
            if all(part.requests for part in parts):
                break
            self._chance.setstate(state)
            seconds, window_s = seconds + window_s, window_s * (3 if seconds > 20 * window_s else 1)
        trend = Trend(tuple(part_of(part, 1) for part in parts), holds_start=True)
        run = runs.Run(trend, {"perf_latency_avg": 1.0}, timeline, {load.model: sizes}).without_start(start_s)
        result = pooling.pool([run], load, capacity)
        errors = int(result.requests / model.fail_every + self._chance.random()) if model.fail_every else 0
        slices = (
            Slice(one.ended - self._loaded_at, one.seconds, one.requests, one.latencies_ms.mean().item(), median)
            for one in (pooling.slices_of(run.timeline, load) if trial.hold_s else ())
            for median in [np.median(one.latencies_ms).item()]
        )
        result = replace(
            result,
            attempts=result.requests + errors,
            errors=errors,
            error_message="the feature store timed out" * bool(errors),
            slices=tuple(slices),
            file_rows=len(model.row_ms),
            rows_sent=(RowsSent(trial.draw, 0, result.requests),) * bool(model.row_ms),
        )
        now += seconds + 0.15
        fills = trial.fill_batch and capacity.batch_limit > 1
        if fills and capacity.batch_limit > model.crash_above:
            raise Crash
        lone_ms = min(self._batch_s(1, now, 0.0, False) + self._batch_s(1, now, 0.0, True) for _ in range(4)) * 1000
        lone_ms += config.dynamic_batching.max_queue_delay_microseconds / 1000 * (capacity.batch_limit > 1)
        stages, placement = pooling.stages_of([run]), {load.model: model_config.placement(config, 0)}
        conditions = Conditions(lone_ms + 1000 * ROUND_TRIP_S, server_id=f"{id(self)} {self._loaded_at}")
        outcome = Outcome(None, (result,), stages=stages, placement=placement, conditions=conditions)
        return replace(outcome, took_full_batch=fills), now

    def _serve(self, config: ModelConfig, clients: int, start: float, seconds: float, draw: int) -> tuple:
        """A closed loop. Requests wait in groups that were sent together."""
        model, limit = self.model, model_config.batch_limit(config)
        delay_s = config.dynamic_batching.max_queue_delay_microseconds / 1e6 * (limit > 1)
        free, device_free = [start] * model_config.instance_count(config), start
        waiting, groups, sizes, row = [(start, 1), (start + 1e-4, clients - 1)][: min(2, clients)], [], Counter(), 0
        if delay_s and clients > 1:  # One starts late, as the agent never measures clients in step.
            waiting = [(start, clients - 1), (start + delay_s + 0.002, 1)]
        rows = 1_000_000 if seconds > 100 else max(256, min(20_000, 250_000 // clients))  # As the agent samples them.
        costs = np.array(model.row_ms)[row_order(len(model.row_ms), draw, 0, rows)] if model.row_ms else None
        while (begin := max(heapq.heappop(free), waiting[0][0])) < start + seconds:
            if sum(count for sent, count in waiting if sent <= begin) < limit:
                begin = max(begin, waiting[0][0] + delay_s)
            batch, items = [], 0
            while waiting and waiting[0][0] <= begin and items < limit:
                sent, count = heapq.heappop(waiting)
                batch.append((sent, taken := min(count, limit - items)))
                items += taken
                if count > taken:
                    heapq.heappush(waiting, (sent, count - taken))
            if items > model.crash_above or model.crash_during[0] <= begin < model.crash_during[1]:
                raise Crash
            rows_ms = 0.0 if costs is None else costs.take(range(row, row + items), mode="wrap").sum()
            row += items
            end = begin + self._batch_s(items, begin, rows_ms, on_device=False)
            stall_s = self._stall_s(items)
            if device_s := self._batch_s(items, begin, 0.0, on_device=True):
                device_free = max(end, device_free) + device_s + stall_s * model.stalls_on_device
                end, stall_s = device_free, stall_s * (not model.stalls_on_device)
            end += stall_s
            groups += [(sent, end + ROUND_TRIP_S, count) for sent, count in batch]
            sizes.update({items: 1, "requests": items, "compute_infer": round(1e9 * items * (end - begin))})
            sizes.update({"queue": round(1e9 * sum(count * (begin - sent) for sent, count in batch))})
            heapq.heappush(free, end)
            # The first client to be answered is the first to send again, and may find an instance idle.
            heapq.heappush(waiting, (end + ROUND_TRIP_S, 1))
            if items > 1:
                heapq.heappush(waiting, (end + ROUND_TRIP_S + 1e-4, items - 1))
        sent, answered, counts = np.array(groups).T
        return Timeline(start, start + seconds, *(one.repeat(counts.astype(int)) for one in (sent, answered))), sizes

    def _stall_s(self, items: int) -> float:
        model = self.model
        return model.stall_ms / 1000 * (self._chance.random() < model.stall_share and items > model.stalls_above)

    def _batch_s(self, items: int, now: float, rows_ms: float, on_device: bool) -> float:
        model, chance = self.model, self._chance
        if on_device:
            ms = model.device_ms + items * model.device_ms_per_item
        else:
            ms = model.own_ms + items * model.own_ms_per_item + rows_ms
        slowdown = model.slowdown if model.slow_during[0] <= now < model.slow_during[1] else 1.0
        aged = 1 + model.ageing * (now - self._loaded_at)
        return ms / 1000 * self._speed * slowdown * aged * chance.lognormvariate(0, model.jitter)
