"""The Prometheus query and the threshold by which an autoscaler adds replicas."""

import json

from tritune.coordinator.engines.engine import Engine

NAMESPACE = "default"
_LOOKS_BACK = "5m"  # Far enough to hold two scrapes, even if some have failed.


def query(engine: Engine, model: str) -> str:
    """Returns the PromQL for a model's requests a second in one namespace, so that a staging copy does not count.

    Thresholds allow for a mean over a minute. `rate` over so short a time is empty at one scrape a minute, so this
    takes each replica's last two scrapes. The `and` leaves out replicas that are gone.
    """
    labels = f'namespace="{NAMESPACE}",{engine.model_label}={json.dumps(model, ensure_ascii=False)}'
    counter = f"{engine.request_counter}{{{labels}}}"
    return f"sum(irate({counter}[{_LOOKS_BACK}]) and {counter})"


def threshold(rate: float) -> float:
    """Rounds a rate to the digits with which it is shown and exported."""
    return float(f"{rate:.4g}")
