"""The starting weights are swapped in and out to the bit, and in few operations."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rayft.engine import starting_weights
from rayft.engine.starting_weights import StartingWeights


def engine_with(weights):
    """Its scores are the weights that it has at that time."""
    return SimpleNamespace(local_weights=lambda: weights, score=lambda _: [weight.clone() for weight in weights])


def test_every_kind_of_weight_is_swapped_in_and_back(monkeypatch):
    monkeypatch.setattr(starting_weights, "_BUCKET_VALUES", 30)
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in [(3, 4), (5,), (0, 4), (2, 9), (8, 8), (), (1, 2)]]
    weights += [torch.randn(3, 2).bfloat16(), torch.randn(3, 4).T, torch.randn(4, 6)[:, :2], torch.randn(2)]
    at_start = [weight.clone() for weight in weights]
    reference = StartingWeights(engine_with(weights))
    for _ in range(2):
        trained = [weight.add_(1).clone() for weight in weights]
        torch.testing.assert_close(reference.score([]), at_start, rtol=0, atol=0)
        torch.testing.assert_close(weights, trained, rtol=0, atol=0)


def test_the_operations_do_not_grow_with_the_number_of_adapters():
    def operations(count):
        weights = [torch.ones(8, 16) for _ in range(count)]
        reference = StartingWeights(SimpleNamespace(local_weights=lambda: weights, score=list))
        calls = []

        class Recording(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                calls.append(operator)
                return operator(*args, **(kwargs or {}))

        with Recording():
            reference.score([])
        return [operator for operator in calls if not operator.is_view]

    assert operations(100) == operations(2)
