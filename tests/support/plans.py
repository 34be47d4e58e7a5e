"""Plans, as the coordinator makes them from a repository and a config."""

import json

from tritune.coordinator.config.load import load
from tritune.coordinator.plan.plan import Plan
from tritune.coordinator.plan.subject import subjects


def plan_of(repository, section=None, served=None, name="m", **options):
    path = repository.parent / "plan.yaml"
    config = {"model_repository": str(repository), "export_path": str(repository.parent), **options}
    path.write_text(json.dumps(config | {"profile_models": {name: section}}))
    subject = subjects(load("profile", {"config_file": str(path)}, print), print)[0]
    subject.hash_files()
    return Plan(subject, served, print)


def configs_of(plan):
    """The configs of each variant but the default that can be measured, with one for each model."""
    variants = (one for one in plan.space.variants() if plan.space.points(one, [[1]]) and not one.is_default)
    return [[launch.config for launch in plan.render(variant)] for variant in variants]
