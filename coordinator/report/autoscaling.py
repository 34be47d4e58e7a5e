"""A KEDA manifest that adds a replica whenever those that run have used up their headroom."""

import json
import re

import yaml

from tritune.common.traffic import SCALING_WINDOW_S
from tritune.coordinator.report.capacity import UPPER
from tritune.coordinator.report.economics import Offer
from tritune.coordinator.report.results import Result

METRIC = "nv_inference_request_success"  # Triton counts it for each model, and for an ensemble as a whole.
_PROMETHEUS = "http://prometheus-operated.monitoring.svc:9090"
_LONGEST_NAME = 54  # KEDA puts "keda-hpa-" before it, and a name may have 63 characters.
_FEWEST_REPLICAS = 2  # So that one may be lost.
_HEADER = """# Written by tritune. Before you apply it, set scaleTargetRef.name to your Triton's Deployment, and
# serverAddress to the Prometheus that scrapes its port 8002.
"""
_ONLY_A_BOUND = "# The threshold rests on a bound, and not on a measured capacity: it may be too low.\n"


def query(model: str) -> str:
    return f"sum(rate({METRIC}{{model={json.dumps(model, ensure_ascii=False)}}}[{SCALING_WINDOW_S:g}s]))"


def threshold(rate: float) -> float:
    return float(f"{rate:.4g}")


def manifest(result: Result, offer: Offer) -> bytes | None:
    """Returns the manifest for a Triton. There is none without a target, or where the plan may be too small."""
    plan, capacity = offer.deployment, offer.capacity
    if not (plan and capacity) or capacity.bound == UPPER or not result.is_triton:
        return None
    name = re.sub(r"[^a-z0-9]+", "-", result.sweep.subject.lower())[:_LONGEST_NAME].strip("-") or "triton"
    triggers = [
        {
            "type": "prometheus",
            "metricType": "AverageValue",  # The sum is divided among the replicas.
            "metadata": {"serverAddress": _PROMETHEUS, "query": query(model), "threshold": f"{threshold(rate):.10g}"},
        }
        for model, rate in zip(result.sweep.entries, offer.thresholds, strict=True)
    ]
    document = {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {"name": name},
        "spec": {
            "scaleTargetRef": {"name": name},
            "minReplicaCount": max(_FEWEST_REPLICAS, plan.replicas * plan.is_too_sudden),
            "maxReplicaCount": plan.surviving,
            "triggers": triggers,
        },
    }
    header = _HEADER + _ONLY_A_BOUND * bool(capacity.bound)
    return (header + yaml.safe_dump(document, sort_keys=False, width=1000)).encode()
