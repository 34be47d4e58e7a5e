"""The config files of a sweep's variants, as their engine reads them."""

import difflib
from collections.abc import Iterator, Mapping

from tritune.common.engines import CONFIG_FILE
from tritune.common.points import Variant
from tritune.coordinator.checkpoint.records import IMPORTED, NamedVariant, Sweep
from tritune.coordinator.engines.engine import Engine
from tritune.coordinator.engines.stored_config import StoredConfig
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.settings import labels_of


class Configs:
    """The configs of a sweep's variants, each read once. An `index` is a model's place in the sweep."""

    def __init__(
        self, engine: Engine, sweep: Sweep, variants: Mapping[Variant, NamedVariant], default: NamedVariant | None
    ) -> None:
        self._engine, self._sweep, self._variants, self._default = engine, sweep, variants, default
        self._read: dict[Variant, list[StoredConfig]] = {}
        self._flat: dict[Variant, list[dict[str, str]]] = {}

    def of(self, variant: Variant) -> list[StoredConfig]:
        """Returns each model's config as the checkpoint has it."""
        if variant not in self._read:
            named = self._variants.get(variant) or self._default
            assert named is not None
            self._read[variant] = list(map(self._engine.config_type, named.configs))
        return self._read[variant]

    def served(self, variant: Variant, ranking: Ranking) -> list[StoredConfig]:
        """Returns each model's config as it is served on that hardware."""
        has_gpu = bool(ranking.hardware.gpus) or self._sweep.launch_mode in ("remote", IMPORTED)
        return [config.on_host(has_gpu, variant.gpu_count) for config in self.of(variant)]

    def completed(self, ranking: Ranking, index: int) -> StoredConfig:
        """Returns a model's config as the server completed it, as a file need not name the inputs."""
        text = ranking.idle.configs.get(self._sweep.models[index].name)
        return self._engine.config_type(text) if text else self.of(ranking.featured.point.variant)[index]

    def lines(self, variant: Variant, ranking: Ranking) -> dict[str, list[str]]:
        """Returns each model's served config, with one line for each top-level field."""
        pairs = zip(self._sweep.models, self.served(variant, ranking), strict=True)
        return {model.name: config.lines() for model, config in pairs}

    def changed_lines(self, variant: Variant, ranking: Ranking) -> dict[str, list[str]]:
        """Returns the lines that go ("-") and come ("+") against the default, for each model that changes."""
        if self._default is None:
            return {}
        before, changes = self.lines(self._default.variant, ranking), {}
        for name, after in self.lines(variant, ranking).items():
            if lines := [line for line in difflib.ndiff(before[name], after) if line[0] in "+-"]:
                changes[name] = lines
        return changes

    def fields(self, variant: Variant) -> list[dict[str, str]]:
        """Returns the value of each model's fields and tuned settings, by path."""
        if variant not in self._flat:
            triples = zip(self.of(variant), self._sweep.models, variant.models, strict=True)
            self._flat[variant] = [config.fields() | labels_of(model, own) for config, model, own in triples]
        return self._flat[variant]

    def other_swept_paths(self) -> list[str]:
        """Returns the swept fields that the usual columns do not show."""
        paths = [setting.path for model in self._sweep.models for setting in model.settings if setting.role is None]
        paths += [path for named in self._variants.values() for changes in named.changes for path in changes]
        return [path for path in dict.fromkeys(paths) if not self._engine.has_column(path)]

    def changes_since(self, earlier: "Configs", index: int) -> Iterator[str]:
        """Yields a sentence for each field in which a model's default config differs from an earlier sweep's."""
        if not (earlier._default and self._default):
            return
        name = self._sweep.models[index].name
        places = {model.name: place for place, model in enumerate(earlier._sweep.models)}
        was, now = earlier.of(earlier._default.variant)[places[name]], self.of(self._default.variant)[index]
        old_values = was.departures_from(now)
        for path, value in now.departures_from(was).items():
            yield f"{name}: {CONFIG_FILE} {path} was {old_values.get(path) or 'unset'}, and is {value or 'unset'}."
