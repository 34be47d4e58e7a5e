"""A KEDA manifest that adds a replica whenever those that run have used up their headroom."""

import re

import yaml

from tritune.coordinator.report.analysis.autoscaling import NAMESPACE, query, threshold
from tritune.coordinator.report.analysis.capacity import UPPER
from tritune.coordinator.report.analysis.economics import Offer
from tritune.coordinator.report.analysis.result import Result
from tritune.coordinator.report.analysis.start_command import name_in_metrics

_PROMETHEUS = "http://prometheus-operated.monitoring.svc:9090"
_LONGEST_NAME = 54  # KEDA puts "keda-hpa-" before it, and a name may have 63 characters.
_FEWEST_REPLICAS = 2  # So that one may be lost.
_HEADER = """# Written by tritune. Before you apply it, set scaleTargetRef.name to your {title}'s Deployment,
# the namespace (in metadata and in each query) to that Deployment's, and serverAddress to the Prometheus that scrapes
# its port {port} at least once a minute.
"""
_ONLY_A_BOUND = "# The threshold rests on a bound, and not on a measured capacity: it may be too low.\n"


def manifest(result: Result, offer: Offer) -> bytes | None:
    """Returns the manifest, if the engine has a port for metrics and there is a plan that cannot be too small."""
    engine, plan, capacity = result.engine, offer.deployment, offer.capacity
    if not (plan and capacity) or capacity.bound == UPPER or not engine.metrics_port:
        return None
    name = re.sub(r"[^a-z0-9]+", "-", result.sweep.subject.lower())[:_LONGEST_NAME].strip("-") or engine.name
    triggers = [
        {
            "type": "prometheus",
            "metricType": "AverageValue",  # The sum is divided among the replicas.
            "metadata": {
                "serverAddress": _PROMETHEUS,
                "query": query(engine, name_in_metrics(result, offer.ranking.featured.point.variant, model)),
                "threshold": f"{threshold(rate):.10g}",
                "ignoreNullValues": "false",  # Or KEDA takes an empty result for no traffic, and scales in.
            },
        }
        for model, rate in zip(result.sweep.entries, offer.thresholds, strict=True)
    ]
    document = {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {
            "scaleTargetRef": {"name": name},
            "minReplicaCount": max(_FEWEST_REPLICAS, plan.replicas) if plan.is_too_sudden else _FEWEST_REPLICAS,
            "maxReplicaCount": plan.surviving,
            "triggers": triggers,
        },
    }
    header = _HEADER.format(title=engine.title, port=engine.metrics_port)
    if capacity.bound:
        header += _ONLY_A_BOUND
    return (header + yaml.safe_dump(document, sort_keys=False, width=1000)).encode()
