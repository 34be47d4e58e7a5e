"""Options that name metrics: objectives, constraints, table columns, plots and prices."""

from typing import NamedTuple

from tritune.common.errors import suggest
from tritune.common.metrics import METRICS, OLD_TAGS, OUTPUT_TAGS
from tritune.coordinator.config import kinds
from tritune.coordinator.config.kinds import SCALAR, Kind
from tritune.coordinator.config.nodes import Node, Warn

# Columns that are not metrics, with their headers.
FIELDS = {
    "model_name": "Model",
    "hardware": "Hardware",
    "gpu_uuid": "GPU UUID",
    "batch_size": "Batch",
    "concurrency": "Concurrency",
    "request_rate": "Request Rate",
    "traffic_scale": "Traffic Scale",
    "input_length": "Input Length",
    "output_length": "Output Length",
    "model_config_path": "Model Config Path",
    "instance_group": "Instance Group",
    "max_batch_size": "Max Batch Size",
    "batch_limit": "Batch Limit",
    "dynamic_batching": "Dynamic Batching",
    "gpu_count": "GPUs",
    "satisfies_constraints": "Satisfies Constraints",
    "overloaded": "Overloaded",
    "repeats": "Repeats",
}
PARAMETER_FIELD = "backend_parameter/"
LOAD_AXES = ("batch_size", "concurrency", "request_rate")
Bounds = dict[tuple[str, bool], float | None]  # By metric, and whether it is a maximum. None lifts an earlier bound.


class Plot(NamedTuple):
    name: str
    title: str
    x_axis: str
    y_axis: str
    monotonic: bool = False


def read_tag(text: str, node: Node, warn: Warn, others: tuple[str, ...] = ()) -> str:
    if text in OLD_TAGS:
        warn(f"'{text}' is an old name. It works, but write '{OLD_TAGS[text]}'.")
        return OLD_TAGS[text]
    if text not in METRICS and text not in others:
        raise node.error(f"unknown metric '{text}'. {suggest(text, [*METRICS, *others])}")
    return text


def _entries(node: Node) -> list[tuple[str, Node]]:
    """Returns the named entries of a section, or of a list whose items are names or sections."""
    entries: list[tuple[str, Node]] = []
    for item in kinds.items(node):
        if isinstance(item.value, str):
            entries.append((item.value, Node(None, item.where, is_blank=True)))
        else:
            entries += item.mapping("metrics by name").items()
    return entries


def _read_objectives(node: Node, warn: Warn) -> tuple[tuple[str, float], ...]:
    weights = {
        read_tag(name, child, warn): 1.0 if child.value is None else kinds.read_number(child)
        for name, child in _entries(node)
    }
    if weights and not any(weights.values()):
        raise node.error("every objective has a weight of 0. Give one a weight above 0.")
    return tuple((tag, weight) for tag, weight in weights.items() if weight)


def read_constraints(node: Node, warn: Warn) -> Bounds:
    """Reads the bounds. `null` lifts one bound, both of a metric, or all; of two on the same, the stricter holds."""
    if _is_null(node):
        return {(tag, is_max): None for tag in METRICS for is_max in (False, True)}
    lifted: Bounds = {}
    limits: dict[tuple[str, bool], float] = {}
    for name, child in _entries(node):
        tag = read_tag(name, child, warn)
        expected = f"min or max, as in `{name}: {{max: 100}}`"
        bounds = {"min": child, "max": child} if _is_null(child) else child.mapping(expected)
        kinds.check_keys(bounds, ("min", "max"))
        if not bounds:
            raise child.error(f"'{name}' has no bound. Indent `max:` or `min:` under it.")
        for side, bound in bounds.items():
            if _is_null(bound):
                lifted[tag, side == "max"] = None
                continue
            value = kinds.read_number(bound)
            if tag in OUTPUT_TAGS:
                _check_output_limit(tag, side, value, bound)
            limits[tag, side == "max"] = (min if side == "max" else max)(value, limits.get((tag, side == "max"), value))
        if limits.get((tag, False), 0) > limits.get((tag, True), float("inf")):
            raise child.error(f"the min of '{name}' is above its max, so nothing could pass. Swap them.")
    return lifted | limits


def _is_null(node: Node) -> bool:
    """A value that was only left out, as by a slip in the indentation, must not lift a limit."""
    return node.value is None and not node.is_blank


def _check_output_limit(tag: str, side: str, value: float, node: Node) -> None:
    """Any limit on the outputs admits variants that differ, so one that is the wrong way round would admit them all."""
    right = "min" if METRICS[tag].higher_is_better else "max"
    if side != right:
        raise node.error(f"a {side} for '{tag}' would ask for outputs that differ. Write `{right}`.")
    if right == "min" and value > 1:
        raise node.error(f"'{tag}' is at most 1, so nothing could pass. Write 0.99 for 99%.")


def _read_fields(node: Node, warn: Warn) -> tuple[str, ...]:
    names = [(item.text("a field"), item) for item in kinds.items(node)]
    return tuple(n if n.startswith(PARAMETER_FIELD) else read_tag(n, item, warn, tuple(FIELDS)) for n, item in names)


def read_plots(node: Node, warn: Warn) -> tuple[Plot, ...]:
    plots = []
    for name, child in _entries(node):
        parts = child.mapping("a plot with x_axis and y_axis")
        kinds.check_keys(parts, Plot._fields[1:])
        if "x_axis" not in parts or "y_axis" not in parts:
            raise child.error(f"the plot '{name}' needs both x_axis and y_axis.")
        x, y = (read_tag(parts[axis].text("a metric"), parts[axis], warn, LOAD_AXES) for axis in ("x_axis", "y_axis"))
        title = parts["title"].text("a title") if "title" in parts else name
        plots.append(Plot(name, title, x, y, "monotonic" in parts and kinds.read_switch(parts["monotonic"])))
    return tuple(plots)


def _read_report_configs(node: Node, warn: Warn) -> dict[str, tuple[Plot, ...]]:
    configs = {}
    for name, child in _entries(node):
        parts = child.mapping("nothing, or `plots`")
        kinds.check_keys(parts, ("plots",))
        configs[name] = read_plots(parts["plots"], warn) if parts else ()
    return configs


def _read_prices(node: Node, _: Warn) -> dict[str, float]:
    return {name: kinds.read_number(child) for name, child in node.mapping("a price for each hardware class").items()}


_TAGS = [*METRICS, *OLD_TAGS]
_BY_TAG = {"type": ["object", "null"], "propertyNames": {"enum": _TAGS}}
_AXIS = {"enum": [*_TAGS, *LOAD_AXES]}
_PLOTS = kinds.section(others=kinds.section({"title": SCALAR, "x_axis": _AXIS, "y_axis": _AXIS, "monotonic": SCALAR}))
_BOUNDS = kinds.section({"min": SCALAR, "max": SCALAR})
OBJECTIVES = Kind("YAML", _read_objectives, {"anyOf": [kinds.listing({"enum": _TAGS}), _BY_TAG]}, True)
CONSTRAINTS = Kind("YAML", read_constraints, {**_BY_TAG, "additionalProperties": _BOUNDS}, True)
OUTPUT_FIELDS = Kind("A,B", _read_fields, kinds.listing(SCALAR))
PLOTS = Kind("YAML", read_plots, _PLOTS, True)
_PLOTS_BY_NAME = kinds.section(others=kinds.section({"plots": _PLOTS}))
REPORT_CONFIGS = Kind("A,B", _read_report_configs, {"anyOf": [kinds.listing({}), _PLOTS_BY_NAME]})
PRICES = Kind("YAML", _read_prices, kinds.section(others=SCALAR), True)
