"""A subject is what is tuned as one: a model, a pipeline, or models that share a GPU."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritune.common import model_config
from tritune.common.digest import digest
from tritune.common.errors import InputError, suggest
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Docker, Flag, Server, Settings
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.triton.configs import default_config
from tritune.coordinator.plan import files
from tritune.coordinator.plan.inputs import Inputs, gather
from tritune.coordinator.plan.repository import Repository

_SHORTEST_LOAD_TIMEOUT_S = 20
Lookup = Callable[[str, str], ModelConfig]  # From a model's name, and where it was named.


@dataclass
class Part:
    """Describes one model of a subject."""

    name: str
    options: Options
    config: ModelConfig  # As written, but for cpu_only.
    tree: str = ""


@dataclass
class Subject:
    options: Options
    entries: dict[str, Options]  # The models that take requests from outside.
    inputs: dict[str, Inputs] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)  # Members before the models that call them.
    bundle: files.Bundle = field(default_factory=files.Bundle)
    inputs_tree: str = ""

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

    def find_parts(self, lookup: Lookup) -> None:
        self.parts = {}
        for name, options in self.entries.items():
            for member, own in (options.bls_composing_models or self.options.bls_composing_models).items():
                if member not in self.entries:
                    self._visit(member, own.where, (name,), lookup)
            self._visit(name, options.where, (), lookup)

    def _visit(self, name: str, where: str, callers: tuple[str, ...], lookup: Lookup) -> None:
        if name in callers:
            cycle = " -> ".join((*callers[callers.index(name) :], name))
            raise InputError(f"The ensemble '{name}' calls itself: {cycle}. Remove one of these steps.")
        if name in self.parts:
            return
        config = lookup(name, where)
        for step in model_config.steps(config):
            self._visit(step, f"A step of the ensemble '{name}'", (*callers, name), lookup)
            size = self.parts[step].config.max_batch_size
            if 0 < size < config.max_batch_size:
                raise InputError(
                    f"'{step}' has a max_batch_size of {size}, below the {config.max_batch_size} of its ensemble "
                    f"'{name}', which Triton would not serve. Raise the member's, or lower the ensemble's."
                )
        sections = self.options.ensemble_composing_models | self.options.bls_composing_models
        for entry in self.entries.values():
            sections |= entry.bls_composing_models
        caller = self.entries[callers[0]] if callers else self.lead
        inherited = replace(caller, model_config_parameters=(), tune=None, bls_composing_models={})
        options = self.entries.get(name) or _over(inherited, sections.get(name), self.options)
        cpu_only = options.cpu_only or name in self.options.cpu_only_composing_models or not self.options.gpus
        options = replace(options, cpu_only=cpu_only and not (self.is_remote and options.reload_model_disable))
        self.parts[name] = Part(name, options, default_config(config, options.cpu_only))

    def hash_files(self) -> None:
        repository = Path(self.options.model_repository)
        for part in self.parts.values() if self.options.model_repository else ():
            # A remote server has its own copy, but an edit here still tells that it may have changed.
            bundle = files.Bundle() if self.is_remote else self.bundle
            part.tree = bundle.add_tree(files.model_files(repository / part.name))
        sources = {path: source for one in self.inputs.values() for path, source in one.sources.items()}
        self.inputs_tree = self.bundle.add_tree(sources) if sources else ""

    def server(self, streams: bool = False) -> Server:
        options, models = self.options, list(self.entries.values())
        mode = options.triton_launch_mode
        protocol = "grpc" if streams or mode == "c_api" else self.lead.client_protocol
        flags = dict.fromkeys(Flag(one.name, one.value) for model in models for one in model.triton_server_flags)
        environment = {key: value for model in models for key, value in model.triton_server_environment.items()}
        environment.pop("CUDA_VISIBLE_DEVICES", None)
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
        return Server(
            launch_mode=mode,
            protocol=protocol,
            flags=tuple(flags) if mode in ("local", "docker") else (),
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
            self.inputs_tree,
            loads,
            (server.launch_mode, server.protocol, server.endpoint, server.environment),
            sorted((flag.name, flag.value) for flag in server.flags),
            (docker.image, docker.mounts, docker.shm_size, docker.arguments_json),
            self.options.always_report_gpu_metrics,
        )


def subjects(options: Options, warn: Warn) -> list[Subject]:
    """Returns the subjects to tune, checked as far as they can be without a Triton.

    Files are not hashed yet, so that bad input ends quickly.
    """
    where = options.given.get("model_repository", "")
    repository = Repository(options.model_repository, where) if options.model_repository else None
    models = options.profile_models
    groups = [models] if options.run_config_profile_models_concurrently_enable else [{k: v} for k, v in models.items()]
    found = []
    for group in groups:
        subject = Subject(options, group)
        subject.find_parts(repository.config if repository else lambda *_: model_config.parse())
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
