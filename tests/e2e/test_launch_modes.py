import http.server
import signal
import threading

import pytest

from tests.support.docker_engine import Engine
from tests.support.models import ensemble, sleeper
from tests.support.processes import wait_for
from tests.support.triton import own_triton
from tests.support.user import ONE_POINT
from tritune.agent.host import toolchain
from tritune.common import keys

TWO_INSTANCES = {"m": {"model_config_parameters": {"instance_group": [{"count": 2}]}}}
EXPLICIT = ("--model-control-mode=explicit", "--disable-auto-complete-config")


def remote(server, protocol="grpc"):
    return {
        "triton_launch_mode": "remote",
        "client_protocol": protocol,
        f"triton_{protocol}_endpoint": getattr(server, protocol),
        "triton_metrics_url": server.metrics_url,
    }


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_remote_server_ends_as_it_began(user, protocol):
    sleeper(user.models, own_ms=20)
    with own_triton(user.models, *EXPLICIT, "--load-model=m") as server:
        before = server.ask("models/m/config")
        user.profile(**remote(server, protocol), profile_models=TWO_INSTANCES, concurrency=4, model_repository=None)
        assert server.ask("models/m/config") == before
        default, tuned = sorted(map(float, user.column("Throughput (infer/sec)")))
        assert tuned > 1.6 * default
        # The override is gone too, so the owner's next load reads the file again.
        sleeper(user.models, own_ms=21)
        server.ask("repository/models/m/load", {"parameters": {}})
        assert server.ask("models/m/config")["parameters"]["own_ms"]["string_value"] == "21"


@pytest.mark.long
def test_a_remote_server_is_restored_after_ctrl_c_and_after_a_kill(user):
    sleeper(user.models)
    with own_triton(user.models, *EXPLICIT, "--load-model=m") as server:
        options = remote(server) | {"profile_models": TWO_INSTANCES, "concurrency": [1, 2, 3, 4]}

        def instances():
            return (server.ask("models/m/config") or {"instance_group": [{"count": 0}]})["instance_group"][0]["count"]

        sweep = user.start_profile(**options)
        wait_for(lambda: instances() == 2)
        sweep.process.send_signal(signal.SIGINT)
        sweep.finish(130)
        assert instances() == 1

        user.start_profile(**options)
        wait_for(lambda: instances() == 2)
        for process in user.marked.alive():
            process.suspend()
        user.marked.kill_all()
        assert "has been restored" in user.profile(**remote(server), **ONE_POINT)
        assert instances() == 1 and user.column("Instance Group") == ["1:CPU"]


def test_a_remote_ensemble_is_tuned_and_unloaded_again(user):
    ensemble(sleeper(sleeper(user.models, "a", own_ms=2), "b", own_ms=20), "m", ["a", "b"])
    with own_triton(user.models, *EXPLICIT) as server:
        members = {"b": TWO_INSTANCES["m"]}
        user.profile(
            **remote(server), **ONE_POINT, concurrency=4, ensemble_composing_models=members, model_repository=None
        )
        assert user.best()["members"]["b"]["instances"] == 2
        wait_for(
            lambda: all(entry.get("state") != "READY" for entry in server.ask("repository/index", {"ready": False}))
        )


@pytest.mark.long
def test_a_remote_server_without_model_control_says_so_and_gives_gpu_figures(user):
    class Metrics(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            figures = {"utilization": 0.5, "power_usage": 80, "memory_used_bytes": 2e9, "memory_total_bytes": 8e9}
            body = "".join(
                f'#\nnv_gpu_{name}{{gpu_uuid="GPU-far"}} {value:f}\n' for name, value in figures.items()
            ).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    sleeper(user.models)
    with own_triton(user.models, EXPLICIT[1]) as server, http.server.HTTPServer(("127.0.0.1", 0), Metrics) as metrics:
        threading.Thread(target=metrics.serve_forever, daemon=True).start()
        options = remote(server) | {"triton_metrics_url": f"http://127.0.0.1:{metrics.server_port}/metrics"}
        output = user.profile(**options, profile_models=TWO_INSTANCES, concurrency=1, always_report_gpu_metrics=True)
        assert "does not allow model control" in output and "--reload-model-disable" in output
        for table in ("metrics-model-gpu.csv", "metrics-server-only.csv"):
            (row,) = user.rows(table)
            assert (row["GPU UUID"], row["GPU Memory Usage (MB)"], row["GPU Utilization (%)"]) == (
                "GPU-far",
                "2000.0",
                "50.0",
            )
        assert "Did you mean 'm'" in user.profile(**options, profile_models="mm", model_repository=None, status=2)
        metrics.shutdown()
    assert "No Triton answers at" in user.profile(**options, status=1)


def test_tls_to_triton(user):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), keys._name("localhost")
    names = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    certificate = keys._certificate(name, name, key).add_extension(names, False).sign(key, hashes.SHA256())
    (user.folder / "cert.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    (user.folder / "key.pem").write_bytes(keys._private_pem(key))
    sleeper(user.models)
    user.profile(
        **ONE_POINT,
        triton_server_flags={"grpc-use-ssl": 1, "grpc-server-cert": "cert.pem", "grpc-server-key": "key.pem"},
        perf_analyzer_flags={"ssl-grpc-use-ssl": True, "ssl-grpc-root-certifications-file": "cert.pem"},
    )
    assert user.counts() == (1, 0, 0)


@pytest.mark.long
def test_c_api_runs_triton_inside_perf_analyzer(user):
    sleeper(user.models, own_ms=20)
    user.profile(triton_launch_mode="c_api", profile_models=TWO_INSTANCES, concurrency=4, perf_output_path="perf.log")
    assert "TRITON_C_API" in (user.folder / "perf.log").read_text()
    assert user.best()["metrics"]["perf_throughput"] == pytest.approx(100, rel=0.2)
    wait_for(lambda: not user.marked.alive())


def test_binaries_on_the_path_are_used_before_the_embedded_ones(user):
    tools = user.folder / "bin"
    tools.mkdir()
    for name, program in (("tritonserver", toolchain.tritonserver("")), ("perf_analyzer", toolchain.perf_analyzer(""))):
        variables = " ".join(f"{key}='{value}'" for key, value in program.environment.items())
        (tools / name).write_text(
            f'#!/bin/sh\ntouch "$0.ran"\n{variables} exec {program.path} {" ".join(program.arguments)} "$@"\n'
        )
        (tools / name).chmod(0o755)
    user.environment["PATH"] = f"{tools}:{user.environment['PATH']}"
    sleeper(user.models)
    assert "embedded" not in user.profile(**ONE_POINT)
    assert len(list(tools.glob("*.ran"))) == 2
    assert next(iter(user.summary()["models"]["m"]["hardware"].values()))["triton"].startswith("2.")


@pytest.fixture
def engine(user, tmp_path_factory):
    with Engine(path := tmp_path_factory.mktemp("d") / "s", dict(user.environment)) as made:
        user.environment["DOCKER_HOST"] = f"unix://{path}"
        yield made
        made.shutdown()


def test_docker_gets_the_options_and_publishes_on_loopback_only(user, engine):
    sleeper(user.models, needs_variable="INSIDE")
    user.profile(
        **ONE_POINT,
        triton_launch_mode="docker",
        triton_docker_image="example/triton:1",
        triton_docker_mounts=["/data:/data:ro"],
        triton_docker_labels={"team": "serving"},
        triton_docker_shm_size="1g",
        triton_docker_args={"mem_limit": "2g", "publish_all_ports": True},
        triton_server_environment={"INSIDE": "1"},
    )
    settings, host = engine.created[-1], engine.created[-1]["HostConfig"]
    assert user.counts() == (1, 0, 0)
    assert engine.pulled == ["example/triton:1"] and settings["Labels"]["team"] == "serving"
    assert (host["ShmSize"], host["Memory"]) == (2**30, 2**31) and "/data:/data:ro" in host["Binds"]
    assert {binding["HostIp"] for (binding,) in host["PortBindings"].values()} == {"127.0.0.1"}
    assert {"Name": "memlock", "Soft": -1, "Hard": -1} in host["Ulimits"] and host["LogConfig"]["Config"]["max-size"]
    assert not host.get("PublishAllPorts")
    caches = {bind for one in engine.created for bind in one["HostConfig"]["Binds"] if bind.endswith(":/root/.cache")}
    assert len(engine.created) > 1 and len(caches) == 1 and caches <= set(host["Binds"])
    assert not engine.containers


@pytest.mark.long
def test_a_container_numbers_its_gpus_from_0_and_keeps_the_users_own_cache(user, gpus, engine):
    boards = [gpus.add() for _ in range(4)]
    sleeper(user.models)
    options = {"triton_docker_mounts": ["/mine:/root/.cache/"], "cpu_only": True}
    environment = {"CUDA_VISIBLE_DEVICES": "3,1"}
    user.profile(**ONE_POINT, **options, triton_launch_mode="docker", triton_server_environment=environment)
    settings, host = engine.created[-1], engine.created[-1]["HostConfig"]
    assert host["DeviceRequests"][0]["DeviceIDs"] == [boards[3], boards[1]]
    assert {"CUDA_VISIBLE_DEVICES=1,0", "CUDA_DEVICE_ORDER=PCI_BUS_ID"} <= set(settings["Env"])
    assert [bind for bind in host["Binds"] if ".cache" in bind.split(":")[1]] == ["/mine:/root/.cache/"]


def test_no_container_outlives_a_killed_agent(user, engine):
    sleeper(user.models)
    agent = user.agent()
    user.start_profile("-v", **ONE_POINT, triton_launch_mode="docker", agent=agent.address).wait_for_text("warming up")
    assert engine.containers
    agent.stop()
    wait_for(lambda: not engine.containers, 20)
