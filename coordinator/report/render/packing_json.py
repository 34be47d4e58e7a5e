"""results/packing.json."""

from typing import Any

from tritune.common.metrics import P99
from tritune.coordinator.checkpoint.records import PackedModel
from tritune.coordinator.config.output_paths import group_paths
from tritune.coordinator.report.analysis.packing import GroupAnalysis, PackingAnalysis

Json = dict[str, Any]
FORMAT = 1


def packing_values(analysis: PackingAnalysis, exported: set[str]) -> Json:
    """`exported` names the groups whose files were written."""
    packing = analysis.packing
    sizes = {"": packing.size, "_apart": packing.apart, "_lower_bound": packing.lower_bound}
    return {
        "format": FORMAT,
        "headline": analysis.headline,
        "confirmed": analysis.is_confirmed,
        **{f"slots{kind}": size.slots for kind, size in sizes.items()},
        **{f"cost_per_hour{kind}": size.cost if packing.has_prices else None for kind, size in sizes.items()},
        "headroom": packing.headroom,
        "survives_gpu_loss": packing.survives_a_loss,
        "groups": [_group(group, group.name in exported) for group in analysis.groups],
        "left_out": {one.model: {"reason": one.reason, "nearest": one.nearest} for one in packing.left_out},
        "mig": [
            {
                "gpu": gpu.name,
                "slices": [
                    {"profile": profile, "start": start, "group": analysis.groups[group].name}
                    for profile, start, group in gpu.slices
                ],
            }
            for gpu in packing.sliced
        ],
        "mig_commands": [line for line in analysis.mig_commands if not line.startswith("#")],
        "trials": {"measured": packing.loads_measured, "failed": packing.loads_failed},
        "warnings": [caution._asdict() for caution in analysis.warnings],
    }


def _group(group: GroupAnalysis, is_exported: bool) -> Json:
    repository, script = ("/".join(parts) for parts in group_paths(group.name))
    has_repository = is_exported and group.served is not None and group.served[0].engine.exports_repository
    return {
        "name": group.name,
        "hardware": group.hardware.name,
        "replicas": group.group.replicas,
        "slots_per_replica": group.group.gpus,
        "confirmed": not group.why_unconfirmed,
        "repository": repository if has_repository else None,
        "start_script": script if is_exported else None,
        "memory_mb": group.memory_mb,
        "models": {model.name: _model(group, model) for model in group.models},
    }


def _model(group: GroupAnalysis, model: PackedModel) -> Json:
    return {
        "request_rate": model.request_rate,
        "traffic_share": model.traffic_share,
        "config": group.config_of(model) or None,
        "measured_request_rate": group.measured_rate(model),
        P99: group.worst(model),
        "limits": [
            {"metric": one.limit.tag, "max" if one.limit.is_max else "min": one.limit.bound, "value": one.value}
            for one in group.margins_of(model)
        ],
        "device_share": model.device_share,
        "memory_mb": model.memory_mb,
    }
