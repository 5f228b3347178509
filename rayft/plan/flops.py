"""The arithmetic that a step needs, for model FLOPs utilization. Recomputation and adapters do not count."""

from __future__ import annotations

from dataclasses import dataclass

from rayft.plan.shape import ModelShape


@dataclass(frozen=True)
class Flops:
    per_token: int
    per_label: int
    # For each pair of a query and a key that it attends to.
    per_pair: int
    # Of one device, each second.
    peak: float

    @classmethod
    def of(cls, shape: ModelShape, full: bool, peak: float) -> Flops:
        """A weight costs 2 FLOPs forward, 2 for the input's gradient, and in `full` fine-tuning 2 for its own.

        Attention has two products, each of 2 FLOPs forward and 4 backward: 12 x query_size for each pair and layer.
        """
        per_param = 6 if full else 4
        attention_width = 2 * (shape.query_size + shape.key_size)
        mlp_width = shape.mlp_matrices * shape.intermediate_size
        active_layer_params = shape.hidden_size * (attention_width + mlp_width)
        return cls(
            per_token=per_param * shape.layers * active_layer_params,
            per_label=per_param * shape.lm_head_params,
            per_pair=12 * shape.layers * shape.query_size,
            peak=peak,
        )

    def utilization(self, tokens: int, labels: int, pairs: int, device_seconds: float) -> float:
        flops = tokens * self.per_token + labels * self.per_label + pairs * self.per_pair
        return flops / device_seconds / self.peak
