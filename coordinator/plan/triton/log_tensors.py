"""The tensors that the rows of a request log hold for a model on Triton."""

from pathlib import Path
from typing import Any

from tritune.common.errors import InputError
from tritune.common.model_config import ModelConfig
from tritune.coordinator.plan.prompts import request_keys
from tritune.coordinator.traffic.row_fields import Field, Row, plain_key, to_ignore


def find_tensors(row: Row, named: str) -> Field | None:
    """Returns the field with a request's tensors: `inputs`, in the row or its body, unless another is `named`."""
    if named:
        return next((one for one in row if one.is_named(named) and one.value), None)
    found = [one for one in row if one.name == "inputs" and one.has_parts and one.value]
    return min(found, key=lambda one: len(one.key), default=None)


def as_input_row(value: Any) -> Any:
    """Returns tensors as a row of input data. A logged body of Triton's HTTP API has them as a list."""
    if isinstance(value, list) and all(isinstance(one, dict) and {"name", "data"} <= one.keys() for one in value):
        return {
            str(one["name"]): {"content": one["data"]} | ({"shape": one["shape"]} if "shape" in one else {})
            for one in value
        }
    return value


def refuse_loose_tensors(path: Path, rows: dict[int, Row], config: ModelConfig) -> None:
    """Refuses a log with no inputs that were read, but with values that seem to be the model's."""
    names = {plain_key(spec.name) for spec in config.input}
    for line, row in rows.items():
        for one in row:
            is_list = isinstance(one.value, list) and not one.has_parts
            is_tensor = one.name in names or (is_list and any(step in request_keys.BODIES for step in one.steps[:1]))
            if is_tensor and one.value not in (None, "", []):
                raise InputError(
                    f"{path}, line {line:,}: '{one.path}' seems to hold a request's values, which are read only from "
                    '"inputs": {"NAME": [1, 2]}. Move it there, or name the key around the tensors with '
                    f"`traffic_columns: {{inputs: KEY}}`. To send made-up values, add {to_ignore(one.path)}."
                )
