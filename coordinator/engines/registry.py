"""The registered engines by name, and the check of a sweep's options by its engine."""

import pkgutil

from tritune.common.errors import InputError
from tritune.coordinator.config.engine_list import ENGINE_CLASSES
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import DECLARED, Options
from tritune.coordinator.engines.engine import Engine

ENGINES: dict[str, Engine] = {
    name: pkgutil.resolve_name(f"{__package__}.{place}")(name) for name, place in ENGINE_CLASSES.items()
}


def checked_engine(options: Options, warn: Warn) -> Engine:
    """Returns the one engine of a sweep, once that has checked the options."""
    models = options.profile_models
    name, *others = {model.engine for model in models.values()}
    if others:
        where = next(model.given["engine"] for model in models.values() if "engine" in model.given)
        raise InputError(f"{where}: these models have different engines. Give each engine a sweep of its own.")
    engine = ENGINES[name]
    for name, model in models.items():
        engine.check_options(name, model, options)
        for build in model.builds.options.values() if model.builds else ():
            ENGINES[build.engine].check_options(name, build, options)
    members = (*options.ensemble_composing_models.values(), *options.bls_composing_models.values())
    for model in (*models.values(), *members):
        for option in model.given:
            if not DECLARED[option].unused and (reason := engine.why_unused(option, model)):
                warn(f"'{option}' has no effect here: {reason}.")
    return engine
