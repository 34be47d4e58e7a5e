"""Writes the option reference, the JSON Schema and the metric reference from their declarations."""

import json
import sys
from pathlib import Path
from typing import Any

from tritune.common.metrics import METRICS
from tritune.coordinator.config import kinds
from tritune.coordinator.config.goals import FIELDS
from tritune.coordinator.config.options import DECLARED, PARAMETERS, Options
from tritune.coordinator.config.options.declaration import MODEL, MODELS, PROFILE, REPORT

NOTICE = "<!-- Written by scripts/generate. Edit the declarations, not this page. -->"
OPTIONS_INTRO = """Each option is a YAML key, and a flag with hyphens for underscores: `latency_budget` is
`--latency-budget`. As a flag, a section takes YAML: `--constraints '{gpu_used_memory: {max: 4000}}'`.
"Where" says whether it belongs to `profile`, to `report`, or also in a model's section.
[Config files](config.md) explains the forms that values may take.
"""
METRICS_OUTRO = """
`perf_latency` is an old name of `perf_latency_p99`. Any tag may be an objective, a constraint, a column or an axis.

- A metric that the host cannot give stays absent. A constraint on it does not pass; an objective on it is an error.
- Across GPUs, and across models that share a GPU, the metrics marked "adds" add and the others average.
  `inferences_per_joule` divides by the power of all GPUs together.
- Memory is the peak within the measured window, and utilisation and power are means. A MB is 10^6 bytes. GPU memory
  is the whole device's, other processes included and the driver's reserve left out.
  RAM is that of Triton and its stubs, shared pages counted once.
- A CPU model has GPU metrics only with `always_report_gpu_metrics`. A MIG instance has only memory.
- `output_cosine`, `output_error` and `output_agreement` compare a config's outputs with the default's.
  [The output check](tuning.md#the-output-check) defines them.
- `error_rate` is the share of requests that failed, from 0 to 1.
- The header of `output_token_throughput` is Model Analyzer's. Its unit is tokens per second.

## Other columns

The `*_output_fields` options also take `backend_parameter/NAME`, and these:

"""


def default_of(name: str) -> str:
    value = getattr(Options(), name)
    if value is False or value in (None, "", (), {}):
        return ""
    return f"`{','.join(value) if isinstance(value, tuple) else value}`"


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
    head = [NOTICE, "# Metrics", "", "| Tag | Header | Better | Together |", "|---|---|---|---|"]
    return "\n".join([*head, *rows, METRICS_OUTRO + ", ".join(f"`{name}`" for name in FIELDS) + ".\n"])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "options.md").write_text(options_page())
    (folder / "metrics.md").write_text(metrics_page())
    (folder / "config.schema.json").write_text(json.dumps(schema(), separators=(",", ":")) + "\n")
