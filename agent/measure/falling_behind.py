"""What to do about a run whose figures are the load generator's and not the server's."""

from tritune.agent.load.driver import Driver
from tritune.agent.load.runs import Run
from tritune.agent.measure import pooling
from tritune.common.client_limit import FLAT_OUT, sign_of_limit

TRIES_TO_KEEP_TIME = 3  # One pause of the host is no reason to give a point up.


def fell_behind(run: Run) -> bool:
    return bool(sign_of_limit(pooling.generator_figures(run)))


def may_catch_up(driver: Driver, run: Run, tries: int) -> bool:
    """Adds workers after a run that fell behind, and returns whether another try may do better.

    If not, the run is reported as it is, and the audit rejects it.
    """
    is_beyond_any_pause = run.replayed is not None and run.lag_ms / 1000 > run.replayed.schedule.ends_s
    is_hopeless = tries >= TRIES_TO_KEEP_TIME or run.worker_busy > FLAT_OUT or is_beyond_any_pause
    return driver.add_workers() or not is_hopeless
