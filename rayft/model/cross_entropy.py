"""Cross-entropy, or another loss, from the hidden states at the labels, a chunk of logits at a time.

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
from rayft.plan.memory import DIVERGENCE_CHUNK, FUSED_LOSS_CHUNK, LOSS_CHUNK

# From logits, targets and a soft cap to the summed loss and its gradient with respect to the logits.
CrossEntropy = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor]]
# From the fp32 logits at some of the labels, and which labels those are, to the loss at each.
LabelLoss = Callable[[Tensor, slice], Tensor]


def cross_entropy_in_place(
    logits_CV: Tensor,
    targets_C: Tensor,
    softcap: float | None,
    label_weights_C: Tensor | None = None,
    per_label: bool = False,
) -> tuple[Tensor, Tensor]:
    """The gradient is softmax(logits) - one_hot(targets). This form is for eager mode, and overwrites the logits."""
    targets_C1 = targets_C[:, None]
    fp32_logits_CV = logits_CV.float()
    if softcap:
        tanh_CV = fp32_logits_CV.div_(softcap).tanh_()
        fp32_logits_CV = tanh_CV * softcap
    log_probs_CV = torch.log_softmax(fp32_logits_CV, dim=1, out=fp32_logits_CV)
    losses_C1 = -log_probs_CV.gather(1, targets_C1)
    grad_CV = log_probs_CV.exp_()
    grad_CV.scatter_add_(1, targets_C1, grad_CV.new_full(targets_C1.shape, -1))
    if softcap:
        # The derivative of softcap x tanh(x / softcap) is 1 - tanh^2.
        grad_CV *= tanh_CV.square_().neg_().add_(1)
    if label_weights_C is not None:
        losses_C1 *= label_weights_C[:, None]
        grad_CV *= label_weights_C[:, None]
    if grad_CV.dtype != logits_CV.dtype:
        grad_CV = logits_CV.copy_(grad_CV)
    loss = losses_C1[:, 0] if per_label else losses_C1.sum()
    return loss, grad_CV


def cross_entropy_to_fuse(logits_CV: Tensor, targets_C: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """The same for torch.compile, which turns it into one kernel that stores no logits in fp32."""
    fp32_logits_CV = logits_CV.float()
    if softcap:
        tanh_CV = torch.tanh(fp32_logits_CV / softcap)
        fp32_logits_CV = tanh_CV * softcap
    log_probs_CV = torch.log_softmax(fp32_logits_CV, dim=1)
    is_target_CV = torch.arange(logits_CV.shape[1], device=logits_CV.device) == targets_C[:, None]
    losses_C = torch.where(is_target_CV, -log_probs_CV, 0).sum(1)
    grad_CV = log_probs_CV.exp() - is_target_CV.float()
    if softcap:
        grad_CV = grad_CV * (1 - tanh_CV.square())
    return losses_C.sum(), grad_CV.to(logits_CV.dtype)


def _capped(logits_CV: Tensor, softcap: float | None) -> Tensor:
    logits_CV = logits_CV.float()
    return torch.tanh(logits_CV / softcap) * softcap if softcap else logits_CV


@dataclass(frozen=True)
class _Options:
    softcap: float | None
    dtype: torch.dtype
    training: bool
    count_correct: bool
    fused: CrossEntropy | None
    onednn: bool
    label_weights_L: Tensor | None
    # Each label's loss, and not their sum. Only for a frozen output layer, whose gradient would mix the labels.
    per_label: bool
    # In place of the cross-entropy.
    label_loss: LabelLoss | None

    @property
    def chunk_size(self) -> int:
        if self.label_loss:
            return DIVERGENCE_CHUNK
        return FUSED_LOSS_CHUNK if self.is_fused else LOSS_CHUNK

    @property
    def is_fused(self) -> bool:
        return self.fused is not None and self.label_weights_L is None and not self.per_label


@dataclass(frozen=True)
class _Sums:
    """What the chunks add to, all in fp32. A gradient that is not needed is None."""

    loss: Tensor
    correct: Tensor
    hidden_grad_LE: Tensor | None
    weight_grad_VE: Tensor | None
    bias_grad_V: Tensor | None


def _loss_and_gradient(logits_CV: Tensor, targets_C: Tensor, chunk: slice, options: _Options) -> tuple[Tensor, Tensor]:
    if options.label_loss:
        with torch.set_grad_enabled(options.training):
            loss = options.label_loss(_capped(logits_CV.requires_grad_(), options.softcap), chunk).sum()
        if not options.training:
            return loss, logits_CV  # No gradient is read, so any tensor will do.
        [grad_CV] = torch.autograd.grad(loss, logits_CV)
        return loss.detach(), grad_CV
    # A single row would be compiled again.
    if options.fused and options.is_fused and len(targets_C) > 1:
        return options.fused(logits_CV, targets_C, options.softcap)
    label_weights_C = None if options.label_weights_L is None else options.label_weights_L[chunk]
    return cross_entropy_in_place(logits_CV, targets_C, options.softcap, label_weights_C, options.per_label)


def _add_chunk(
    sums: _Sums,
    chunk: slice,
    hidden_CE: Tensor,
    weight_VE: Tensor,
    bias_V: Tensor | None,
    targets_C: Tensor,
    options: _Options,
) -> None:
    """A function, so that one chunk's logits are freed before the next one's are made."""
    linear = onednn_linear if options.onednn else F.linear
    matmul = onednn_matmul if options.onednn else torch.matmul
    logits_CV = linear(hidden_CE, weight_VE, bias_V)
    if options.count_correct:
        sums.correct.add_((logits_CV.argmax(1) == targets_C).sum())
    chunk_loss, grad_CV = _loss_and_gradient(logits_CV, targets_C, chunk, options)
    del logits_CV
    if options.per_label:
        sums.loss[chunk].add_(chunk_loss)
    else:
        sums.loss.add_(chunk_loss)
    if sums.bias_grad_V is not None:
        sums.bias_grad_V.add_(grad_CV.sum(0, dtype=torch.float32))
    if sums.hidden_grad_LE is not None:
        sums.hidden_grad_LE[chunk] = matmul(grad_CV, weight_VE)
    if sums.weight_grad_VE is not None:
        if options.dtype == torch.float32:
            sums.weight_grad_VE.addmm_(grad_CV.T, hidden_CE)
        else:
            sums.weight_grad_VE.add_(grad_CV.T @ hidden_CE)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients while its logits exist, so those are neither saved nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden_LE: Tensor, weight_VE: Tensor, bias_V: Tensor | None, targets_L: Tensor, options: _Options
    ) -> Tensor:
        ctx.dtypes = []
        ctx.gradients = []
        for tensor, needs_grad in zip((hidden_LE, weight_VE, bias_V), ctx.needs_input_grad, strict=False):
            if tensor is not None and needs_grad and options.training:
                ctx.dtypes.append(tensor.dtype)
                ctx.gradients.append(torch.zeros_like(tensor, dtype=torch.float32))
            else:
                ctx.dtypes.append(None)
                ctx.gradients.append(None)
        hidden_grad_LE, weight_grad_VE, bias_grad_V = ctx.gradients
        sums = _Sums(
            loss=hidden_LE.new_zeros(targets_L.shape if options.per_label else (), dtype=torch.float32),
            correct=hidden_LE.new_zeros((), dtype=torch.float32),
            hidden_grad_LE=hidden_grad_LE,
            weight_grad_VE=weight_grad_VE,
            bias_grad_V=bias_grad_V,
        )
        hidden_LE = hidden_LE.to(options.dtype)
        weight_VE = weight_VE.to(options.dtype)
        if bias_V is not None:
            bias_V = bias_V.to(options.dtype)

        chunk_size = options.chunk_size
        # Every dtype is explicit here, and a compiled kernel must not depend on the caller's autocast.
        with torch.autocast(hidden_LE.device.type, enabled=False):
            for start in range(0, len(targets_L), chunk_size):
                chunk = slice(start, start + chunk_size)
                _add_chunk(sums, chunk, hidden_LE[chunk], weight_VE, bias_V, targets_L[chunk], options)
        return torch.stack([sums.loss, sums.correct]) if options.count_correct else sums.loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        # The graph outlives this call, and must not keep them alive.
        ctx.gradients = None
        if grad_output.ndim:
            grad_output = grad_output[:, None]  # Each label scales its own row.
        scaled = [
            None if gradient is None else gradient.mul_(grad_output).to(dtype)
            for gradient, dtype in zip(gradients, ctx.dtypes, strict=True)
        ]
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
        self,
        hidden_LE: Tensor,
        targets_L: Tensor | None,
        count_correct: bool = False,
        per_token: bool = False,
        label_weights_L: Tensor | None = None,
        label_loss: LabelLoss | None = None,
    ) -> Tensor:
        """The sum of the cross-entropy or of `label_loss`, or with `per_token` each label's log-probability.

        With `count_correct`, which takes no gradients: the sum, and how many labels are the likeliest token.
        Without targets: the logits.
        """
        if targets_L is None:
            return self._logits(hidden_LE, onednn_linear if self.onednn else F.linear)
        if per_token and any(parameter.requires_grad for parameter in self.parameters()):
            chunks = zip(hidden_LE.split(LOSS_CHUNK), targets_L.split(LOSS_CHUNK), strict=True)
            # Each label's part in the weight's gradient is known only later, so the logits are made again for it.
            return torch.cat([checkpoint(self._logprobs, *chunk, use_reentrant=False) for chunk in chunks])
        device = hidden_LE.device.type
        options = _Options(
            softcap=self.softcap,
            dtype=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype,
            training=torch.is_grad_enabled(),
            count_correct=count_correct,
            fused=self.fused,
            onednn=self.onednn,
            label_weights_L=label_weights_L,
            per_label=per_token,
            label_loss=label_loss,
        )
        loss = _ChunkedCrossEntropy.apply(hidden_LE, self.weight, self.bias, targets_L, options)
        return -loss if per_token else loss

    def _logprobs(self, hidden_CE: Tensor, targets_C: Tensor) -> Tensor:
        return -F.cross_entropy(self._logits(hidden_CE, F.linear), targets_C, reduction="none")

    def _logits(self, hidden_CE: Tensor, linear: Callable[..., Tensor]) -> Tensor:
        return _capped(linear(hidden_CE.to(self.weight.dtype), self.weight, self.bias), self.softcap)
