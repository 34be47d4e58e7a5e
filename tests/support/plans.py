"""Plans, as the coordinator makes them from a repository and a config."""

import json

from tritune.common import model_config
from tritune.coordinator.config.load import load
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.registry import ENGINES
from tritune.coordinator.plan.subjects import plan_for, subjects


def plan_of(repository, section=None, served=None, name="m", **options):
    path = repository.parent / "plan.yaml"
    config = {"model_repository": str(repository), "export_path": str(repository.parent), **options}
    path.write_text(json.dumps(config | {"profile_models": {name: section}}))
    subject = subjects(load("profile", {"config_file": str(path)}, print), print)[0]
    subject.hash_files()
    return plan_for(subject, served and {name: model_config.render(one) for name, one in served.items()}, print)


def server_of(engine, *command):
    """Returns what an agent is told of an engine."""
    return ENGINES[engine].server(Options(engine=engine, command=command))


def configs_of(plan):
    """The configs of each variant but the default that can be measured, with one for each model."""
    variants = (one for one in plan.space.variants() if plan.space.points(one, [[1]]) and not one.is_default)
    return [[launch.config for launch in plan.render(variant)] for variant in variants]
