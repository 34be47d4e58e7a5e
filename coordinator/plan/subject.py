"""A subject is what is tuned as one: a model, a pipeline, or models that share a GPU."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tritune.common import model_config
from tritune.common.digest import digest
from tritune.common.engines import TRITON
from tritune.common.errors import suggest
from tritune.common.model_config import CONFIG_FILE, ModelConfig
from tritune.common.secrets import Secrets
from tritune.common.settings import Setting
from tritune.common.trial import Docker, Flag, Server, Settings, flag_values
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.output_paths import written_paths
from tritune.coordinator.plan import beside, engine_server, files, named_files
from tritune.coordinator.plan.beside import Beside
from tritune.coordinator.plan.inputs import Inputs, gather
from tritune.coordinator.plan.named_files import NamedFiles
from tritune.coordinator.plan.parts import Part, PartFinder
from tritune.coordinator.plan.repository import Repository
from tritune.coordinator.plan.server_writes import ServerWrites
from tritune.coordinator.traffic.request_log import read_log

_SHORTEST_LOAD_TIMEOUT_S = 20


@dataclass
class Subject:
    options: Options
    entries: dict[str, Options]  # The models that take requests from outside.
    repository: Repository | None = None
    inputs: dict[str, Inputs] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)  # Members before the models that call them.
    bundle: files.Bundle = field(default_factory=files.Bundle)
    inputs_hash: str = ""  # Of the input files as the user gave them.
    inputs_tree: str = ""  # Those that a server needs, such as certificates. A plan adds the input data.
    beside: Beside = field(default_factory=Beside)
    named_hash: str = ""  # Of the files that the default config names, outside the models' folders.
    _named: NamedFiles | None = None  # Set once the files are hashed.

    @functools.cached_property
    def server_writes(self) -> ServerWrites:
        return ServerWrites(Path(self.options.checkpoint_directory))

    @property
    def name(self) -> str:
        return ",".join(self.entries)

    @property
    def lead(self) -> Options:
        """Returns the first model's options, which settle what only one model can decide, such as the search mode."""
        return next(iter(self.entries.values()))

    @property
    def is_remote(self) -> bool:
        return self.is_triton and self.options.triton_launch_mode == "remote"

    @property
    def is_triton(self) -> bool:
        return self.lead.engine == TRITON

    @property
    def sends_files(self) -> bool:
        """An engine's weights may be huge, and the coordinator's own agent reads them where they are."""
        return not self.is_remote if self.is_triton else not engine_server.has_own_agent(self.options)

    @property
    def config_name(self) -> str:
        """Returns the value of Triton's `model-config-name`, if it has one."""
        return next(reversed(flag_values(self._server_flags(), "model-config-name")), "")

    def find_parts(self, served: Mapping[str, ModelConfig] | None = None) -> None:
        """Finds the models and their configs: in the repository, or in what a remote server has `served`."""
        if not self.is_triton:
            self.parts = {self.name: Part(self.name, self.lead, model_config.parse(), is_whole=True)}
            return
        self.parts = PartFinder(self.options, self.entries, self.repository, self.config_name, served).find()

    def _server_flags(self) -> tuple[Flag, ...]:
        if self.options.triton_launch_mode not in ("local", "docker"):
            return ()
        given = (one for model in self.entries.values() for one in model.triton_server_flags)
        return tuple(dict.fromkeys(Flag(one.name, one.value) for one in given))

    def hash_files(self) -> None:
        repository = Path(self.options.model_repository)
        # A remote server has its own copy, but an edit here still tells that it may have changed.
        bundle = self.bundle if self.sends_files else files.Bundle()
        for part in self.parts.values() if self.repository else ():
            part.tree = bundle.add_tree(files.model_files(repository / part.name, part.config_file))
        named = self._hash_named_files()
        if not self.is_triton:
            weights = engine_server.model_sources(self.lead)
            # A folder that is served where it lies may get files of the server's own, which do not count.
            is_served_in_place = not self.sends_files and None in weights.values()
            tree = named.hash_of([("", self.server().model_path)]) if is_served_in_place else ""
            self.parts[self.name].tree = tree or (bundle.add_tree(weights) if weights else "")
            if self.sends_files and (configs := engine_server.config_sources(self.lead)):
                self.beside = Beside(trees=(self.bundle.add_tree(configs),))
        if self.repository and not self.is_remote:
            self.beside = beside.find(list(self.parts.values()), self.repository, self.server(), self.bundle)
        sources = {path: source for one in self.inputs.values() for path, source in one.sources.items()}
        self.inputs_hash = files.Bundle().add_tree(sources) if sources else ""
        sources = {path: source for one in self.inputs.values() for path, source in one.other_sources.items()}
        self.inputs_tree = self.bundle.add_tree(sources) if sources else ""

    def with_file_hashes(self, settings: Sequence[Setting]) -> Sequence[Setting]:
        return list(map(self._named.stamped, settings)) if self._named else settings

    def _hash_named_files(self) -> NamedFiles:
        options, server = self.options, self.server()
        folders = [part.folder for part in self.parts.values() if part.folder]
        ours = [path for path, _ in written_paths(options)] + [Path(one) for one in [options.config_file] if one]
        mounts = server.docker.mounts if server.docker else ()
        named = self._named = NamedFiles(self.server_writes, [Path.cwd(), *folders], [*ours, *folders], mounts)
        words = [word for place, word in enumerate(server.command) if place or "/" in word]  # Or it is on PATH.
        values = [*named_files.in_words(words), *((flag.name, flag.value) for flag in server.flags)]
        # Of Triton's PYTHONPATH, only the modules that a model imports count.
        values += [pair for pair in server.environment.items() if pair[0] != "PYTHONPATH" or not self.is_triton]
        for part in self.parts.values():
            values += named_files.in_model(part)
            named.hash_of(named_files.in_section("", part.options.tune))  # Now, before any server can write to them.
        self.named_hash = named.hash_of(values)
        return named

    def server(self, streams: bool = False) -> Server:
        if not self.is_triton:
            return engine_server.server_of(self.lead)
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
        is_here = mode in ("local", "c_api") and engine_server.has_own_agent(options)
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

    def server_without_secrets(self) -> Server:
        """Returns the server as it may be stored, hashed and shown."""
        return Secrets().hide_server(self.server(), os.environ)

    def settings(self) -> Settings:
        options, lead = self.options, self.lead
        return Settings(
            start_timeout_s=options.client_max_retries,
            load_timeout_s=lead.model_load_timeout or max(lead.perf_analyzer_timeout, _SHORTEST_LOAD_TIMEOUT_S),
            perf_timeout_s=lead.perf_analyzer_timeout,
            max_adjusts=lead.perf_analyzer_max_auto_adjusts,
            sample_interval_s=options.monitoring_interval,
            idle_s=options.duration_seconds,
            always_watch_gpus=options.always_report_gpu_metrics,
            send_perf_log=options.perf_output or bool(options.perf_output_path),
            send_triton_log=bool(options.triton_output_path),
        )

    def context(self) -> str:
        """Returns a digest of what decides a result besides variant, load and hardware.

        Its parts are spelt out, as stored keys depend on it.
        """
        server = self.server_without_secrets()  # A changed secret changes no result.
        docker = server.docker or Docker()
        hub_name = "" if any(part.tree for part in self.parts.values()) else server.model_path
        names_gpus = any(model_config.gpus_needed(part.config) for part in self.parts.values())
        loads = [
            (
                sorted((flag.name, flag.value) for flag in Secrets().hide_flags(self.inputs[name].flags)),
                (
                    model.model_type,
                    model.input_length_stddev,
                    model.prompt_count,
                    model.prompt_seed,
                    model.token_output,
                    *[model.output_length_stddev, model.shared_prefix_length]
                    * bool(model.output_length_stddev or model.shared_prefix_length),
                ),
            )
            for name, model in self.entries.items()
        ]
        command = self._named.steady(server.command) if self._named else server.command
        of_an_engine = [server.engine, command, hub_name, self.named_hash or files.Bundle().add_tree({})]
        return digest(
            sorted((part.name, part.tree) for part in self.parts.values()),
            self.inputs_hash,
            loads,
            (server.launch_mode, server.protocol, server.endpoint, server.environment),
            sorted((flag.name, flag.value) for flag in server.flags),
            (docker.image, docker.mounts, docker.shm_size, docker.arguments_json),
            self.options.always_report_gpu_metrics,
            *self.beside.hashes,
            *["own gpus"] * (bool(self.lead.gpu_counts) and names_gpus),  # 0.1.0 measured these on other GPUs.
            *(inputs.log.digest for inputs in self.inputs.values() if inputs.log),
            *filter(None, [self.named_hash]) if self.is_triton else of_an_engine,
        )


def subjects(options: Options, warn: Warn) -> list[Subject]:
    """Returns the subjects to tune, checked as far as they can be without a Triton.

    Files are not hashed yet, so that bad input ends quickly.
    """
    where, outputs = options.given.get("model_repository", ""), [path for path, _ in written_paths(options)]
    models = options.profile_models
    is_triton = all(model.engine == TRITON for model in models.values())
    repository = (
        Repository(options.model_repository, where, outputs) if options.model_repository and is_triton else None
    )
    groups = [models] if options.run_config_profile_models_concurrently_enable else [{k: v} for k, v in models.items()]
    found, read_once = [], functools.cache(read_log)  # Several models may have one log.
    for group in groups:
        subject = Subject(options, group, repository)
        subject.find_parts()
        if callees := ", ".join(part.name for part in subject.parts.values() if part.is_guessed):
            warn(
                f"'{subject.name}' seems to call {callees}, so all are tuned as one. If it calls other models, name "
                "those under bls_composing_models."
            )
        if subject.config_name and all(part.config_file == CONFIG_FILE for part in subject.parts.values()):
            warn(f"'{subject.name}' has no configs/{subject.config_name}.pbtxt, so Triton takes its {CONFIG_FILE}.")
        for index, (name, model) in enumerate(group.items()):
            log = (
                read_once(Path(model.traffic), model.traffic_unit, model.traffic_resolution, model.traffic_columns)
                if model.traffic
                else None
            )
            for doubt in log.about.doubts if log else ():
                warn(f"{model.traffic}: {doubt}")
            subject.inputs[name] = gather(model, subject.parts[name].config, str(index), log, warn)
        found.append(subject)
    known = {name for subject in found for name in subject.parts}
    for option in ("ensemble_composing_models", "cpu_only_composing_models") if repository else ():
        for name in getattr(options, option):
            if name not in known:
                warn(f"'{name}' in {option} has no effect here: no model calls it. {suggest(name, known)}")
    return found
