"""Writes the option reference, the JSON Schema and the metric reference from their declarations."""

import json
import sys
import textwrap
from pathlib import Path
from typing import Any

from tritune.common.metrics import METRICS
from tritune.coordinator.config import kinds
from tritune.coordinator.config.goals import FIELDS
from tritune.coordinator.config.options import DECLARED, PARAMETERS, default_text
from tritune.coordinator.config.options.declaration import MODEL, MODELS, PROFILE, REPORT

NOTICE = "<!-- Written by scripts/generate. Edit the declarations, not this page. -->"
OPTIONS_INTRO = """This page lists every option of `tritune profile` and `tritune report`.
In the terminal, `--help` shows the usual options and `--help-all` shows all of them.
The [glossary](glossary.md) explains the terms. You can give an option in three ways:

| As | Example |
|---|---|
| A key in a [config file](config.md) | `latency_budget: 100` |
| A flag, with hyphens for underscores | `--latency-budget 100` |
| A keyword of the Python function `tritune.profile` | `latency_budget=100` |

The flag of a nested option takes YAML, as in `--constraints '{gpu_used_memory: {max: 4000}}'`.

The "Where" column names the commands that take the option, and has `model` if the option may also stand in one model's
section of a config file. `tune` and `model_config_parameters` can stand only there, and have no flag. "Launch modes"
are the values of `triton_launch_mode` in which an option has an effect.
"""
METRICS_INTRO = """This page lists every metric that tritune reports.
Use a metric's tag to name it in `objectives`, in `constraints`, as a column of a CSV table, or as an axis of a chart:

```yaml
objectives: [perf_throughput]
constraints:
  gpu_used_memory: {max: 4000}    # in MB, the unit in the metric's header
```

A metric marked "adds" is summed over GPUs, and over models that share a GPU. The others are averaged.
"""
METRICS_OUTRO = """
## What they mean

| Metric | Meaning |
|---|---|
| `perf_latency` | An old name of `perf_latency_p99`. |
| GPU memory | The peak during the measurement, for the whole device. It includes other processes, but not the memory \
that the driver reserves. A MB is 10^6 bytes. |
| GPU utilisation and power | The means over the measurement. |
| `cpu_used_ram` | The peak of Triton and its Python backend processes, with shared pages counted once. |
| `inferences_per_joule` | Throughput divided by the power of all GPUs together. |
| `goodput` | The requests a second that kept every latency limit. |
| `error_rate` | The share of requests that failed, from 0 to 1. |
| `output_token_throughput` | Output tokens a second. Its header says infer/sec to match Model Analyzer's. |
| `output_token_throughput_per_user` | The speed of one stream: the inverse of the mean inter-token latency. |
| `output_cosine`, `output_error`, `output_agreement` | How close a config's outputs are to the default config's. \
[The output check](tuning.md#the-output-check) defines them. |

## Missing metrics

A metric that the host cannot measure is left out. No config passes a constraint on it, and an objective on it is an
error. A model on the CPU has GPU metrics only with `always_report_gpu_metrics`. Of the GPU metrics, a MIG instance has
only those for memory.

## Other columns

`inference_output_fields`, `gpu_output_fields` and `server_output_fields` choose the columns of the CSV tables. Besides
metric tags, they take `backend_parameter/NAME` for the value of a backend parameter, and these names:

"""


def default_of(name: str) -> str:
    return f"`{text}`" if (text := default_text(name)) else ""


def options_page() -> str:
    lines = [NOTICE, "# Options", "", OPTIONS_INTRO]
    for name, declared in DECLARED.items():
        if declared.group:
            lines += [
                "",
                f"## {declared.group}",
                "",
                "| Option | Value | Default | Where | Meaning |",
                "|---|---|---|---|---|",
            ]
        names = ", ".join(f"`{one}`" for one in (name, *(alias for alias in declared.aliases if len(alias) == 2)))
        where = ", ".join(place for place in (PROFILE, REPORT, MODEL) if place in declared.places)
        modes = f" Launch modes: {', '.join(declared.modes)}." if declared.modes else ""
        value = declared.kind.name.strip("{}").replace(",", ", ") or "switch"
        lines.append(f"| {names} | {value} | {default_of(name)} | {where} | {declared.help}{modes} |")
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


def schema() -> dict[str, Any]:
    by_name = kinds.section(others={"$ref": "#/$defs/model"})
    models = {"anyOf": [kinds.SCALAR, by_name, {"type": "array", "items": {"anyOf": [kinds.SCALAR, by_name]}}]}
    options = {
        name: (models if declared.kind is MODELS else declared.kind.schema) | {"description": declared.help}
        for name, declared in DECLARED.items()
    }
    model = {
        name: {"$ref": f"#/$defs/options/properties/{name}"} for name in DECLARED if MODEL in DECLARED[name].places
    }
    model["parameters"] = kinds.section({name: model[name] for name in PARAMETERS})
    top = [name for name in DECLARED if DECLARED[name].places != (MODEL,) and name != "config_file"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tritune config",
        **kinds.section({name: {"$ref": f"#/$defs/options/properties/{name}"} for name in top}),
        "patternProperties": {"^(x-|\\.)": {}},
        "$defs": {"model": kinds.section(model), "options": {"properties": options}},
    }


def metrics_page() -> str:
    rows = [
        f"| `{m.tag}` | {m.header} | {'higher' if m.higher_is_better else 'lower'} | {'adds' if m.adds else ''} |"
        for m in METRICS.values()
    ]
    head = [NOTICE, "# Metrics", "", METRICS_INTRO, "| Tag | Header | Better | Combined |", "|---|---|---|---|"]
    fields = textwrap.fill(", ".join(f"`{name}`" for name in FIELDS) + ".", 120)
    return "\n".join([*head, *rows, METRICS_OUTRO + fields + "\n"])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "options.md").write_text(options_page())
    (folder / "metrics.md").write_text(metrics_page())
    (folder / "config.schema.json").write_text(json.dumps(schema(), separators=(",", ":")) + "\n")
