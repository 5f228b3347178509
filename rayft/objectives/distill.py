"""Distillation: at each label, the student learns the teacher's whole distribution (arXiv 2306.13649).

Tensor names end in their shape: C labels in a chunk, V vocabulary.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from rayft.config import ResolvedConfig
from rayft.data.steps import MicroBatch
from rayft.model.outputs import Outputs
from rayft.objectives.base import NO_CONTEXT, Context, LossAndMetrics, Objective


class Distillation(Objective):
    normalize_by = "tokens"

    def __init__(self, config: ResolvedConfig) -> None:
        self.divergence = partial(divergence, beta=config.beta, temperature=config.distill_temperature)
        self.sft_weight = config.sft_weight

    def loss(self, outputs: Outputs, batch: MicroBatch, context: Context = NO_CONTEXT) -> LossAndMetrics:
        assert context.teach
        loss = context.teach(batch, lambda teacher: outputs.divergence_sum(teacher, self.divergence))
        is_training = torch.is_grad_enabled()
        if is_training and not self.sft_weight:
            # The metrics take one more pass over the logits.
            return loss, {}
        metrics = {"nll_loss": outputs.nll_sum()}
        if not is_training:
            metrics["token_accuracy"] = outputs.correct_tokens()
        return loss + self.sft_weight * metrics["nll_loss"], metrics


def divergence(student_logits_CV: Tensor, teacher_logits_CV: Tensor, beta: float, temperature: float) -> Tensor:
    """KL(T || S) at a beta of 0, and KL(S || T) at 1.

    Between them it is beta KL(T || M) + (1 - beta) KL(S || M), with M = beta T + (1 - beta) S.
    """
    # Models with one tokenizer may pad their vocabularies to different sizes.
    vocab_size = min(student_logits_CV.shape[1], teacher_logits_CV.shape[1])
    student_CV = torch.log_softmax(student_logits_CV[:, :vocab_size] / temperature, dim=1)
    teacher_CV = torch.log_softmax(teacher_logits_CV[:, :vocab_size] / temperature, dim=1)
    if beta == 0:
        return _kl(teacher_CV, student_CV)
    if beta == 1:
        return _kl(student_CV, teacher_CV)
    mixture_CV = torch.logaddexp(teacher_CV + math.log(beta), student_CV + math.log(1 - beta))
    return beta * _kl(teacher_CV, mixture_CV) + (1 - beta) * _kl(student_CV, mixture_CV)


def _kl(log_p_CV: Tensor, log_q_CV: Tensor) -> Tensor:
    return (log_p_CV.exp() * (log_p_CV - log_q_CV)).sum(1)
