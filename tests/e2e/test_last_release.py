"""Release 0.2.0 itself, taken from git, with today's other half."""

import subprocess
from pathlib import Path

import pytest

from tests.support.models import sleeper
from tests.support.user import ONE_POINT
from tritune.common.about import version

RELEASE, ITS_VERSION = "7b5c1df", "0.2.0"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def release(user, monkeypatch):
    """The environment in which `tritune` is that release."""
    archive = subprocess.run(["git", "archive", "--prefix=release/tritune/", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=user.folder, check=True)
    (user.folder / "release/tritune/__init__.py").touch()
    (about := user.folder / f"release/tritune-{ITS_VERSION}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tritune\nVersion: {ITS_VERSION}\n")
    sleeper(user.models)
    monkeypatch.chdir(user.folder)  # The checkout has today's metadata, which an agent would find first.
    return {"PYTHONPATH": str(user.folder / "release")}


def check_error(output):
    (line,) = output.splitlines()
    assert line.startswith("error:") and "upgrade" in line and ITS_VERSION in line and version() in line


def test_its_agent_is_refused_with_both_versions(user, release):
    address = user.agent(environment=release).address
    check_error(user.profile(**ONE_POINT, agent=address, status=1))
    listing = user.run("agents", "--agent", address, status=1)
    assert f"upgrade the agent to {version()}" in listing.partition("error: No agent is usable")[2]


def test_its_coordinator_is_refused_with_both_versions(user, release):
    address = user.agent().address
    user.environment = user.environment | release
    check_error(user.profile(**ONE_POINT, agent=address, status=1))
