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
        choice("local", "docker", "remote", "c_api"), "local", "How each agent gets its Triton."
    )
    triton_server_path: str = option(
        PROGRAM,
        "",
        "On the agent's host. If not given: the one on PATH, or else the embedded one.",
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
        "The folder that holds lib/libtritonserver.so. If not given: that of the tritonserver in use.",
        modes="c_api",
    )
    triton_grpc_endpoint: str = option(
        TEXT, "localhost:8001", "The remote server, with the grpc protocol.", modes="remote"
    )
    triton_http_endpoint: str = option(
        TEXT, "localhost:8000", "The remote server, with the http protocol.", modes="remote"
    )
    triton_metrics_url: str = option(
        TEXT, "http://localhost:8002/metrics", "Where the remote server's GPU figures are.", modes="remote"
    )
    reload_model_disable: bool = option(
        SWITCH, False, "Load nothing on the remote server: measure only what it serves.", modes="remote"
    )
    triton_docker_image: str = option(
        TEXT, "nvcr.io/nvidia/tritonserver:26.09-py3", "The image, which is pulled if absent.", modes="docker"
    )
    triton_docker_mounts: tuple[str, ...] = option(
        NAMES, (), "Mounts, each HOST_PATH:CONTAINER_PATH:MODE; repeatable.", modes="docker"
    )
    triton_docker_labels: dict[str, str] = option(PAIRS, {}, "Labels for the containers.", modes="docker")
    triton_docker_shm_size: str = option(
        TEXT, "", "The size of the containers' /dev/shm; 1g if not given.", modes="docker"
    )
    triton_docker_args: dict[str, Any] = option(
        tool_flags.DOCKER_ARGUMENTS,
        {},
        "More arguments for the Docker SDK's `containers.create`.",
        IN_PROFILE_AND_MODEL,
        modes="docker",
    )
    cpu_only: bool = option(SWITCH, False, "Use CPU instances only.", IN_PROFILE_AND_MODEL)
