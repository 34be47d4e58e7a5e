"""Flags that are passed on: to perf_analyzer, to Triton and to Docker; and GenAI-Perf's, which are translated."""

import re
from typing import Any, NamedTuple

from tritune.common.errors import nearest, suggest
from tritune.coordinator.config import kinds
from tritune.coordinator.config.kinds import SCALAR, Kind
from tritune.coordinator.config.nodes import Node, Warn


class Given(NamedTuple):
    name: str
    value: str  # Empty for a switch.
    where: str


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


PERF_FILES = _names("""input-data request-intervals ssl-grpc-root-certifications-file ssl-grpc-private-key-file
    ssl-grpc-certificate-chain-file ssl-https-ca-certificates-file ssl-https-client-certificate-file
    ssl-https-private-key-file""")
_PERF_SWITCHES = _names("async sync streaming serial-sequences ssl-grpc-use-ssl collect-metrics extra-verbose")
_PERF_NUMBERS = _names("""measurement-interval measurement-request-count max-threads max-trials percentile
    num-of-sequences sequence-length string-length output-shared-memory-size metrics-interval model-version""")
_PERF_VALUES = _names("""shape string-data shared-memory measurement-mode stability-percentage request-distribution
    sequence-id-range sequence-length-variation grpc-compression-algorithm model-signature-name http-header
    ssl-https-verify-peer ssl-https-verify-host ssl-https-client-certificate-type ssl-https-private-key-type
    metrics-url bls-composing-models input-tensor-format output-tensor-format request-parameter trace-level
    trace-rate trace-count log-frequency warmup-request-count""")
# These stand for options of ours.
PERF_OPTIONS = {
    "concurrency-range": "concurrency",
    "request-rate-range": "request_rate",
    "batch-size": "batch_sizes",
    "protocol": "client_protocol",
}
_PERF_WITHOUT_EFFECT = {
    **dict.fromkeys(
        _names("model-name url service-kind triton-server-directory model-repository"), "the launch mode sets it"
    ),
    **dict.fromkeys(("verbose", "verbose-csv"), "it is always on"),
    **dict.fromkeys(("latency-report-file", "profile-export-file"), "each point's figures go to the tables"),
    **dict.fromkeys(("binary-search", "latency-threshold"), "the search chooses the loads; use latency_budget"),
    "request-count": "perf_analyzer then divides by whole seconds, and reports a wrong throughput",
}
_PERF_KNOWN = (*PERF_FILES, *_PERF_SWITCHES, *_PERF_NUMBERS, *_PERF_VALUES, *PERF_OPTIONS, *_PERF_WITHOUT_EFFECT)

_SERVER_SWITCHES = ("disable-auto-complete-config",)
_SERVER_BOOLEANS = _names("""log-info log-warning log-error exit-on-error strict-readiness strict-model-config
    model-namespacing enable-peer-access allow-metrics allow-gpu-metrics allow-cpu-metrics grpc-use-ssl
    grpc-use-ssl-mutual grpc-keepalive-permit-without-calls allow-client-shm""")
_SERVER_VALUES = _names("""exit-timeout-secs log-verbose log-format model-config-name model-load-thread-count
    model-load-retry-count http-header-forward-pattern http-thread-count http-restricted-api
    grpc-header-forward-pattern grpc-infer-allocation-pool-size grpc-server-cert grpc-server-key grpc-root-cert
    grpc-infer-response-compression-level grpc-keepalive-time grpc-keepalive-timeout
    grpc-http2-max-pings-without-data grpc-http2-min-recv-ping-interval-without-data grpc-http2-max-ping-strikes
    grpc-max-connection-age grpc-max-connection-age-grace grpc-restricted-protocol metrics-interval-ms
    metrics-config trace-config backend-directory backend-config repoagent-directory cache-config cache-directory
    rate-limit rate-limit-resource pinned-memory-pool-byte-size cuda-memory-pool-byte-size
    cuda-virtual-address-size min-supported-compute-capability buffer-manager-thread-count host-policy
    model-load-gpu-limit response-cache-byte-size trace-file trace-level trace-rate trace-count
    trace-log-frequency""")
SERVER_WITHOUT_EFFECT = {
    **dict.fromkeys(
        _names("""http-port grpc-port metrics-port http-address grpc-address metrics-address allow-http allow-grpc
        reuse-http-port reuse-grpc-port allow-sagemaker sagemaker-port sagemaker-safe-port-range
        sagemaker-thread-count allow-vertex-ai vertex-ai-port vertex-ai-thread-count vertex-ai-default-model"""),
        "Triton gets free ports on loopback",
    ),
    **dict.fromkeys(
        _names("id model-repository model-store model-control-mode load-model repository-poll-secs"),
        "tritune loads each config itself",
    ),
    "log-file": "failures are explained from the log; use triton_output_path",
}
SERVER_KNOWN = (*_SERVER_SWITCHES, *_SERVER_BOOLEANS, *_SERVER_VALUES, *SERVER_WITHOUT_EFFECT)
_SERVER_ALIASES = {"buffer-management-thread-count": "buffer-manager-thread-count"}

_DOCKER_LISTS = _names("blkio_weight_device cap_add cap_drop environment labels ulimits volumes")
_DOCKER_SWITCHES = _names("init oom_kill_disable privileged use_config_proxy")
_DOCKER_NUMBERS = _names("""blkio_weight cpu_count cpu_percent cpu_period cpu_quota cpu_rt_period cpu_shares nano_cpus
    oom_score_adj pids_limit""")
_DOCKER_VALUES = _names("""cgroup_parent cgroupns cpuset_cpus cpuset_mems domainname entrypoint hostname init_path
    ipc_mode isolation kernel_memory mac_address mem_limit mem_reservation memswap_limit network network_mode
    pid_mode platform runtime shm_size stop_signal user userns_mode uts_mode volume_driver working_dir""")
_DOCKER_WITHOUT_EFFECT = {
    **dict.fromkeys(("image", "command"), "use triton_docker_image and triton_server_flags"),
    **dict.fromkeys(("publish_all_ports", "network_disabled"), "Triton's ports are published on loopback only"),
    **dict.fromkeys(
        _names("name auto_remove remove detach stdin_open stdout stderr stream tty version"),
        "tritune names, watches and removes each container itself",
    ),
}

# GenAI-Perf's flags, old and new, and the options of ours that they stand for.
GENAI_OPTIONS = {
    **dict.fromkeys(("input-tokens-mean", "synthetic-input-tokens-mean"), "input_length"),
    **dict.fromkeys(("input-tokens-stddev", "synthetic-input-tokens-stddev"), "input_length_stddev"),
    **dict.fromkeys(("expected-output-tokens", "output-tokens-mean"), "output_length"),
    **dict.fromkeys(("num-of-output-prompts", "num-prompts"), "prompt_count"),
    "random-seed": "prompt_seed",
    "input-file": "prompts_file",
}
_GENAI_ALREADY_SO = {
    "streaming": ("true",),
    "backend": ("vllm", "tensorrtllm", "trtllm"),
    "service-kind": ("triton",),
    "input-type": ("synthetic", "file"),
    "prompt-source": ("synthetic",),
}
_GENAI_REFUSED = {
    "endpoint": "only Triton's own gRPC API is measured",
    "url": "use triton_launch_mode: remote and triton_grpc_endpoint",
    "input-dataset": "nothing is downloaded; save the prompts, and give prompts_file",
    "tokenizer": "tokens are counted from the responses; see token_output",
}


def _known_flags(node: Node, warn: Warn, tool: str, known: tuple[str, ...], unused: dict[str, str]) -> dict[str, Node]:
    flags = {}
    for key, child in node.mapping(f"a section of {tool}'s flags").items():
        name = key.lstrip("-").replace("_", "-")
        name = _SERVER_ALIASES.get(name, name)
        if name in unused:
            warn(f"{tool}'s '{name}' has no effect here: {unused[name]}.")
            continue
        if name not in known:
            if nearest(name, known, cutoff=0.75) or not re.fullmatch(r"[a-z][a-z0-9-]{2,}", name):
                raise child.error(f"{tool} has no flag '{key}'. {suggest(name, known)}")
            warn(f"{child.where}: tritune does not know {tool}'s flag '{name}', and passes it on as it is.")
        flags[name] = child
    return flags


def _values(node: Node) -> list[str]:
    return [item.text("a value") for item in (node.value if isinstance(node.value, list) else [node])]


def _is_on(node: Node) -> bool:
    return node.value is None or all(kinds.read_switch(Node(value, node.where)) for value in _values(node))


def _read_shapes(node: Node) -> list[str]:
    if isinstance(node.value, dict):
        return [f"{name}:{','.join(_values(child))}" for name, child in node.value.items()]
    if isinstance(node.value, list) and any(isinstance(item.value, dict) for item in node.value):
        return [shape for item in node.value for shape in _read_shapes(item)]
    # Within brackets YAML splits `IN:1,16` at the comma.
    text = re.sub(r"\s+(?=\d+(?:[\s,]|$))", ",", re.sub(r"\s*([,:])\s*", r"\1", " ".join(_values(node))))
    return re.split(r"\s+|,(?=[^,\s]*:)", text.strip())


def _read_perf_flags(node: Node, warn: Warn) -> tuple[Given, ...]:
    flags = []
    for name, child in _known_flags(node, warn, "perf_analyzer", _PERF_KNOWN, _PERF_WITHOUT_EFFECT).items():
        if name in _PERF_SWITCHES or (name not in _PERF_KNOWN and str(child.value).lower() in ("true", "none")):
            values = [""] if _is_on(child) else []
        elif name == "shape":
            values = _read_shapes(child)
            if bad := next(
                (shape for shape in values if not re.fullmatch(r".+:[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", shape)),
                None,
            ):
                raise child.error(f"'{bad}' is not a shape. Write NAME:SIZE,SIZE, such as INPUT0:1,16.")
            values = list(filter(None, values))
        elif name in _PERF_NUMBERS:
            values = [str(kinds.read_number(child, 1, 10**12, whole=True))]
        elif name in PERF_FILES:
            made_up = ("zero", "random") if name == "input-data" else ()
            values = [x if x in made_up else kinds.read_path(Node(x, child.where)) for x in _values(child)]
        else:
            values = [value for value in _values(child) if value]
        flags += [Given(name, value, child.where) for value in values]
    return tuple(flags)


def read_server_flags(node: Node, warn: Warn) -> tuple[Given, ...]:
    flags = []
    for name, child in _known_flags(node, warn, "Triton", SERVER_KNOWN, SERVER_WITHOUT_EFFECT).items():
        if name in _SERVER_SWITCHES:
            values = [""] if _is_on(child) else []
        elif name in _SERVER_BOOLEANS:
            values = [str(_is_on(child)).lower()]
        elif name == "log-verbose":  # A level, though people write it as a switch.
            on = kinds.truth(child.text("a level"))
            values = [str(kinds.read_number(child, whole=True) if on is None else int(on))]
        elif name.endswith(("-cert", "-key", "-directory", "-file")):  # Triton does not run in the user's folder.
            values = [kinds.read_path(child)]
        else:
            values = [value for value in _values(child) if value]
        flags += [Given(name, value, child.where) for value in values]
    return tuple(flags)


def _read_docker_arguments(node: Node, warn: Warn) -> dict[str, Any]:
    given = node.mapping("a section of Docker's arguments")
    known = (*_DOCKER_LISTS, *_DOCKER_SWITCHES, *_DOCKER_NUMBERS, *_DOCKER_VALUES, *_DOCKER_WITHOUT_EFFECT)
    kinds.check_keys(given, known, "Docker argument")
    arguments: dict[str, Any] = {}
    for name, child in given.items():
        if name in _DOCKER_WITHOUT_EFFECT:
            warn(f"Docker's '{name}' has no effect here: {_DOCKER_WITHOUT_EFFECT[name]}.")
        elif name in _DOCKER_LISTS:
            arguments[name] = _values(child)
            if name == "ulimits" and not all(re.fullmatch(r"[a-z]+=-?\d+(:-?\d+)?", one) for one in arguments[name]):
                raise child.error("write ulimits as Docker's flag has them, as in `[memlock=-1, nofile=1024:4096]`.")
        elif name in _DOCKER_SWITCHES:
            arguments[name] = _is_on(child)
        else:
            arguments[name] = (
                kinds.read_number(child, -1000, whole=True) if name in _DOCKER_NUMBERS else child.text("text")
            )
    return arguments


def _read_genai_flags(node: Node, _: Warn) -> tuple[Given, ...]:
    flags = []
    for key, child in node.mapping("a section of GenAI-Perf's flags").items():
        name, value = key.lstrip("-").replace("_", "-"), ",".join(_values(child)) if child.value else "true"
        if name in GENAI_OPTIONS:
            flags.append(Given(name, value, child.where))
        elif name in _GENAI_ALREADY_SO:
            if ("true" if kinds.truth(value) else value.lower()) not in _GENAI_ALREADY_SO[name]:
                raise child.error(f"genai_perf_flags '{name}' can only be {' or '.join(_GENAI_ALREADY_SO[name])} here.")
        else:
            reason = f"{_GENAI_REFUSED[name]}." if name in _GENAI_REFUSED else suggest(name, GENAI_OPTIONS)
            raise child.error(f"genai_perf_flags '{name}' has no counterpart here, so remove it: {reason}")
    return tuple(flags)


def _flags(read: Any, *known: str) -> Kind:
    return Kind(
        "YAML", read, kinds.section({name: {} for name in known}, others=kinds.listing(SCALAR)), is_section=True
    )


PERF_FLAGS = _flags(_read_perf_flags, *_PERF_KNOWN)
SERVER_FLAGS = _flags(read_server_flags, *SERVER_KNOWN)
DOCKER_ARGUMENTS = _flags(_read_docker_arguments, *_DOCKER_LISTS, *_DOCKER_SWITCHES, *_DOCKER_NUMBERS, *_DOCKER_VALUES)
GENAI_FLAGS = _flags(_read_genai_flags, *GENAI_OPTIONS, *_GENAI_ALREADY_SO)
