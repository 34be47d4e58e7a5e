"""Builds model repositories for tests and benchmarks."""

import shutil
from pathlib import Path

SOURCES = Path(__file__).parent.parent / "models"
SHARED = Path(__file__).parents[3] / "shared"
# Timed like the model on which Model Analyzer's figures were taken.
STAGED = {"own_ms": 6, "own_ms_per_item": 0.5, "device_ms": 8, "device_ms_per_item": 1}


def write_model(repository, name, source, config, parameters):
    folder = Path(repository) / name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    if source:
        shutil.copy(SOURCES / source, folder / "1/model.py")
    lines = [f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}' for key, value in parameters.items()]
    (folder / "config.pbtxt").write_text("\n".join([config, *lines, ""]), encoding="utf-8")
    return Path(repository)


def sleeper(repository, name="m", batch=8, dims="4", kind="KIND_CPU", count=1, extra="", data="FP32", **parameters):
    config = f"""backend: "python"
max_batch_size: {batch}
input [ {{ name: "IN" data_type: TYPE_{data} dims: [ {dims} ] }} ]
output [ {{ name: "OUT" data_type: TYPE_{data} dims: [ {dims} ] }} ]
instance_group [ {{ kind: {kind} count: {count} }} ]
{extra}"""
    return write_model(repository, name, "sleeper.py", config, parameters or {"own_ms": 10})


def tunable(repository, name="m", dims="4", data="FP32", extra="", **parameters):
    config = f"""# The user's own comment.
backend: "python"
max_batch_size: 8  # As it has always been.
input [ {{ name: "IN" data_type: TYPE_{data} dims: [ {dims} ] }} ]
output [ {{ name: "OUT" data_type: TYPE_{data} dims: [ -1 ] }} ]
instance_group [ {{ kind: KIND_CPU count: 1 }} ]
{extra}"""
    return write_model(repository, name, "tunable.py", config, {"speed": 1, "answer": "right"} | parameters)


def streamer(repository, name="llm", text=True, **parameters):
    prompt = '{ name: "text_input" data_type: TYPE_STRING dims: [ 1 ] }' if text else ""
    config = f"""backend: "python"
model_transaction_policy {{ decoupled: true }}
input [ {prompt or '{ name: "IN" data_type: TYPE_FP32 dims: [ -1 ] }'},
        {{ name: "max_tokens" data_type: TYPE_INT32 dims: [ 1 ] optional: true }} ]
output [ {{ name: "text_output" data_type: TYPE_STRING dims: [ -1 ] }} ]
instance_group [ {{ kind: KIND_CPU }} ]"""
    return write_model(repository, name, "streamer.py", config, {"first_ms": 50, "next_ms": 10} | parameters)


def ensemble(repository, name, steps, batch=1):
    """A chain of models that each take IN and give OUT."""
    names = ["IN", *(f"t{index}" for index in range(len(steps) - 1)), "OUT"]
    chain = ", ".join(
        f'{{ model_name: "{step}" model_version: -1 input_map {{ key: "IN" value: "{source}" }} '
        f'output_map {{ key: "OUT" value: "{target}" }} }}'
        for step, source, target in zip(steps, names, names[1:], strict=False)
    )
    config = f"""platform: "ensemble"
max_batch_size: {batch}
input [ {{ name: "IN" data_type: TYPE_FP32 dims: [ 4 ] }} ]
output [ {{ name: "OUT" data_type: TYPE_FP32 dims: [ 4 ] }} ]
ensemble_scheduling {{ step [ {chain} ] }}"""
    return write_model(repository, name, None, config, {})
