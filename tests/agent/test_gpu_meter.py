"""Each value of a GPU is dated no later than the earliest moment that it covers, whatever the driver's phase."""

import math
from types import SimpleNamespace

import pytest

from tritune.agent.host import gpu_meter
from tritune.common.metrics import GPU_POWER, GPU_UTILIZATION
from tritune.common.outcome import GpuReading


class Driver:
    """Publishes the mean of each whole period, of a GPU that leaps from 10% to 90% at `leap`."""

    def __init__(self, period_s, leap, has_buffer):
        self.period_s, self.leap, self.has_buffer, self.now = period_s, leap, has_buffer, 100.0

    def mean(self, step):
        return 10 + 80 * min(1.0, max(0.0, step - self.leap / self.period_s))

    def read(self, uuid):
        percent = self.mean(math.floor(self.now / self.period_s))
        return GpuReading(uuid, {GPU_UTILIZATION: percent, GPU_POWER: percent})

    def instant_power(self, uuid):
        return None

    def utilization_samples(self, uuid, after_us):
        last = math.floor(self.now / self.period_s)
        samples = [(round((5000 + step * self.period_s) * 1e6), self.mean(step)) for step in range(last - 7, last + 1)]
        return [one for one in samples if one[0] > after_us and self.has_buffer]


@pytest.mark.parametrize("has_buffer", [True, False])
@pytest.mark.parametrize("period_s", [1 / 6, 0.5, 1.0])
@pytest.mark.parametrize("leap", [103.0, 103.07, 103.45, 103.98])
def test_within_its_lag_a_load_is_read_and_no_value_from_before_is_taken_for_it(
    monkeypatch, period_s, leap, has_buffer
):
    driver = Driver(period_s, leap, has_buffer)
    monkeypatch.setattr(gpu_meter, "time", SimpleNamespace(monotonic=lambda: driver.now))
    meter, values, end = gpu_meter.GpuMeter(driver, "GPU-0"), [], math.inf
    while driver.now <= end:
        values += meter.read()[1]
        if driver.now >= leap and math.isinf(end):
            end = leap + meter.lag_s(is_used=True)
        driver.now += meter.poll_s
    for tag in (GPU_UTILIZATION, GPU_POWER):
        own = [one.value for one in values if one.tag == tag and one.since >= leap]
        assert own and own == pytest.approx([90] * len(own))
