"""Short spans give true GPU figures, from a stand-in for NVML that lags as the driver does."""

import pytest

from tests.support.models import sleeper
from tests.support.user import ONE_POINT

IDLE_WATTS = 60


@pytest.mark.parametrize("board", [{"period_ms": 167}, {"period_ms": 1000}, {"period_ms": 1000, "only_polls": True}])
@pytest.mark.long
def test_a_point_shows_nothing_of_the_idle_time_or_of_the_load_before_it(user, gpus, board):
    gpus.add(watts=IDLE_WATTS)
    gpus.follow_work(**board)
    user.environment |= gpus.environment
    sleeper(user.models, own_ms=30, device_ms=10, instances=4)
    user.profile(**ONE_POINT, concurrency=[1, 8], always_report_gpu_metrics=True, slow_host_tolerance=0)

    readings = list(user.checkpoint().measurements.values())
    assert len(readings) == 2
    for one in readings:
        figures, busy = one.outcome.gpus[0].metrics, one.outcome.loads[0].metrics["perf_throughput"]  # At 1% each.
        assert figures["gpu_utilization"] == pytest.approx(busy, rel=0.12, abs=4)
        assert figures["gpu_power_usage"] == pytest.approx(IDLE_WATTS + 2 * busy, rel=0.1)
