"""A subject is what is tuned as one: a model, a pipeline, or models that share a GPU."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritune.common import completion, model_config
from tritune.common.digest import digest
from tritune.common.errors import InputError, suggest
from tritune.common.model_config import CONFIG_FILE, ModelConfig
from tritune.common.trial import Docker, Flag, Server, Settings, flag_values
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.output_paths import is_model, written_paths
from tritune.coordinator.engines.triton import backends
from tritune.coordinator.engines.triton.configs import default_config
from tritune.coordinator.plan import beside, files
from tritune.coordinator.plan.beside import Beside
from tritune.coordinator.plan.inputs import Inputs, gather
from tritune.coordinator.plan.mentions import Mentions
from tritune.coordinator.plan.repository import Repository

_SHORTEST_LOAD_TIMEOUT_S = 20


@dataclass
class Part:
    """Describes one model of a subject."""

    name: str
    options: Options
    config: ModelConfig  # As written, but for cpu_only.
    folder: Path | None = None  # None where its files are not at hand.
    config_file: str = CONFIG_FILE
    is_whole: bool = False  # Triton will add no tensor or batch size to its config.
    mentions: Mentions = field(default_factory=Mentions)
    tree: str = ""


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
    found_callees: list[str] = field(default_factory=list)  # Members of a BLS model that the user did not name.

    @property
    def name(self) -> str:
        return ",".join(self.entries)

    @property
    def lead(self) -> Options:
        """Returns the first model's options, which settle what only one model can decide, such as the search mode."""
        return next(iter(self.entries.values()))

    @property
    def is_remote(self) -> bool:
        return self.options.triton_launch_mode == "remote"

    @property
    def config_name(self) -> str:
        """Returns the value of Triton's `model-config-name`, if it has one."""
        return next(reversed(flag_values(self._server_flags(), "model-config-name")), "")

    def find_parts(self, served: Mapping[str, ModelConfig] | None = None) -> None:
        """Finds the models and their configs: in the repository, or in what a remote server has `served`."""
        self.parts, self.found_callees = {}, []
        for name, options in self.entries.items():
            for member, own in (options.bls_composing_models or self.options.bls_composing_models).items():
                if member not in self.entries:
                    self._visit(member, own.where, (name,), served)
            self._visit(name, options.where, (), served)

    def _visit(self, name: str, where: str, callers: tuple[str, ...], served: Mapping[str, ModelConfig] | None) -> None:
        if name in callers:
            cycle = " -> ".join((*callers[callers.index(name) :], name))
            raise InputError(f"The ensemble '{name}' calls itself: {cycle}. Remove one of these steps.")
        if name in self.parts:
            return
        config = self._config(name, where, served)
        for step in model_config.steps(config):
            self._visit(step, f"A step of the ensemble '{name}'", (*callers, name), served)
            size = self.parts[step].config.max_batch_size
            if 0 < size < config.max_batch_size:
                raise InputError(
                    f"'{step}' has a max_batch_size of {size}, below the {config.max_batch_size} of its ensemble "
                    f"'{name}', which Triton would not serve. Raise the member's, or lower the ensemble's."
                )
        repository, mentions = self.repository, Mentions()
        folder = repository.path / name if repository and name in repository.names else None
        if folder:
            mentions.read_files(path for _, path in files.walk(folder) if path)
            mentions.read_code("\n".join(f'"{one.string_value}"' for one in config.parameters.values()))
        for callee in self._callees(mentions, (*callers, name)):
            self.found_callees.append(callee)
            self._visit(callee, f"A model that '{name}' calls", (*callers, name), served)
        sections = self.options.ensemble_composing_models | self.options.bls_composing_models
        for entry in self.entries.values():
            sections |= entry.bls_composing_models
        caller = self.entries[callers[0]] if callers else self.lead
        inherited = replace(caller, model_config_parameters=(), tune=None, bls_composing_models={})
        options = self.entries.get(name) or _over(inherited, sections.get(name), self.options)
        cpu_only = options.cpu_only or name in self.options.cpu_only_composing_models or not self.options.gpus
        cpu_only |= backends.backend_for(config, folder).is_for_cpu
        options = replace(options, cpu_only=cpu_only and not (self.is_remote and options.reload_model_disable))
        config_file = repository.config_file(name, self.config_name) if repository else CONFIG_FILE
        is_whole = not self.is_remote and completion.is_whole(config, folder)
        config = default_config(config, options.cpu_only)
        self.parts[name] = Part(name, options, config, folder, config_file, is_whole, mentions)

    def _callees(self, mentions: Mentions, callers: tuple[str, ...]) -> list[str]:
        """Plain Triton loads all models, so one can call another unannounced. Where none is named, its code tells."""
        is_named = any(options.bls_composing_models for options in (self.options, *self.entries.values()))
        if self.repository is None or self.is_remote or is_named or not mentions.calls_models:
            return []
        names = (mentions.texts & self.repository.names) - {*callers, *self.entries, *self.parts}
        return sorted(name for name in names if is_model(self.repository.path / name))

    def _config(self, name: str, where: str, served: Mapping[str, ModelConfig] | None) -> ModelConfig:
        written = model_config.parse()
        if self.repository and (served is None or name in self.repository.names):
            written = self.repository.config(name, where, self.config_name)
        if served is None or self.options.reload_model_disable:
            return written if served is None else served[name]
        config = completion.as_written(served[name], written)
        # Triton lists all its GPUs in a group that names none, and such a list would stand against gpu_counts.
        for group in config.instance_group if self.lead.gpu_counts and not model_config.gpus_needed(written) else ():
            group.ClearField("gpus")
        return config

    def _server_flags(self) -> tuple[Flag, ...]:
        if self.options.triton_launch_mode not in ("local", "docker"):
            return ()
        given = (one for model in self.entries.values() for one in model.triton_server_flags)
        return tuple(dict.fromkeys(Flag(one.name, one.value) for one in given))

    def hash_files(self) -> None:
        repository = Path(self.options.model_repository)
        for part in self.parts.values() if self.options.model_repository else ():
            # A remote server has its own copy, but an edit here still tells that it may have changed.
            bundle = files.Bundle() if self.is_remote else self.bundle
            part.tree = bundle.add_tree(files.model_files(repository / part.name, part.config_file))
        if self.repository and not self.is_remote:
            self.beside = self._find_beside(self.repository)
        sources = {path: source for one in self.inputs.values() for path, source in one.sources.items()}
        self.inputs_hash = files.Bundle().add_tree(sources) if sources else ""
        sources = {path: source for one in self.inputs.values() for path, source in one.other_sources.items()}
        self.inputs_tree = self.bundle.add_tree(sources) if sources else ""

    def _find_beside(self, repository: Repository) -> Beside:
        mentions, environments = Mentions(), set()
        for part in self.parts.values():
            mentions.add(part.mentions)
            options = part.options
            values = f"{model_config.render(part.config)} {options.tune} {options.model_config_parameters}"
            environments |= set(beside.environments(repository.path, part.name, values))
        others = repository.entries - self.parts.keys() - {path.split("/")[0] for path in environments}
        used = beside.used_entries(repository.path, others, mentions) if mentions.leaves_its_folder else []
        paths = (*used, *sorted(path for path in environments if path.split("/")[0] not in self.parts))
        server = self.server()
        python_path = server.environment.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        hashes = (
            *beside.add_trees(files.Bundle(), repository.path, paths),
            *beside.python_path_trees(python_path, mentions),
        )
        # On this host an environment is used where it lies.
        sent = beside.add_trees(self.bundle, repository.path, used if server.local_repository else paths)
        return Beside(paths, hashes, sent)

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
        is_here = mode in ("local", "c_api") and not (options.agent or options.discover or options.ray)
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
            count_errors=True,
        )

    def context(self) -> str:
        """Returns a digest of what decides a result besides variant, load and hardware.

        Its parts are spelt out, as stored keys depend on it.
        """
        server = self.server()
        docker = server.docker or Docker()
        loads = [
            (
                sorted((flag.name, flag.value) for flag in self.inputs[name].flags),
                (
                    model.model_type,
                    model.input_length_stddev,
                    model.prompt_count,
                    model.prompt_seed,
                    model.token_output,
                ),
            )
            for name, model in self.entries.items()
        ]
        return digest(
            sorted((part.name, part.tree) for part in self.parts.values()),
            self.inputs_hash,
            loads,
            (server.launch_mode, server.protocol, server.endpoint, server.environment),
            sorted((flag.name, flag.value) for flag in server.flags),
            (docker.image, docker.mounts, docker.shm_size, docker.arguments_json),
            self.options.always_report_gpu_metrics,
            *self.beside.hashes,
        )


def subjects(options: Options, warn: Warn) -> list[Subject]:
    """Returns the subjects to tune, checked as far as they can be without a Triton.

    Files are not hashed yet, so that bad input ends quickly.
    """
    where, outputs = options.given.get("model_repository", ""), [path for path, _ in written_paths(options)]
    repository = Repository(options.model_repository, where, outputs) if options.model_repository else None
    models = options.profile_models
    groups = [models] if options.run_config_profile_models_concurrently_enable else [{k: v} for k, v in models.items()]
    found = []
    for group in groups:
        subject = Subject(options, group, repository)
        subject.find_parts()
        if callees := ", ".join(subject.found_callees):
            warn(
                f"'{subject.name}' seems to call {callees}, so all are tuned as one. If it calls other models, name "
                "those under bls_composing_models."
            )
        if subject.config_name and all(part.config_file == CONFIG_FILE for part in subject.parts.values()):
            warn(f"'{subject.name}' has no configs/{subject.config_name}.pbtxt, so Triton takes its {CONFIG_FILE}.")
        for index, (name, model) in enumerate(group.items()):
            subject.inputs[name] = gather(model, subject.parts[name].config, str(index))
        found.append(subject)
    known = {name for subject in found for name in subject.parts}
    for option in ("ensemble_composing_models", "cpu_only_composing_models") if repository else ():
        for name in getattr(options, option):
            if name not in known:
                warn(f"'{name}' in {option} has no effect here: no model calls it. {suggest(name, known)}")
    return found


def _over(inherited: Options, own: Options | None, top: Options) -> Options:
    """Returns a member's options, which are its caller's except for those that its own section gives."""
    if own is None:
        return inherited
    names = [name for name, where in own.given.items() if top.given.get(name) != where]
    given = inherited.given | {name: own.given[name] for name in names}
    return replace(inherited, **{name: getattr(own, name) for name in names}, given=given)
