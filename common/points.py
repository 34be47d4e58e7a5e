"""Variants, loads and points: what a search chooses among. Checkpoints store these classes."""

from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from tritune.common.load_shape import LoadShape

DEFAULT_KEY = "default"
OVERLAY_MARK = "+"

# Why a point was measured.
SEARCH = "search"
CURVE = "curve"
CONFIRM = "confirm"
ASIDE = "aside"  # Shown but never ranked: a model on its own, or a shorter prompt.
REFERENCE = "reference"  # The control point, by which a host is watched.
HOLD = "hold"
ABLATION = "ablation"  # The winner with one setting changed, which shows what that setting is worth.
OUTPUT_CHECK = "output_check"  # Its outputs are collected, and no load is put on it.
LONE = "lone"  # One client that waits for each answer, which tells an open-loop search where to start.
CRASH = "crash"  # A try that crashed. It stays on record whatever later tries give.

# How the requests of an open loop arrive.
CONSTANT, POISSON, LOG = "constant", "poisson", "log"

FIRST_HOLD = 1000  # The steps of a hold are numbered as repeats, from here on.


class ModelVariant(Struct, frozen=True, order=True, cache_hash=True, gc=False):
    """Describes one model's part of a variant: a value for each of its settings.

    The settings with a role have fields, which hold what Triton will serve however it was arrived at. All others are in
    `settings`.
    """

    instances: int
    max_batch_size: int
    batching: bool
    delay_us: int
    key: str  # Stands for the whole config, and for every change beside it.
    settings: tuple[tuple[str, str], ...] = ()  # The path and the label of each that differs from the default's.
    preferred_size: int = 0  # The largest preferred batch size, where that is below max_batch_size.

    @property
    def is_default(self) -> bool:
        return self.key.startswith(DEFAULT_KEY)

    @property
    def base_key(self) -> str:
        """Returns the key without the settings that were laid over its base variant."""
        return self.key.partition(OVERLAY_MARK)[0]

    @property
    def batch_limit(self) -> int:
        """Returns the most items that the batcher gathers from separate requests. One request may hold more."""
        if not self.batching:
            return 1
        if self.preferred_size and not self.delay_us:
            return self.preferred_size
        return max(1, self.max_batch_size)

    @property
    def sizes(self) -> tuple[int, int]:
        """Returns its place in the search over batch sizes: its max_batch_size, and then the size that it prefers."""
        return self.max_batch_size, self.preferred_size or self.max_batch_size


class Variant(Struct, frozen=True, order=True, cache_hash=True, gc=False):
    models: tuple[ModelVariant, ...] = field(name="shapes")  # One for each model that is served.
    gpu_count: int = 0  # 0 for all.

    @property
    def is_default(self) -> bool:
        return not self.gpu_count and all(model_variant.is_default for model_variant in self.models)

    @property
    def configs(self) -> tuple[object, ...]:
        """Returns a key that is equal for the default and for a variant that only spells it out."""
        return (self.gpu_count, *(model_variant.key.removeprefix(f"{DEFAULT_KEY}-") for model_variant in self.models))

    @property
    def is_tuned(self) -> bool:
        """Returns whether a setting under `tune` differs from the default's."""
        return any(model.settings for model in self.models)

    def with_model(self, member: int, model_variant: ModelVariant) -> "Variant":
        return Variant((*self.models[:member], model_variant, *self.models[member + 1 :]), self.gpu_count)


class Demand(Struct, frozen=True, order=True, cache_hash=True, gc=False):
    """Describes the load on one model. A batch size of 0 leaves it idle."""

    batch_size: int = 1
    concurrency: int = 0
    request_rate: int | float = 0  # Stored keys depend on a whole number's staying one.
    input_length: int = 0
    output_length: int = 0
    arrivals: str = ""  # Empty unless requests leave on time whether or not earlier ones were answered.
    log_rate: float = 0.0  # A request log's own peak rate. The request rate is a multiple of it.
    replay_s: float = 0.0  # For how long the hardest stretch of that log is replayed.

    @property
    def load(self) -> float:
        return self.concurrency or self.request_rate

    @property
    def shape(self) -> LoadShape:
        if self.arrivals:
            return LoadShape(self.arrivals)
        return LoadShape.PACED if self.request_rate else LoadShape.CLIENTS

    @property
    def traffic_scale(self) -> float:
        """Returns the factor by which a request log is sped up, or 0 without a log."""
        return float(f"{self.request_rate / self.log_rate:.6g}") if self.log_rate else 0.0

    def at(self, load: float) -> "Demand":
        return replace(self, request_rate=load) if self.request_rate else replace(self, concurrency=round(load))


IDLE = Demand(batch_size=0)


class Point(Struct, frozen=True, order=True, cache_hash=True, gc=False):
    variant: Variant
    demands: tuple[Demand, ...]  # One for each model that takes requests from outside.

    @property
    def load(self) -> float:
        return sum(demand.load for demand in self.demands)

    @property
    def is_open_loop(self) -> bool:
        return any(demand.arrivals for demand in self.demands)

    @property
    def line(self) -> "Point":
        """Returns a key that all the points of one throughput curve share."""
        return Point(self.variant, tuple(demand.at(1) for demand in self.demands))

    def is_served_like(self, other: "Point", arrivals: tuple[str, ...]) -> bool:
        """Returns whether it has another point's variant and requests, and those arrivals unless it has clients."""
        triples = zip(self.demands, other.demands, arrivals, strict=False)
        return self.variant == other.variant and all(
            (ours.batch_size, ours.input_length, ours.output_length, ours.arrivals or kind)
            == (theirs.batch_size, theirs.input_length, theirs.output_length, kind)
            for ours, theirs, kind in triples
        )

    def sustained(self, shares: Sequence[float]) -> "Point":
        """Returns the point as reports show it: with the rates that its sped-up logs kept up for a sustained time."""
        pairs = zip(self.demands, shares or [1.0] * len(self.demands), strict=True)
        demands = (
            replace(one, request_rate=float(f"{share * one.request_rate:.10g}"), log_rate=share * one.log_rate)
            if one.log_rate and share < 1
            else one
            for one, share in pairs
        )
        return Point(self.variant, tuple(demands))

    def with_demand(self, entry: int, demand: Demand) -> "Point":
        return Point(self.variant, (*self.demands[:entry], demand, *self.demands[entry + 1 :]))

    @property
    def needs(self) -> tuple[float, ...]:
        """Returns a key that orders points by the resources that they take.

        Among equals the default comes first, as it needs no change.
        """
        model_variants = self.variant.models
        return (
            self.variant.gpu_count or 10**6,
            sum(model_variant.instances for model_variant in model_variants),
            not self.variant.is_default,
            sum(len(model_variant.settings) for model_variant in model_variants),
            sum(model_variant.max_batch_size for model_variant in model_variants),
            sum(model_variant.preferred_size or model_variant.max_batch_size for model_variant in model_variants),
            sum(model_variant.delay_us for model_variant in model_variants),
            self.load,
        )


class Proposal(Struct, frozen=True, gc=False):
    """Names a point to measure, and the reason for measuring it."""

    point: Point
    role: str
    repeat: int = 0
    hold_s: float = 0.0
