"""The manifests, the Dockerfile and the systemd unit: their checkers, and the commands that they hold."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.support.models import sleeper
from tests.support.processes import Child

DEPLOY = Path(__file__).parents[2] / "deploy"
OBJECTS = {
    one["kind"]: one for path in DEPLOY.glob("kubernetes/*.yaml") for one in yaml.safe_load_all(path.read_text())
}
PROGRAMS = {"tritune": "tritune.coordinator", "tritune-agent": "tritune.agent"}


def container(kind):
    return OBJECTS[kind]["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("kind", OBJECTS)
def test_manifests_match_the_kubernetes_schema(kind):
    assert kubernetes_validate.validate(OBJECTS[kind], kubernetes_validate.latest_version(), strict=True)


def test_the_dockerfile_passes_hadolint():
    if not shutil.which("hadolint"):
        pytest.skip("hadolint is not installed")
    subprocess.run(["hadolint", DEPLOY / "Dockerfile"], check=True)


def test_the_unit_passes_systemd_analyze(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    unit = tmp_path / "tritune-agent.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/tritune/bin", str(Path(sys.executable).parent)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_the_commands_of_pods_image_and_unit_run_a_sweep(user, tritune, hosts):
    """The Service's name resolves to all three agents through the namespace's own hosts file."""

    def start(words, host):
        places = {"/etc/tritune": "keys", "%d": "keys", "/var/lib/tritune": f"state-{host.address}", "/work": "work"}
        pattern = "|".join(places)
        words = [
            re.sub(f"^(--[a-z-]+=)?({pattern})", lambda m: f"{m[1] or ''}{user.folder}/{places[m[2]]}", word)
            for word in words
        ]
        command = [sys.executable, "-m", PROGRAMS[Path(words[0]).name], *words[1:]]
        with_names = ["unshare", "--mount", "sh", "-c", 'mount --bind hosts /etc/hosts && exec "$@"', "-"]
        return Child([*host.prefix, *with_names, *command], user.environment, user.folder)

    (user.folder / "hosts").write_text(
        "".join(f"{host.address} {OBJECTS['Service']['metadata']['name']}\n" for host in hosts[1:])
    )
    tritune("keygen", "keys")
    sleeper(user.folder / "work/models")
    config = "profile_models: m\nrun_config_search_disable: true\nconcurrency: 1:6\nconfirm: 0\nslow_host_tolerance: 0"
    (user.folder / "work/sweep.yaml").write_text(config)
    pod = container("Deployment")
    image = yaml.safe_load(re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1])
    unit = shlex.split(re.search(r"^ExecStart=(.*)", (DEPLOY / "tritune-agent.service").read_text(), re.MULTILINE)[1])

    start(pod["readinessProbe"]["exec"]["command"], hosts[1]).finish(1)
    for words, host in zip((pod["command"], image, unit), hosts[1:], strict=True):
        start(words, host).wait_for_text("is listening")
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        start(pod[probe]["exec"]["command"], hosts[1]).finish()
    assert start(container("Job")["command"], hosts[0]).finish().count(" joined") == 3
    assert user.summary("work/out")["run"]["measured"] == 6
    assert OBJECTS["Service"]["spec"]["clusterIP"] == "None" and pod["resources"]["limits"]["nvidia.com/gpu"] == 1
