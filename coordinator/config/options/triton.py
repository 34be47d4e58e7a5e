"""The options that say how an agent gets its Triton."""

from dataclasses import dataclass
from typing import Any

from tritune.coordinator.config import tool_flags
from tritune.coordinator.config.kinds import (
    NAMES,
    PAIRS,
    PATH,
    PROGRAM,
    SWITCH,
    TEXT,
    choice,
)
from tritune.coordinator.config.options.declaration import IN_PROFILE_AND_MODEL, OptionGroup, option
from tritune.coordinator.config.tool_flags import Given


@dataclass(frozen=True)
class TritonOptions(OptionGroup):
    triton_launch_mode: str = option(
        choice("local", "docker", "remote", "c_api"),
        "local",
        "How Triton runs: as a child of the agent (`local`), in a container (`docker`), as a server that you started "
        "(`remote`), or inside perf_analyzer (`c_api`).",
    )
    triton_server_path: str = option(
        PROGRAM,
        "",
        "The tritonserver program on the agent's host. If not given: the one on PATH, or else the one that tritune "
        "installs.",
        modes="local docker c_api",
    )
    triton_server_flags: tuple[Given, ...] = option(
        tool_flags.SERVER_FLAGS, (), "Flags for tritonserver.", IN_PROFILE_AND_MODEL, modes="local docker"
    )
    triton_server_environment: dict[str, str] = option(
        PAIRS, {}, "Environment variables for tritonserver.", IN_PROFILE_AND_MODEL, modes="local docker c_api"
    )
    triton_output_path: str = option(PATH, "", "A file to which Triton's log is appended.", modes="local docker c_api")
    triton_install_path: str = option(
        PATH,
        "",
        "The folder that holds lib/libtritonserver.so. If not given: the folder of the tritonserver in use.",
        modes="c_api",
    )
    triton_grpc_endpoint: str = option(TEXT, "localhost:8001", "The gRPC address of a remote Triton.", modes="remote")
    triton_http_endpoint: str = option(
        TEXT,
        "localhost:8000",
        "The HTTP address of a remote Triton, which is used if `client_protocol` is http.",
        modes="remote",
    )
    triton_metrics_url: str = option(
        TEXT,
        "http://localhost:8002/metrics",
        "The metrics URL of a remote Triton, from which its GPU metrics are read.",
        modes="remote",
    )
    reload_model_disable: bool = option(
        SWITCH, False, "Load no configs on a remote Triton, and measure only what it already serves.", modes="remote"
    )
    triton_docker_image: str = option(
        TEXT,
        "nvcr.io/nvidia/tritonserver:26.09-py3",
        "The Docker image of Triton. It is pulled if the agent's host lacks it.",
        modes="docker",
    )
    triton_docker_mounts: tuple[str, ...] = option(
        NAMES,
        (),
        "A mount for Triton's container, as HOST_PATH:CONTAINER_PATH:MODE with a mode of ro or rw. It may be repeated.",
        modes="docker",
    )
    triton_docker_labels: dict[str, str] = option(PAIRS, {}, "Docker labels for Triton's container.", modes="docker")
    triton_docker_shm_size: str = option(
        TEXT, "", "The size of /dev/shm in Triton's container. If not given: 1g, which is 1 GB.", modes="docker"
    )
    triton_docker_args: dict[str, Any] = option(
        tool_flags.DOCKER_ARGUMENTS,
        {},
        "More arguments for Triton's container, as the Docker SDK's `containers.create` takes them.",
        IN_PROFILE_AND_MODEL,
        modes="docker",
    )
    cpu_only: bool = option(
        SWITCH, False, "Give the model only CPU instances, even on a host with a GPU.", IN_PROFILE_AND_MODEL
    )
