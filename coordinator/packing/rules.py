"""What the user asks of a plan, beside each model's rate and limits."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

Unit = tuple[str, ...]  # Models that must stay together. Most are one model.
_SLACK = 1e-5  # Shares are rounded.


@dataclass(frozen=True)
class Rules:
    apart: frozenset[frozenset[str]] = frozenset()  # Pairs of models that may not share a slot.
    together: Sequence[Collection[str]] = ()
    # The shares of a model's traffic that must still be held when a GPU is lost. It is below 1, as a share is held with
    # its headroom, which a loss may use up. 0 if no loss need be survived.
    after_a_loss: float = 0.0

    def units(self, models: Iterable[str]) -> list[Unit]:
        joined = {name: frozenset([name]) for name in models}
        for names in self.together:
            whole = frozenset().union(*(joined[name] for name in names if name in joined))
            joined |= dict.fromkeys(whole, whole)
        return sorted({tuple(sorted(unit)) for unit in joined.values()})

    def may_join(self, unit: Unit, others: Iterable[str]) -> bool:
        return not any(frozenset((name, other)) in self.apart for other in others for name in unit)

    @property
    def largest_share(self) -> float:
        """Returns the most of a model's traffic that one replica need ever hold."""
        return self.after_a_loss or 1.0

    def lacking(self, shares: Collection[float]) -> float:
        """Returns the share of a model's traffic that is still to be placed, beside the shares on these GPUs."""
        needed = max(1.0, self.after_a_loss + max(shares, default=0.0)) if self.after_a_loss else 1.0
        return needed - sum(shares) if needed - sum(shares) > _SLACK else 0.0
