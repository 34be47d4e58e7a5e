"""Outputs appear whole or not at all, and a place that cannot take them is refused beforehand."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import sleeper
from tritune.coordinator.report.export import output
from tritune.coordinator.report.render.csv import as_csv

RELEASE = Path(__file__).parents[1] / "data/format-1"
REPORT = ("report", "-s", RELEASE, "-m", RELEASE / "models", "--skip-detailed-reports")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_export_leaves_what_was_there(user, tritune, monkeypatch, number):
    def copy_until_interrupted(*_):
        signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copy2", copy_until_interrupted)
        tritune(*REPORT, status=130)
    assert not list(user.folder.iterdir())

    tritune(*REPORT, "--skip-summary-reports")
    before = files_in(user.folder)
    assert "best_model_repository/m/1/model.py" in before
    monkeypatch.setattr(shutil, "copy2", copy_until_interrupted)
    tritune(*REPORT, "--objectives", "perf_latency_p99", status=130)
    assert files_in(user.folder) == before


def test_a_kill_leaves_no_part_of_a_repository_and_the_next_run_clears_up(user, tritune):
    script = "import os, shutil, sys; shutil.copy2 = lambda *_: os.kill(os.getpid(), 9)\n"
    script += "from tritune.coordinator.cli import main; main(sys.argv[1:])"
    assert subprocess.run([sys.executable, "-c", script, *REPORT], cwd=user.folder).returncode == -9
    assert [path.name[:17] for path in user.folder.iterdir()] == [".tritune-partial-"]
    tritune(*REPORT, "--skip-summary-reports")
    assert not list(user.folder.rglob(".tritune-partial-*"))


def test_a_repository_keeps_other_files_and_loses_outdated_ones(tmp_path):
    for subject, names in (("a", ["old", "kept"]), ("b", ["other"]), ("a", ["kept"])):
        with output.writing(tmp_path, [subject]) as tree:
            for name in names:
                tree.write(subject, ("best_model_repository", name, "1", "f"), subject.encode())
        (tmp_path / "best_model_repository/notes").write_text("mine")
    assert files_in(tmp_path / "best_model_repository") == {"kept/1/f": b"a", "other/1/f": b"b", "notes": b"mine"}


@pytest.mark.parametrize("locked", ["out", "out/results", "checkpoints"])
def test_a_folder_without_write_permission_is_refused_before_the_sweep(user, locked):
    sleeper(user.models)
    (user.folder / locked).mkdir(parents=True, mode=0o555)
    without_override = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if without_override and (not shutil.which("setpriv") or subprocess.run([*without_override, "true"]).returncode):
        pytest.skip("root cannot give up its right to write anywhere")
    words = ["-m", "tritune.coordinator", "profile", "-m", "models", "--profile-models", "m", "-e", "out"]
    done = subprocess.run([*without_override, sys.executable, *words], cwd=user.folder, capture_output=True, text=True)
    assert done.returncode == 2 and f"{locked} cannot be written: Permission denied" in done.stderr


def test_a_table_holds_no_control_character():
    assert as_csv([["a\x1b[2Jb\x9b\x00", "\t=1", "two\r\nlines", "é"]]).decode() == "a?[2Jb??,?=1,two??lines,é\n"
