"""What `--help` shows of `profile` and `report`: the options that most runs need, each in a few words."""

from tritune.coordinator.config.options.declaration import PROFILE, REPORT

_GOAL = {
    "latency_budget": "the highest p99 latency to accept, in ms",
    "min_throughput": "the lowest throughput to accept, in inferences/s",
    "objectives": "metrics to rank by; default: the most throughput",
    "constraints": "such as '{gpu_used_memory: {max: 4000}}'",
    "target_rate": "plan the replicas for this many inferences/s",
}
_RESULTS = {
    "export_path": "where the results go; default: this folder",
    "checkpoint_directory": "where measurements are kept; default: checkpoints",
    "require_winner": "exit with status 1 if nothing meets the goal",
    "quiet": "print only errors",
}

GROUPS = {
    PROFILE: {
        "what to tune": {
            "config_file": "a YAML file of options; `tritune init` writes one",
            "model_repository": "a Triton model repository; it is never written to",
            "profile_models": "the names of the models",
        },
        "the goal": _GOAL
        | {
            "arrivals": "find the highest request rate, with these arrivals",
            "traffic": "replay this request log",
        },
        "measuring": {
            "dry_run": "show the plan and its likely time, and stop",
            "time_budget": "end within this many seconds",
            "agent": "measure on the agents at these HOST:PORT addresses",
            "discover": "measure on every agent of the local network",
            "key": "the coordinator.key from `tritune keygen`",
        },
        "results": _RESULTS,
    },
    REPORT: {
        "the goal, which stays as it was unless given": _GOAL,
        "results": _RESULTS
        | {
            "profile_models": "report only on these models",
            "report_model_configs": "write only the detailed reports of these configs",
        },
    },
}
EXAMPLES = {
    PROFILE: "tritune profile -m models --profile-models my_model --latency-budget 100",
    REPORT: "tritune report --latency-budget 50 -e stricter",
}
