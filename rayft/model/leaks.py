"""Finds the module in which a sequence of a packed row first differs from the same sequence alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rayft.model.packed_model import decoder_layers

# Relative. Rounding stays far below it.
_TOLERANCE = 1e-4

# A module's inputs and outputs, at the tokens of the sequence.
_Trace = dict[nn.Module, tuple[list[Tensor], list[Tensor]]]


def first_leak(
    lm: Any, run_packed: Callable[[], object], run_alone: Callable[[], object], row_length: int, length: int
) -> nn.Module | None:
    """The innermost module that gets the same inputs both times, and gives another output.

    The sequence has `length` tokens, and is the last in the row.
    """
    packed = _trace(lm, run_packed, row_length, length)
    alone = _trace(lm, run_alone, length, length)
    for module, (inputs, outputs) in packed.items():
        if module not in alone:
            continue
        inputs_alone, outputs_alone = alone[module]
        if inputs and outputs and _agree(inputs, inputs_alone) and not _agree(outputs[:1], outputs_alone[:1]):
            return module
    return None


def _trace(lm: Any, run: Callable[[], object], row_length: int, length: int) -> _Trace:
    """In the order in which the modules return, so an inner one comes before its parent."""
    trace: _Trace = {}

    def at_tokens(value: Any) -> list[Tensor]:
        if isinstance(value, tuple | list):
            return [tensor for item in value for tensor in at_tokens(item)]
        if isinstance(value, Tensor) and value.is_floating_point() and value.shape[:2] == (1, row_length):
            return [value[0, -length:].clone()]
        return []

    def record(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        trace.setdefault(module, (at_tokens([args, list(kwargs.values())]), at_tokens(output)))

    modules = [module for layer in decoder_layers(lm) for module in layer.modules()]
    hooks = [module.register_forward_hook(record, with_kwargs=True) for module in modules]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return trace


def _agree(tensors: list[Tensor], expected: list[Tensor]) -> bool:
    if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in expected]:
        return False
    return all((one - other).norm() <= _TOLERANCE * other.norm() for one, other in zip(tensors, expected, strict=True))
