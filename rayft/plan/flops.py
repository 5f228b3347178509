"""The arithmetic that a step needs, for model FLOPs utilization. Recomputation and adapters do not count."""

from __future__ import annotations

from dataclasses import dataclass

from rayft.plan.shape import ModelShape


@dataclass(frozen=True)
class Flops:
    per_token: int
    per_label: int
    per_pair: int
    # Of one device, each second.
    peak: float

    @classmethod
    def of(cls, shape: ModelShape, full: bool, peak: float) -> Flops:
        """A product is two operations. It comes again for the input's gradient, and for a trained weight's."""
        passes = 6 if full else 4
        layer = shape.hidden * (2 * (shape.queries + shape.keys) + (3 if shape.gated else 2) * shape.intermediate)
        per_pair = 12 * shape.layers * shape.queries
        return cls(passes * shape.layers * layer, passes * shape.hidden * shape.vocabulary, per_pair, peak)

    def utilization(self, tokens: int, labels: int, pairs: int, device_seconds: float) -> float:
        return (tokens * self.per_token + labels * self.per_label + pairs * self.per_pair) / device_seconds / self.peak
