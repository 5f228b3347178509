"""Cross-entropy from the hidden states at the labels, a chunk of logits at a time.

Tensor names end in their shape: L labels, C labels in a chunk, E hidden size, V vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rayft.model.cpu_products import onednn_linear, onednn_matmul
from rayft.plan.memory import FUSED_LOSS_CHUNK, LOSS_CHUNK

# From logits, targets and a soft cap to the summed loss and its gradient by the logits.
CrossEntropy = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor]]


def cross_entropy_in_place(logits_CV: Tensor, targets_C: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """The gradient is softmax(logits) - one_hot(targets). This form is for eager mode, and overwrites the logits."""
    targets_C1 = targets_C[:, None]
    precise_CV = logits_CV.float()
    if softcap:
        tanh_CV = precise_CV.div_(softcap).tanh_()
        precise_CV = tanh_CV * softcap
    log_probs_CV = torch.log_softmax(precise_CV, dim=1, out=precise_CV)
    loss = -log_probs_CV.gather(1, targets_C1).sum()
    grad_CV = log_probs_CV.exp_().scatter_add_(1, targets_C1, log_probs_CV.new_full(targets_C1.shape, -1))
    if softcap:
        grad_CV *= tanh_CV.square_().neg_().add_(1)
    return loss, grad_CV if grad_CV.dtype == logits_CV.dtype else logits_CV.copy_(grad_CV)


def cross_entropy_to_fuse(logits_CV: Tensor, targets_C: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """The same for torch.compile, which makes one kernel over the logits of it, and stores none of them in fp32."""
    precise_CV = logits_CV.float()
    if softcap:
        tanh_CV = torch.tanh(precise_CV / softcap)
        precise_CV = tanh_CV * softcap
    log_probs_CV = torch.log_softmax(precise_CV, dim=1)
    is_target_CV = torch.arange(logits_CV.shape[1], device=logits_CV.device) == targets_C[:, None]
    losses_C = torch.where(is_target_CV, -log_probs_CV, 0).sum(1)
    grad_CV = log_probs_CV.exp() - is_target_CV.float()
    if softcap:
        grad_CV = grad_CV * (1 - tanh_CV.square())
    return losses_C.sum(), grad_CV.to(logits_CV.dtype)


@dataclass(frozen=True)
class _Options:
    softcap: float | None
    dtype: torch.dtype
    training: bool
    count_correct: bool
    fused: CrossEntropy | None
    onednn: bool


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden_LE: Tensor, weight_VE: Tensor, bias_V: Tensor | None, targets_L: Tensor, options: _Options
    ) -> Tensor:
        inputs = (hidden_LE, weight_VE, bias_V)
        ctx.dtypes = [x.dtype if x is not None else None for x in inputs]
        ctx.gradients = [
            torch.zeros_like(x, dtype=torch.float32) if options.training and needed and x is not None else None
            for x, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        hidden_grad, weight_grad, bias_grad = ctx.gradients
        hidden_LE = hidden_LE.to(options.dtype)
        weight_VE = weight_VE.to(options.dtype)
        bias_V = bias_V.to(options.dtype) if bias_V is not None else None
        loss = hidden_LE.new_zeros((), dtype=torch.float32)
        correct = torch.zeros_like(loss)
        linear = onednn_linear if options.onednn else F.linear
        matmul = onednn_matmul if options.onednn else torch.matmul

        def add_chunk(chunk: slice) -> None:
            """A function, so that one chunk's logits are freed before the next one's are made."""
            hidden_CE = hidden_LE[chunk]
            targets_C = targets_L[chunk]
            logits_CV = linear(hidden_CE, weight_VE, bias_V)
            if options.count_correct:
                correct.add_((logits_CV.argmax(1) == targets_C).sum())
            # A single row would be compiled anew.
            cross_entropy = options.fused if options.fused and len(targets_C) > 1 else cross_entropy_in_place
            chunk_loss, grad_CV = cross_entropy(logits_CV, targets_C, options.softcap)
            del logits_CV
            loss.add_(chunk_loss)
            if bias_grad is not None:
                bias_grad.add_(grad_CV.sum(0, dtype=torch.float32))
            if hidden_grad is not None:
                hidden_grad[chunk] = matmul(grad_CV, weight_VE)
            if weight_grad is not None and options.dtype == torch.float32:
                weight_grad.addmm_(grad_CV.T, hidden_CE)
            elif weight_grad is not None:
                weight_grad.add_(grad_CV.T @ hidden_CE)

        size = FUSED_LOSS_CHUNK if options.fused else LOSS_CHUNK
        # Every type is explicit here, and a compiled kernel must not depend on the caller's autocast.
        with torch.autocast(hidden_LE.device.type, enabled=False):
            for start in range(0, len(targets_L), size):
                add_chunk(slice(start, start + size))
        return torch.stack([loss, correct]) if options.count_correct else loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        scaled = [g if g is None else g.mul_(scale).to(dtype) for g, dtype in zip(gradients, ctx.dtypes, strict=True)]
        return *scaled, None, None


class LossHead(nn.Module):
    """Shares the output layer's parameters. As a module of its own, it has ZeRO-3 gather them once for all chunks."""

    def __init__(self, output_layer: nn.Linear, softcap: float | None) -> None:
        super().__init__()
        self.weight = output_layer.weight
        self.bias = output_layer.bias
        self.softcap = softcap
        # The compiled `cross_entropy_to_fuse`, in a run that compiles.
        self.fused: CrossEntropy | None = None
        self.onednn = False

    def forward(
        self, hidden_LE: Tensor, targets_L: Tensor, count_correct: bool = False, per_token: bool = False
    ) -> Tensor:
        """The summed cross-entropy, or with `per_token` each label's log-probability.

        With `count_correct`, which takes no gradients: the sum, and how many labels are the likeliest token.
        """
        if per_token:
            chunks = zip(hidden_LE.split(LOSS_CHUNK), targets_L.split(LOSS_CHUNK), strict=True)
            # Each label's gradient is known only after the forward pass, so the logits are made again for it.
            return torch.cat([checkpoint(self._logprobs, *chunk, use_reentrant=False) for chunk in chunks])
        device = hidden_LE.device.type
        options = _Options(
            softcap=self.softcap,
            dtype=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype,
            training=torch.is_grad_enabled(),
            count_correct=count_correct,
            fused=self.fused,
            onednn=self.onednn,
        )
        return _ChunkedCrossEntropy.apply(hidden_LE, self.weight, self.bias, targets_L, options)

    def _logprobs(self, hidden_CE: Tensor, targets_C: Tensor) -> Tensor:
        logits_CV = F.linear(hidden_CE.to(self.weight.dtype), self.weight, self.bias).float()
        if self.softcap:
            logits_CV = torch.tanh(logits_CV / self.softcap) * self.softcap
        return -F.cross_entropy(logits_CV, targets_C, reduction="none")
