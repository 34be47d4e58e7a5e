"""All that reports read from a Triton model's config.pbtxt."""

import difflib
import re
from collections.abc import Iterator, Mapping

from tritune.common import model_config
from tritune.common.engines import TRITON
from tritune.common.model_config import ModelConfig
from tritune.common.points import Variant
from tritune.coordinator.checkpoint.records import NamedVariant, SentInputs, Sweep
from tritune.coordinator.engines.triton.configs import flatten, for_host, swept_fields
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.settings import labels_of

# The fields of a config that every table has a column for.
USUAL_PATHS = re.compile(r"max_batch_size|dynamic_batching|instance_group(\[\d+\](\.(count|kind|name))?)?")
QUEUE_DELAY_PATH = "dynamic_batching.max_queue_delay_microseconds"
SAID_IN_WORDS = re.compile(f"{USUAL_PATHS.pattern}|{re.escape(QUEUE_DELAY_PATH)}")  # Where a config is described.


class TritonConfigs:
    """The configs of a sweep's variants, each parsed once. An `index` is a model's place in the sweep."""

    def __init__(self, sweep: Sweep, variants: Mapping[Variant, NamedVariant], default: NamedVariant | None) -> None:
        self._sweep, self._variants, self._default = sweep, variants, default
        self._parsed: dict[Variant, list[ModelConfig]] = {}
        self._flat: dict[Variant, list[dict[str, str]]] = {}

    def of(self, variant: Variant) -> list[ModelConfig]:
        """Returns each model's config as the checkpoint has it."""
        if variant not in self._parsed:
            named = self._variants.get(variant) or self._default
            assert named is not None
            self._parsed[variant] = list(map(model_config.parse, named.configs))
        return self._parsed[variant]

    def served(self, variant: Variant, ranking: Ranking) -> list[ModelConfig]:
        """Returns each model's config as it is served on that hardware."""
        if self._sweep.engine != TRITON:
            return self.of(variant)
        has_gpu = bool(ranking.hardware.gpus) or self._sweep.launch_mode in ("remote", "imported")
        return [for_host(config, has_gpu, variant.gpu_count) for config in self.of(variant)]

    def lines(self, variant: Variant, ranking: Ranking) -> dict[str, list[str]]:
        """Returns each model's served config, with one line for each top-level field."""
        pairs = zip(self._sweep.models, self.served(variant, ranking), strict=True)
        return {model.name: _field_lines(config) for model, config in pairs}

    def changed_lines(self, variant: Variant, ranking: Ranking) -> dict[str, list[str]]:
        """Returns the lines that go ("-") and come ("+") against the default, for each model that changes."""
        if self._default is None or self._sweep.engine != TRITON:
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
            self._flat[variant] = [flatten(config) | labels_of(model, own) for config, model, own in triples]
        return self._flat[variant]

    def other_swept_paths(self) -> list[str]:
        """Returns the swept fields that the usual columns do not show."""
        paths = [setting.path for model in self._sweep.models for setting in model.settings if setting.role is None]
        paths += [path for named in self._variants.values() for changes in named.changes for path in changes]
        return [path for path in dict.fromkeys(paths) if not USUAL_PATHS.fullmatch(path)]

    def is_sequence(self, variant: Variant, index: int) -> bool:
        return model_config.is_sequence(self.of(variant)[index])

    def largest_batch(self, variant: Variant, index: int) -> int:
        """Returns the largest batch that the dynamic batcher tries to form."""
        limit = variant.models[index].batch_limit
        return min(limit, max(self.of(variant)[index].dynamic_batching.preferred_batch_size, default=limit))

    def inputs_of_any_shape(self, ranking: Ranking, index: int) -> list[str]:
        """Returns the names of the inputs whose shapes may differ, and which Triton then cannot batch."""
        specs = self._completed(ranking, index).input
        return [spec.name for spec in specs if -1 in spec.dims and not spec.allow_ragged_batch]

    def describe_inputs(self, ranking: Ranking, index: int, sent: SentInputs | None) -> list[str]:
        """Returns the name, type and shape of each input that a model was sent."""
        sizes = sent.sizes if sent else {}
        return [text for spec in self._completed(ranking, index).input if (text := _tensor(spec, sizes))]

    def changes_since(self, earlier: "TritonConfigs", index: int) -> Iterator[str]:
        """Yields a sentence for each field in which a model's default config differs from an earlier sweep's."""
        if not (earlier._default and self._default):
            return
        name = self._sweep.models[index].name
        places = {model.name: place for place, model in enumerate(earlier._sweep.models)}
        was, now = earlier.of(earlier._default.variant)[places[name]], self.of(self._default.variant)[index]
        old_values = swept_fields(now, was)
        for path, value in swept_fields(was, now).items():
            yield f"{name}: config.pbtxt {path} was {old_values.get(path) or 'unset'}, and is {value or 'unset'}."

    def _completed(self, ranking: Ranking, index: int) -> ModelConfig:
        """Returns a model's config as Triton completed it, as a file need not name the inputs."""
        text = ranking.idle.configs.get(self._sweep.models[index].name)
        return model_config.parse(text) if text else self.of(ranking.featured.point.variant)[index]


def _field_lines(config: ModelConfig) -> list[str]:
    """Returns the config with one line for each top-level field, which is still valid config.pbtxt."""
    lines: list[str] = []
    for line in model_config.render(config).splitlines():
        if line.startswith((" ", "}")):
            lines[-1] += " " + line.strip()
        else:
            lines.append(line)
    return lines


def _tensor(spec: ModelConfig, sent: dict[str, tuple[tuple[int, int], ...]]) -> str:
    if spec.optional and -1 in spec.dims and spec.name not in sent:
        return ""
    ranges = sent.get(spec.name) or [(size, size) for size in spec.dims]
    sizes = ("any" if least < 0 else f"{least}" if least == most else f"{least} to {most}" for least, most in ranges)
    return f"{spec.name} ({model_config.type_name(spec.data_type)}, shape [{', '.join(sizes)}])"
