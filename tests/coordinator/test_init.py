"""`tritune init`, and the help that a newcomer meets."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import models
from tritune.coordinator.cli import build_parser


def switched_on(path):
    """Does as a user who removes the "# " in front of every option."""
    path.write_text(re.sub(r"(?m)^( *)# (?= |[\w:.-]+:( |$))", r"\1", path.read_text()))
    return yaml.safe_load(path.read_text())


def test_the_config_works_as_written_and_with_every_line_switched_on(user, tritune):
    for name in ("first", "second", "yes", "ünï"):
        models.sleeper(user.models, name)
    models.sleeper(user.models, "open", dims="-1, 3", data="INT64")
    models.ensemble(user.models, "chain", ["first", "second"])
    models.streamer(user.models)
    assert "The shapes for 'open' are a guess" in tritune("init", "models")
    config = user.folder / "tritune.yaml"
    assert list(yaml.safe_load(config.read_text())["profile_models"]) == ["chain", "llm", "open", "yes", "ünï"]
    assert "warning" not in tritune("profile", "-f", config, "--dry-run")
    whole = switched_on(config)
    assert whole["profile_models"]["yes"]["tune"] and whole["ensemble_composing_models"]["first"]["tune"]
    assert whole["profile_models"]["open"]["perf_analyzer_flags"]["input-data"] == "open-inputs.json"
    assert whole["profile_models"]["llm"]["prompts_file"] == "llm-prompts.txt"
    assert "env:OMP_NUM_THREADS" in tritune("profile", "-f", config, "--dry-run")
    (row,) = json.loads((user.folder / "open-inputs.json").read_text())["data"]
    assert len(row["IN"]["content"]) == 3 * row["IN"]["shape"][0]


def test_nothing_of_the_users_is_replaced(user, tritune):
    models.sleeper(user.models)
    (user.folder / "m-inputs.json").write_text("mine")
    tritune("init", "models")
    (user.folder / "tritune.yaml").write_text("mine")
    assert "--output" in tritune("init", "models", status=2)
    assert {(user.folder / name).read_text() for name in ("m-inputs.json", "tritune.yaml")} == {"mine"}


def test_a_broken_model_is_left_out_and_a_wrong_folder_is_named(user, tritune):
    models.sleeper(user.models)
    models.sleeper(user.models, "broken", extra="no such field")
    (user.folder / "empty").mkdir()
    for folder, text in (("models/m", "a model's own folder"), ("empty", "no model"), ("nowhere", "nowhere")):
        assert text in tritune("init", folder, status=2)
    assert "'broken' is left out" in tritune("init", "models", "-o", "deep/my config.yaml")
    tritune("profile", "-f", "deep/my config.yaml", "--dry-run")


@pytest.mark.skipif(shutil.which("tritonserver") is not None, reason="the embedded Triton would not measure")
@pytest.mark.parametrize(
    ("names_it", "backend"),
    [('backend: "onnxruntime"', "onnxruntime"), ('platform: "tensorrt_plan"', "tensorrt"), ("", "pytorch")],
)
def test_a_backend_that_the_triton_lacks_is_named_unless_that_triton_is_unknown(user, tritune, names_it, backend):
    for name in ("first", "second"):
        models.sleeper(user.models, name)
    models.ensemble(user.models, "chain", ["first", "second"])
    config = user.models / "second/config.pbtxt"
    config.write_text(config.read_text().replace('backend: "python"', names_it))
    (user.models / "second/1/model.py").rename(user.models / "second/1/model.pt")
    cause = f"'second', a member of 'chain', needs the {backend} backend, which the embedded Triton lacks"
    assert cause in tritune("init", "models", status=2)
    dry_run = ("profile", "-f", "tritune.yaml", "--dry-run")
    assert cause in tritune(*dry_run, status=2)
    tritune(*dry_run, "--agent", "127.0.0.1:1")
    tritune(*dry_run, "--triton-launch-mode", "docker")

    (user.folder / "backends/python").mkdir(parents=True)
    own_folder = ("--triton-server-flags", f"{{backend-directory: {user.folder}/backends}}")
    assert "it has only python" in tritune(*dry_run, *own_folder, status=2)
    (user.folder / "backends" / backend).mkdir()
    tritune(*dry_run, *own_folder)
    (user.models / f"second/libtriton_{backend}.so").touch()
    tritune(*dry_run)


@pytest.mark.parametrize("command", ["", *build_parser()[1]])
def test_help_fits_two_screens_and_help_all_has_every_flag(user, command):
    def lines(flag):
        return user.run(*command.split(), flag, environment={"COLUMNS": "80"}).splitlines()

    assert len(lines("--help")) <= 48
    if command in ("profile", "report"):
        released = json.loads((Path(__file__).parents[1] / "data/flags-0.1.json").read_text())[command]
        assert set(released.split()) - {"--analysis-models", "--summarize"} <= set(
            re.findall(r"-[\w-]+", " ".join(lines("--help-all")))
        )
