"""Models of a Triton repository that are tuned as one."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tritune.common import completion, model_config
from tritune.common.engines import CONFIG_FILE
from tritune.common.errors import suggest
from tritune.common.hardware import Hardware
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Docker, Flag, ModelSetup, Server, flag_values
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.output_paths import written_paths
from tritune.coordinator.engines.engine import Engine
from tritune.coordinator.engines.triton.configs import for_host
from tritune.coordinator.engines.triton.whole_engines import SPACES
from tritune.coordinator.plan import files
from tritune.coordinator.plan.named_files import Named, in_file, in_section
from tritune.coordinator.plan.subject import Subject
from tritune.coordinator.plan.triton import beside, installed_backends
from tritune.coordinator.plan.triton.inputs import TritonInputs, gather
from tritune.coordinator.plan.triton.parts import Part, PartFinder
from tritune.coordinator.plan.triton.repository import Repository, model_files
from tritune.coordinator.traffic.request_log import RequestLog


class TritonSubject(Subject):
    inputs: dict[str, TritonInputs]
    learns_from_inspection = True

    def __init__(
        self,
        engine: Engine,
        options: Options,
        entries: dict[str, Options],
        repository: Repository | None,
        logs: Mapping[str, RequestLog],
        warn: Warn,
    ) -> None:
        super().__init__(options, entries)
        self.engine, self.repository = engine, repository
        self.parts = self._find_parts(None)  # Members before the models that call them.
        if callees := ", ".join(part.name for part in self.parts.values() if part.is_guessed):
            warn(
                f"'{self.name}' seems to call {callees}, so all are tuned as one. If it calls other models, name "
                "those under bls_composing_models."
            )
        if self.config_name and all(part.config_file == CONFIG_FILE for part in self.parts.values()):
            warn(f"'{self.name}' has no configs/{self.config_name}.pbtxt, so Triton takes its {CONFIG_FILE}.")
        self.inputs = {
            name: gather(model, self.parts[name].config, str(index), logs.get(name), warn)
            for index, (name, model) in enumerate(entries.items())
        }

    @property
    def models(self) -> dict[str, Options]:
        return {name: part.options for name, part in self.parts.items()}

    @property
    def is_remote(self) -> bool:
        return self.options.triton_launch_mode == "remote"

    @property
    def is_known_from_files(self) -> bool:
        return not self.is_remote and all(part.config.input for part in self.parts.values())

    @property
    def config_name(self) -> str:
        """Returns the value of Triton's `model-config-name`, if it has one."""
        return next(reversed(flag_values(self._server_flags(), "model-config-name")), "")

    def server(self, streams: bool = False) -> Server:
        options, models = self.options, list(self.entries.values())
        mode = options.triton_launch_mode
        protocol = "grpc" if streams or mode == "c_api" else self.lead.client_protocol
        environment = {key: value for model in models for key, value in model.triton_server_environment.items()}
        client_flags = [f for f in next(iter(self.inputs.values())).flags if f.name.startswith(("ssl-", "http-header"))]
        docker = Docker(
            options.triton_docker_image,
            options.triton_docker_mounts,
            options.triton_docker_labels,
            options.triton_docker_shm_size,
            json.dumps(self.lead.triton_docker_args, sort_keys=True),
        )
        endpoint = options.triton_grpc_endpoint if protocol == "grpc" else options.triton_http_endpoint
        if protocol == "http" and any(flag.name.startswith("ssl-https") for flag in client_flags):
            endpoint = "https://" + endpoint.split("://")[-1]
        remote = self.is_remote
        is_here = mode in ("local", "c_api") and options.has_own_agent
        return Server(
            launch_mode=mode,
            protocol=protocol,
            flags=self._server_flags(),
            environment={} if remote else environment,
            triton_path=options.triton_server_path,
            perf_analyzer_path=options.perf_analyzer_path,
            install_path=options.triton_install_path,
            endpoint=endpoint.removeprefix("http://").rstrip("/") if remote else "",
            metrics_url=options.triton_metrics_url if remote else "",
            keep_loaded=remote and options.reload_model_disable,
            client_flags=tuple(client_flags),
            docker=docker if mode == "docker" else None,
            gpus=() if remote or options.gpus == ("all",) else options.gpus,
            local_folder=os.getcwd() if is_here else "",
            local_repository=os.path.realpath(options.model_repository) if is_here else "",
        )

    def default_configs(self) -> list[str]:
        return [model_config.render(part.config) for part in self.parts.values()]

    def default_setups(self, hardware: Hardware) -> tuple[ModelSetup, ...]:
        if self.is_remote:  # Its default is whatever it serves.
            return tuple(ModelSetup(name) for name in self.parts)
        return self.setups([part.config for part in self.parts.values()], hardware)

    def setups(self, configs: Sequence[ModelConfig], hardware: Hardware, gpu_count: int = 0) -> tuple[ModelSetup, ...]:
        has_gpu = bool(hardware.gpus) or self.is_remote
        return tuple(
            ModelSetup(
                name,
                model_config.render(for_host(config, has_gpu, gpu_count)),
                "" if self.is_remote else self.trees.get(name, ""),
            )
            for name, config in zip(self.parts, configs, strict=True)
        )

    def take_served(self, configs: Mapping[str, str]) -> None:
        if self.is_remote:
            self.parts = self._find_parts({name: model_config.parse(text) for name, text in configs.items()})
            self.hash_files()

    def fell_back_to_cpu(self, configs: Mapping[str, str]) -> bool:
        pairs = ((part.config, model_config.parse(configs.get(name, ""))) for name, part in self.parts.items())
        return any(completion.fell_back_to_cpu(asked, served) for asked, served in pairs)

    def check_installed(self) -> None:
        if self.options.has_own_agent:
            installed_backends.check(self.server(), self.parts.values(), self.entries)

    def _find_parts(self, served: Mapping[str, ModelConfig] | None) -> dict[str, Part]:
        """Finds the models and their configs: in the repository, or in what a remote server has `served`."""
        return PartFinder(self.options, self.entries, self.repository, self.config_name, served).find()

    def _server_flags(self) -> tuple[Flag, ...]:
        if self.options.triton_launch_mode not in ("local", "docker"):
            return ()
        given = (one for model in self.entries.values() for one in model.triton_server_flags)
        return tuple(dict.fromkeys(Flag(one.name, one.value) for one in given))

    def _hash_models(self) -> None:
        parts, server = list(self.parts.values()), self.server()
        # A remote server has its own copy, but an edit here still tells that it may have changed.
        bundle = files.Bundle() if self.is_remote else self.bundle
        for part in parts if self.repository else ():
            folder = Path(self.options.model_repository, part.name)
            self.trees[part.name] = bundle.add_tree(model_files(folder, part.config_file))
        values = [(flag.name, flag.value) for flag in server.flags]
        # Of PYTHONPATH, only the modules that a model imports count.
        values += [pair for pair in server.environment.items() if pair[0] != "PYTHONPATH"]
        values += [value for part in parts for value in _values_in(part)]
        self._hash_named_files(values, [part.folder for part in parts if part.folder])
        if self.repository and not self.is_remote:
            self.beside = beside.find(parts, self.repository, server, self.bundle)

    def _own_context(self, server: Server) -> list[object]:
        own: list[object] = []
        if self.lead.gpu_counts and any(model_config.gpus_needed(part.config) for part in self.parts.values()):
            own.append("own gpus")  # 0.1.0 measured these on other GPUs.
        return [*own, *self._log_digests(), *filter(None, [self.named_hash])]


def triton_subjects(
    engine: Engine, options: Options, groups: list[dict[str, Options]], logs: Mapping[str, RequestLog], warn: Warn
) -> list[TritonSubject]:
    """Returns a subject for each group of models."""
    where, outputs = options.given.get("model_repository", ""), [path for path, _ in written_paths(options)]
    repository = Repository(options.model_repository, where, outputs) if options.model_repository else None
    found = [TritonSubject(engine, options, group, repository, logs, warn) for group in groups]
    known = {name for subject in found for name in subject.parts}
    for option in ("ensemble_composing_models", "cpu_only_composing_models") if repository else ():
        for name in getattr(options, option):
            if name not in known:
                warn(f"'{name}' in {option} has no effect here: no model calls it. {suggest(name, known)}")
    return found


def _values_in(part: Part) -> Iterator[Named]:
    """Yields a Triton model's parameters, and the values in the files of settings that an engine or `tune` reads."""
    yield from sorted((name, value.string_value) for name, value in part.config.parameters.items())
    yield from in_section("", part.options.model_config_parameters)
    if part.folder:
        tuned = {part.folder / name.strip() for name in _tuned_files(part.options.tune)}
        for path in sorted({*tuned, *(path for name in SPACES for path in part.folder.glob(f"[0-9]*/{name}"))}):
            yield from in_file(path)


def _tuned_files(section: Node | None) -> Iterator[str]:
    """Yields the PATH of each `file:PATH:KEY`."""
    for path, child in section.value.items() if section and isinstance(section.value, dict) else ():
        if path.startswith("file:"):
            yield path.split(":")[1]
        elif path == "file" and isinstance(child.value, dict):
            yield from (name.partition(":")[0] for name in child.value)
        yield from _tuned_files(child)
