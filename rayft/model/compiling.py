"""Compiles each decoder layer and the cross-entropy, and compares them with eager mode.

All layers share their compiled code, and the number of tokens is dynamic, so this happens once. Attention and experts
stay outside the graphs: their work depends on the sequences' lengths and on the routing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rayft.data.steps import MicroBatch
from rayft.errors import first_line
from rayft.model.cross_entropy import LossHead, cross_entropy_in_place, cross_entropy_to_fuse
from rayft.model.module_paths import last_name
from rayft.model.packed_model import PackedModel, decoder_layers
from rayft.plan.memory import FUSED_LOSS_CHUNK

# Relative. In 16 bits, eager mode rounds after every operator, and a fused kernel only once.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}
# The fused loss is compared this many rows at a time, to stay within the planned memory.
_COMPARED_ROWS = 64


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    options: dict[str, Any] = {
        # Dropout draws the same numbers as in eager mode.
        "fallback_random": True,
        # This fusion holds only above some number of tokens, so shorter rows would be compiled again.
        "triton.mix_order_reduction": False,
    }
    return torch.compile(function, dynamic=True, options=options)


class _CompiledForward:
    """Takes the place of a layer's `forward`, and so runs inside the engine's hooks."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.eager = layer.forward
        self.compiled = _compile(self.eager)
        # A function that contains a checkpoint would not be compiled, so the checkpoint moves outside.
        self.recomputes = getattr(layer, "gradient_checkpointing", False)
        # During the check, this runs in the layer's place.
        self.trial: Callable[..., Any] | None = None

    def install(self) -> None:
        self.layer.forward = self
        self.layer.gradient_checkpointing = False
        for name, module in self.layer.named_modules():
            # PEFT's adapter for a bare weight, as routers have, makes a new class in every call.
            if last_name(name) == "experts" or isinstance(module, ParamWrapper):
                module.forward = torch.compiler.disable(module.forward)

    def remove(self) -> None:
        self.layer.forward = self.eager
        self.layer.gradient_checkpointing = self.recomputes

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.trial:
            with torch.enable_grad():
                return self.trial(self, hidden.detach().requires_grad_(), args, kwargs)
        if not torch.is_grad_enabled():
            # Evaluation is too small a part of a run to be worth graphs of its own.
            return self.eager(hidden, *args, **kwargs)
        # A row of one token, or a first layer whose input needs no gradient, would be compiled again.
        forward = self.compiled if hidden.shape[1] > 1 else self.eager
        if not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        if self.recomputes:
            return checkpoint(partial(forward, **kwargs), hidden, *args, use_reentrant=False)
        return forward(hidden, *args, **kwargs)


class Compilation:
    """Made after the engine has wrapped the model. `check` does the compiling."""

    def __init__(self, model: PackedModel, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        self._forwards: list[_CompiledForward] = []
        self._errors: list[Tensor] = []
        self._problem: str | None = None

    def check(self, evaluate: Callable[[MicroBatch], object], batches: Sequence[MicroBatch]) -> str | None:
        """Why the compiled model cannot be used, or None. Every rank calls this. No weight or gradient changes.

        `evaluate` is the engine's, which gathers each layer's weights. The first of `batches` is compared with eager
        mode, and kernels are tuned for its size. The last must need no compiling.
        """
        self._attempt(self._install)
        sp_group = self._model.sp_group
        # A rank whose compiler fails would leave the others waiting inside a layer.
        self._model.sp_group = None
        for batch in batches:
            if batch is batches[0]:
                self._set_trial(self._compare_layer)
            else:
                self._set_trial(partial(self._warm_up_layer, may_compile=batch is not batches[-1]))
            evaluate(batch)
        self._set_trial(None)
        self._model.sp_group = sp_group
        self._attempt(self._check_layer_errors)
        if self._model.head:
            self._attempt(partial(self._fuse_loss, self._model.head, len(batches[0].input_ids)))
        return self._problem

    def undo(self) -> None:
        for forward in self._forwards:
            forward.remove()
        if self._model.head:
            self._model.head.fused = None

    def _install(self) -> None:
        self._forwards = [_CompiledForward(layer) for layer in decoder_layers(self._model.lm)]
        for forward in self._forwards:
            forward.install()

    def _set_trial(self, trial: Callable[..., Any] | None) -> None:
        for forward in self._forwards:
            forward.trial = trial

    def _attempt(self, work: Callable[[], object]) -> None:
        """Records the first problem. The pass still continues, since the other ranks' collectives need this one."""
        if self._problem:
            return
        try:
            work()
        except Exception as error:  # The compiler passes on the errors of every tool that it calls.
            # Its own first line only names the backend.
            self._problem = first_line(getattr(error, "inner_exception", error))

    def _require_close(self, error: Tensor) -> None:
        if not error <= _TOLERANCES[self._dtype]:
            raise ValueError(f"the result differs from eager mode's by {error:.1%}")

    def _check_layer_errors(self) -> None:
        # The mean, since in 16 bits a single layer with very large activations may round quite differently.
        mean_errors = torch.stack(self._errors).mean(0)
        self._require_close(mean_errors.max())

    def _compare_layer(self, forward: _CompiledForward, hidden: Tensor, args: Any, kwargs: Any) -> Any:
        self._attempt(lambda: self._errors.append(_layer_errors(forward, hidden, args, kwargs)))
        with torch.no_grad():
            return forward.eager(hidden, *args, **kwargs)

    def _warm_up_layer(
        self, forward: _CompiledForward, hidden: Tensor, args: Any, kwargs: Any, *, may_compile: bool
    ) -> Any:
        def run_compiled() -> None:
            with torch.compiler.set_stance("default" if may_compile else "fail_on_recompile"):
                forward.compiled(hidden, *args, **kwargs)

        self._attempt(run_compiled)
        with torch.no_grad():
            return forward.eager(hidden, *args, **kwargs)

    def _fuse_loss(self, head: LossHead, tokens: int) -> None:
        fused = _compile(cross_entropy_to_fuse)
        device = self._model.device
        vocab_size = head.weight.shape[0]
        rows = min(tokens, FUSED_LOSS_CHUNK - 1)
        logits = 4 * torch.randn(rows, vocab_size, device=device, dtype=self._dtype)
        # A slice, as the targets of a chunk are.
        targets = torch.randint(vocab_size, (rows + 1,), device=device)[1:]
        with torch.no_grad():
            loss, gradient = fused(logits, targets, head.softcap)
            expected_loss = torch.zeros_like(loss)
            for start in range(0, rows, _COMPARED_ROWS):
                chunk = slice(start, start + _COMPARED_ROWS)
                chunk_loss, expected_gradient = cross_entropy_in_place(logits[chunk], targets[chunk], head.softcap)
                expected_loss += chunk_loss
                self._require_close(_relative_error([gradient[chunk]], [expected_gradient]))
            self._require_close(_relative_error([loss], [expected_loss]))
        head.fused = fused


def _layer_errors(forward: _CompiledForward, hidden: Tensor, args: Any, kwargs: Any) -> Tensor:
    """How far the compiled layer is from the eager one: in its output, its input's gradient and its weights'."""
    trainable = [parameter for parameter in forward.layer.parameters() if parameter.requires_grad]
    # LoRA's B starts at zero, which would hide the adapter.
    zero_matrices = [parameter for parameter in trainable if parameter.ndim > 1 and not parameter.any()]
    grad_output = torch.randn_like(hidden) * hidden.shape[1] ** -0.5

    def results(function: Callable[..., Any]) -> list[Sequence[Tensor]]:
        torch.manual_seed(0)
        output = function(hidden, *args, **kwargs)
        if isinstance(output, tuple):
            output = output[0]
        if function is forward.compiled and "Compiled" not in type(output.grad_fn).__name__:
            raise ValueError("torch.compile left the layer as it was")
        with torch.autocast(hidden.device.type, enabled=False):
            inputs = [hidden, *trainable]
            gradients = torch.autograd.grad(output, inputs, grad_output.to(output), materialize_grads=True)
        input_gradients = gradients[:1]
        # A layer without trainable weights has its input's gradient compared twice.
        weight_gradients = gradients[1:] or input_gradients
        return [[output.detach()], input_gradients, weight_gradients]

    try:
        for parameter in zero_matrices:
            nn.init.normal_(parameter, std=0.01)
        expected = results(forward.eager)
        actual = results(forward.compiled)
    finally:
        for parameter in zero_matrices:
            nn.init.zeros_(parameter)
    return torch.stack([_relative_error(*pair) for pair in zip(actual, expected, strict=True)])


def _relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """|actual - expected| / |expected|, with the norms taken over all the tensors together."""
    differences = [(one.float() - other).norm() for one, other in zip(actual, expected, strict=True)]
    sizes = [tensor.float().norm() for tensor in expected]
    return torch.stack(differences).norm() / torch.stack(sizes).norm()
