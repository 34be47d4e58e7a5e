"""Real agents with real Tritons: keys, discovery and faults."""

import secrets
import signal
import sys
import tempfile
import time

import psutil
import pytest

from tests.support.models import sleeper
from tests.support.processes import Child, wait_for
from tests.support.user import ONE_POINT
from tritune.coordinator.fleet import ray_errors

MANY = {
    "profile_models": {"m": {"model_config_parameters": {"max_batch_size": [1, 2, 3, 4]}}},
    "concurrency": [1, 2, 3],
}
UNCHECKED = {"slow_host_tolerance": 0}  # Other tests share these cores.


def test_keys_admit_only_their_own_coordinator(user, tritune):
    sleeper(user.models)
    tritune("keygen", "keys"), tritune("keygen", "others")
    assert {path.stat().st_mode & 0o777 for path in (user.folder / "keys").iterdir()} == {0o600}
    assert "exists" in tritune("keygen", "keys", status=2)
    locked, open_ = user.agent("locked", "--key", user.folder / "keys/agent.key"), user.agent("open")

    for agent, key, message in (
        (locked, None, "it needs a key"),
        (locked, "others/coordinator.key", "wrong key"),
        (locked, "keys/agent.key", "an agent's key"),
        (open_, "keys/coordinator.key", "it has no key"),
    ):
        output = user.profile(**ONE_POINT, agent=agent.address, key=key, status=2)
        assert output.count(message) == 1 and len(output.splitlines()) == 1, output
    listing = user.run("agents", "--agent", f"{locked.address},{open_.address}", "--key", "keys/coordinator.key")
    assert "locked" in listing and "free" in listing and "unusable: it has no key" in listing
    assert "serving" in user.run(
        "health", "--listen", locked.address, "--key", "keys/agent.key", command="tritune.agent"
    )
    assert "needs a key" in user.run("serve", "--listen", "10.1.2.3:7710", command="tritune.agent", status=2)
    assert "Cannot listen" in user.run("serve", "--listen", open_.address, command="tritune.agent", status=2)

    user.profile(**ONE_POINT, agent=locked.address.replace("127.0.0.1", "localhost"), key="keys/coordinator.key")
    assert user.summary()["run"]["by_agent"] == {"locked": 1}


def test_discovery_a_late_joiner_a_killed_agent_a_killed_coordinator_and_a_resume(user, tritune, hosts):
    sleeper(user.models)
    tritune("keygen", "keys"), tritune("keygen", "others")

    def agent(index, keys="keys"):
        return user.agent(
            f"host{index}", "--key", user.folder / keys / "agent.key", listen="0.0.0.0:7710", host=hosts[index]
        )

    first, _stranger = agent(1), agent(3, "others")
    options = MANY | UNCHECKED | {"discover": True, "key": "keys/coordinator.key", "host": hosts[0]}
    sweep = user.start_profile(**options)
    sweep.wait_for_text("inferences/s")
    second = agent(2)
    sweep.wait_for_text("on host2:")
    first.stop()
    sweep.wait_for_text("host1 (10.77.0.2:7710) was lost")
    assert "is writing to it" in tritune("status")
    sweep.stop()
    assert "wrong key" in sweep.output()

    user.profile(**options, skip_summary_reports=None)
    measured, reused, failed = user.counts()
    assert (measured + reused, failed, len(user.rows())) == (15, 0, 15) and reused >= 2
    assert "15 measurements" in user.summary_pdf()[0]
    listing = user.run("agents", "--key", "keys/coordinator.key", host=hosts[0])
    assert "host2" in listing and "wrong key" in listing and "host1" not in listing
    second.process.terminate()
    second.finish()


@pytest.mark.long
def test_a_cut_link_frees_the_host_and_it_is_used_again(user, tritune, hosts):
    sleeper(user.models)
    tritune("keygen", "keys")
    agent = user.agent("far", "--key", user.folder / "keys/agent.key", listen=f"{hosts[1].address}:7710", host=hosts[1])
    sweep = user.start_profile(
        **ONE_POINT, concurrency=[1, 2, 3, 4], agent=agent.address, key="keys/coordinator.key", host=hosts[0]
    )
    sweep.wait_for_text("inferences/s")
    hosts[1].link(False)
    sweep.wait_for_text("was lost", seconds=20)
    wait_for(lambda: not psutil.Process(agent.pid).children(), 30)
    hosts[1].link(True)
    assert "Waiting 60 s" in sweep.finish()
    assert user.counts() == (4, 0, 0)


@pytest.mark.long
def test_a_frozen_agent_loses_its_points_and_a_drained_one_finishes_its_own(user):
    sleeper(user.models)
    frozen, drained, steady = (user.agent(name) for name in ("frozen", "drained", "steady"))
    sweep = user.start_profile("-v", **MANY, **UNCHECKED, agent=[one.address for one in (frozen, drained, steady)])
    sweep.wait_for_text("frozen: warming up")
    frozen.process.send_signal(signal.SIGSTOP)
    sweep.wait_for_text("drained: warming up")
    drained.process.terminate()
    assert "Draining" in drained.finish()
    assert "frozen" in sweep.finish().split("was lost: silent")[0]
    by_agent = user.summary()["run"]["by_agent"]
    assert user.counts() == (15, 0, 0) and by_agent["drained"] >= 1 and "frozen" not in by_agent


@pytest.mark.long
def test_a_second_coordinator_is_told_who_holds_the_agent_or_its_gpu(user, gpus):
    gpus.add()
    sleeper(user.models)
    agent, neighbour = user.agent("one"), user.agent("two")
    sweep = user.start_profile(**ONE_POINT, concurrency=list(range(1, 30)), agent=agent.address, duration_seconds=0)
    sweep.wait_for_text("inferences/s")
    for other in (agent, neighbour):
        output = user.run(
            "profile", "-f", "config.yaml", "-s", "other", "--agent", other.address, "--agent-wait", "1", status=1
        )
        assert "busy" in output and f"process {sweep.pid}" in output
    assert f"Process {sweep.pid}" in user.run("profile", "-f", "config.yaml", status=2)
    assert "lost" not in sweep.output() and "failed" not in sweep.output()


def test_a_host_slower_than_its_class_is_named_and_left_out(user):
    sleeper(user.models, own_ms=15)
    slow, quick = user.agent("throttled", environment={"SLEEPER_SLOWDOWN": "3"}), user.agent("quick")
    output = user.profile(**ONE_POINT, concurrency=[1, 2, 3, 4, 5, 6], agent=[slow.address, quick.address])
    assert "throttled is slower than its class" in output
    assert user.summary()["run"]["by_agent"] == {"quick": 6}
    assert [host["agent"] for host in user.summary()["models"]["m"]["slow_hosts"]] == ["throttled"]


@pytest.fixture
def ray_folder(user):
    """Ray will not start where its folder names a running cluster, and the paths of its sockets must be short."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        user.environment["RAY_TMPDIR"] = folder
        yield
        user.marked.kill_all()


@pytest.mark.long
def test_a_ray_cluster_places_agents_and_survives_the_loss_of_a_node(user, hosts, ray_folder):
    def ray_node(host, *arguments):
        common = [f"--node-ip-address={host.address}", "--num-cpus=1", "--object-store-memory=100000000", "--block"]
        environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_NODE": host.address, "RAY_AUTH_TOKEN": token}
        node = user.start(
            "start", *common, *arguments, command="ray.scripts.scripts", host=host, environment=environment
        )
        node.wait_for_text("Ray runtime started", seconds=150)

    sleeper(user.models)
    token, wrong = secrets.token_hex(32), secrets.token_hex(32)
    (user.folder / "token").write_text(token + "\n")
    user.environment = {name: value for name, value in user.environment.items() if not name.startswith("RAY_AUTH")}
    user.environment["HOME"] = str(user.folder)  # Ray looks for a token there too.
    address = f"{hosts[0].address}:6379"
    without_token, user.environment = user.environment, user.environment | {"RAY_AUTH_MODE": "token"}
    user.environment["RAY_AUTH_TOKEN_PATH"] = "token"  # A relative path must hold for Ray's driver too.
    started = time.monotonic()
    unanswered = user.start_profile("-s", "unanswered", **ONE_POINT, ray=f"{hosts[3].address}:6379", host=hosts[0])
    ray_node(hosts[0], "--head", "--include-dashboard=false")
    for host in hosts[1:3]:
        ray_node(host, f"--address={address}", "--num-gpus=1")

    for settings, cause in (
        ({"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": token}, "Set RAY_AUTH_MODE=token"),
        ({"RAY_AUTH_MODE": "token"}, "there is no token"),
        ({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": wrong}, "refused the token in RAY_AUTH_TOKEN"),
    ):
        command = [*hosts[0].prefix, sys.executable, "-m", "tritune.coordinator", "profile", "-f", "config.yaml"]
        output = Child([*command, "--ray", address], without_token | settings, user.folder).finish(2)
        assert cause in output and "`ray get-auth-token`" in output and len(output.splitlines()) == 1, output
        assert token not in output and wrong not in output
    # Ray itself would try for many minutes.
    assert "No Ray cluster can be used" in unanswered.finish(1, seconds=max(1, started + 60 - time.monotonic()))

    sweep = user.start_profile(**MANY, **UNCHECKED, ray=address, host=hosts[0])
    sweep.wait_for_text(f"{hosts[2].address}-gpu0: ", seconds=150)
    for process in user.marked.alive():
        if process.info["environ"].get("RAY_NODE") == hosts[2].address:
            process.kill()
    sweep.finish()
    assert user.counts() == (15, 0, 0) and len(user.summary()["run"]["by_agent"]) == 2

    wait_for(lambda: not user.marked.agents(), 30)
    sweep = user.start_profile(
        **ONE_POINT, concurrency=list(range(4, 40)), ray=address, ray_max_agents=1, host=hosts[0]
    )
    sweep.wait_for_text("inferences/s", seconds=150)
    user.marked.agents()[0].kill()
    sweep.wait_for_text(" joined", count=2)
    sweep.stop()
    wait_for(lambda: not user.marked.agents() and not user.marked.alive("tritonserver"), 60)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("RAY_AUTH_TOKEN_PATH is set but file cannot be opened or is empty: /a", "is missing, empty or unreadable"),
        ("RPC error: Token authentication is enabled on this client, but it has no token or", "RAY_AUTH_MODE=disabled"),
        ("Token authentication is enabled but no authentication token was found.", "there is no token"),
        ("Invalid RAY_AUTH_MODE 'tokn': set it to 'token' or 'disabled'.", "Set it to token or disabled"),
    ],
)
def test_rays_other_refusals_name_their_cause(text, cause):
    error = ray_errors.about_token("head:6379", text, sends_token=True)
    assert error.exit_status == 2 and cause in str(error)


def test_rays_own_words_are_kept_whole_but_for_the_token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "hidden-word\n")
    text = f"Version mismatch:\n    Ray: {'2' * 300}\nwith hidden-word\n    Python: 3.10."
    assert ray_errors.about_token("head:6379", text, sends_token=True) is None
    message = str(ray_errors.unusable("head:6379", text))
    assert "Version mismatch: Ray: 222" in message and "Python: 3.10. Check" in message and "hidden" not in message


def test_a_token_that_makes_ray_abort_is_named_as_the_cause(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    for token, cause in (("hidden\nword\n", "has a line break"), ("hidden\n", "Ray's client ended: Killed")):
        (tmp_path / "token").write_text(token)
        message = str(ray_errors.ended("head:6379", "Killed hidden", sends_token=True))
        assert cause in message and "hidden" not in message
