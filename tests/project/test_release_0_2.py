"""Checkpoints that release 0.2.0 wrote, one for each kind of sweep. Never change the files in tests/data."""

import json
import re
import shutil

import pytest

from tests.project.test_promises import DATA, contains
from tests.support.checkpoints import records_in
from tritune.coordinator.checkpoint import log

RELEASE = DATA / "release-0.2"
OF_TRITON = ["closed", "tuned", "capacity", "log", "pipeline", "together", "streaming"]
OF_ENGINES = ["engine", "running"]


def restore(user, kind):
    shutil.copytree(RELEASE / kind, user.folder, dirs_exist_ok=True)
    if kind == "pipeline":
        (user.models / "m/1").mkdir(exist_ok=True)  # An ensemble's version is an empty folder, which git does not keep.
    (user.folder / "checkpoints").mkdir()
    (user.folder / log.FILE_NAME).rename(user.folder / "checkpoints" / log.FILE_NAME)


def facts(value):
    """Leaves out the sentences for people, the scaling query, which was mended, and what each run works out anew."""
    if isinstance(value, dict):
        dropped = ("text", "headline", "query", "run", "timeline", "intervals")
        return {key: facts(own) for key, own in value.items() if key not in dropped}
    return list(map(facts, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("kind", OF_TRITON + OF_ENGINES)
def test_it_opens_whole_and_gives_the_same_answer(user, tritune, kind):
    scan, found = records_in(RELEASE / kind / log.FILE_NAME)
    assert not scan.damaged_bytes and not scan.torn_bytes and None not in found
    restore(user, kind)
    tritune("report", "--skip-detailed-reports", *(["-m", "models"] if kind in OF_TRITON else []))
    assert contains(user.summary(), facts(json.loads((RELEASE / kind / "summary.json").read_text())))


@pytest.mark.parametrize("kind", OF_TRITON)
def test_the_same_files_and_options_find_its_measurements(user, tritune, kind):
    restore(user, kind)
    stored = re.search(r"the checkpoint has (\d+) of them", tritune("profile", "-f", "config.yaml", "--dry-run"))
    assert int(stored[1]) >= json.loads((user.folder / "summary.json").read_text())["run"]["measured"]
