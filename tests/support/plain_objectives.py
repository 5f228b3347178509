"""The reference for preference tuning and distillation: stock transformers and PEFT, one sequence at a time.

It shares no code with rayft, computes every prompt again for each answer, and keeps whole logits.
"""

import copy
import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from support import plain, plain_images

DEFAULT_BETA = {"sft": None, "dpo": 0.1, "orpo": 0.1, "simpo": 2.0, "kto": 0.1, "distill": 0.0}


@dataclass
class Settings:
    beta: float
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    simpo_gamma: float = 1.0
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    distill_temperature: float = 1.0
    sft_weight: float = 0.0


def preference_rows(lengths, seed=0):
    """Rows whose prompts, chosen and rejected answers have these numbers of characters, and so of tokens."""
    rng = random.Random(seed)
    # The two answers have no letter in common, so even the shortest ones differ.
    return [
        {
            "prompt": "".join(rng.choices("abcdefgh", k=prompt)),
            "chosen": "".join(rng.choices("stuvwxyz", k=chosen)),
            "rejected": "".join(rng.choices("ijklmnop", k=rejected)),
        }
        for prompt, chosen, rejected in lengths
    ]


def labelled_rows(lengths, seed=0):
    """Rows from (characters of the prompt, characters of the answer, whether the answer is good)."""
    rng = random.Random(seed)
    return [
        {
            "prompt": "".join(rng.choices("abcdefgh", k=prompt)),
            "completion": "".join(rng.choices("stuvwxyz" if is_good else "ijklmnop", k=answer)),
            "label": bool(is_good),
        }
        for prompt, answer, is_good in lengths
    ]


def answer_logits(model, tokenizer, row, answer):
    """The logits that predict the answer's tokens through its end-of-turn token, and those tokens.

    The row gives the prompt. If it may have images, `tokenizer` is a `plain_images.Encoder`, and the row may be a whole
    chat, with any number of answers.
    """
    if "messages" in row:
        return plain_images.label_logits(model, tokenizer, row["messages"], row)
    prompt = row.get("prompt") or row["question"]
    if isinstance(tokenizer, plain_images.Encoder):
        return plain_images.label_logits(model, tokenizer, plain_images.exchange(prompt, answer), row)
    user = {"role": "user", "content": prompt}
    assistant = {"role": "assistant", "content": answer}
    start = len(tokenizer.apply_chat_template([user], add_generation_prompt=True, return_dict=False))
    ids = tokenizer.apply_chat_template([user, assistant], return_dict=False)
    if tokenizer.decode(ids[-1:]) == "\n":
        ids = ids[:-1]
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    return logits[start - 1 : -1], torch.tensor(ids[start:])


def answer_logprobs(model, tokenizer, row, answer):
    """One log-probability for each label token."""
    logits, labels = answer_logits(model, tokenizer, row, answer)
    return -F.cross_entropy(logits, labels, reduction="none")


def sums(logprobs):
    return torch.stack([answer.sum() for answer in logprobs])


def means(logprobs):
    return torch.stack([answer.mean() for answer in logprobs])


def lengths_of(logprobs):
    return torch.tensor([len(answer) for answer in logprobs])


def both_sides(model, tokenizer, rows):
    chosen = [answer_logprobs(model, tokenizer, row, row["chosen"]) for row in rows]
    rejected = [answer_logprobs(model, tokenizer, row, row["rejected"]) for row in rows]
    return chosen, rejected


def smoothed_sigmoid_loss(margins, smoothing):
    return -(1 - smoothing) * F.logsigmoid(margins) - smoothing * F.logsigmoid(-margins)


def pair_metrics(chosen_rewards, rejected_rewards, chosen_logps, rejected_logps):
    return {
        "rewards/chosen": chosen_rewards.mean(),
        "rewards/rejected": rejected_rewards.mean(),
        "rewards/margins": (chosen_rewards - rejected_rewards).mean(),
        "rewards/accuracies": (chosen_rewards > rejected_rewards).double().mean(),
        "logps/chosen": chosen_logps.mean(),
        "logps/rejected": rejected_logps.mean(),
    }


# Each objective returns its loss, its metrics, and the log-probabilities of the answers that `sft_weight` learns.


def sft(model, _, tokenizer, rows, settings):
    weighted = [row.get("weight", 1) * answer_logprobs(model, tokenizer, row, row.get("answer")) for row in rows]
    return -torch.cat(weighted).mean(), {}, []


def dpo(model, reference, tokenizer, rows, settings):
    beta = settings.beta
    chosen, rejected = both_sides(model, tokenizer, rows)
    with torch.no_grad():
        reference_chosen, reference_rejected = both_sides(reference, tokenizer, rows)
    chosen_ratios = sums(chosen) - sums(reference_chosen)
    rejected_ratios = sums(rejected) - sums(reference_rejected)
    margins = beta * (chosen_ratios - rejected_ratios)
    if settings.loss_type == "sigmoid":
        losses = smoothed_sigmoid_loss(margins, settings.label_smoothing)
    elif settings.loss_type == "hinge":
        losses = (1 - margins).clamp(min=0)
    elif settings.loss_type == "ipo":
        gaps = chosen_ratios / lengths_of(chosen) - rejected_ratios / lengths_of(rejected)
        losses = (gaps - 1 / (2 * beta)).square()
    else:
        raise ValueError(f"unknown loss_type: {settings.loss_type}")
    metrics = pair_metrics(beta * chosen_ratios, beta * rejected_ratios, sums(chosen), sums(rejected))
    return losses.mean(), metrics, chosen


def log_odds(logps):
    return logps - torch.log(-torch.expm1(logps))


def orpo(model, _, tokenizer, rows, settings):
    beta = settings.beta
    chosen, rejected = both_sides(model, tokenizer, rows)
    chosen_logps = means(chosen)
    rejected_logps = means(rejected)
    losses = -chosen_logps - beta * F.logsigmoid(log_odds(chosen_logps) - log_odds(rejected_logps))
    metrics = pair_metrics(beta * chosen_logps, beta * rejected_logps, chosen_logps, rejected_logps)
    return losses.mean(), metrics, chosen


def simpo(model, _, tokenizer, rows, settings):
    beta = settings.beta
    chosen, rejected = both_sides(model, tokenizer, rows)
    chosen_logps = means(chosen)
    rejected_logps = means(rejected)
    margins = beta * (chosen_logps - rejected_logps) - settings.simpo_gamma
    losses = smoothed_sigmoid_loss(margins, settings.label_smoothing)
    metrics = pair_metrics(beta * chosen_logps, beta * rejected_logps, chosen_logps, rejected_logps)
    return losses.mean(), metrics, chosen


@torch.no_grad()
def reference_point(model, reference, tokenizer, rows):
    """KTO's z, from each prompt with the answer of the row before it."""
    if len(rows) == 1:
        return torch.tensor(0.0)  # The only answer at hand is the prompt's own.
    ratios = []
    for index, row in enumerate(rows):
        mismatch = (row, rows[index - 1]["completion"])
        logp = answer_logprobs(model, tokenizer, *mismatch).sum()
        reference_logp = answer_logprobs(reference, tokenizer, *mismatch).sum()
        ratios.append(logp - reference_logp)
    return torch.stack(ratios).mean().clamp(min=0)


def kto(model, reference, tokenizer, rows, settings):
    beta = settings.beta
    answers = [answer_logprobs(model, tokenizer, row, row["completion"]) for row in rows]
    with torch.no_grad():
        reference_answers = [answer_logprobs(reference, tokenizer, row, row["completion"]) for row in rows]
    logps = sums(answers)
    ratios = logps - sums(reference_answers)
    z = reference_point(model, reference, tokenizer, rows)
    is_good = torch.tensor([bool(row["label"]) for row in rows])
    if_good = settings.desirable_weight * (1 - torch.sigmoid(beta * (ratios - z)))
    if_bad = settings.undesirable_weight * (1 - torch.sigmoid(beta * (z - ratios)))

    metrics = {"kl": z}
    for side, mask in [("chosen", is_good), ("rejected", ~is_good)]:
        if mask.any():
            metrics[f"rewards/{side}"] = beta * ratios[mask].mean()
            metrics[f"logps/{side}"] = logps[mask].mean()
    if is_good.any() and not is_good.all():
        metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    good_answers = [answer for answer, row in zip(answers, rows, strict=True) if row["label"]]
    return torch.where(is_good, if_good, if_bad).mean(), metrics, good_answers


def kl(log_p, log_q):
    """KL(P || Q) at each position."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def divergence(student, teacher, beta):
    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def distill(model, teacher, tokenizer, rows, settings):
    divergences = []
    answers = []
    for row in rows:
        logits, labels = answer_logits(model, tokenizer, row, row.get("answer"))
        with torch.no_grad():
            teacher_logits, _ = answer_logits(teacher, tokenizer, row, row.get("answer"))
        # The supervised term is that of plain training: the student's whole vocabulary, and no temperature.
        answers.append(-F.cross_entropy(logits, labels, reduction="none"))
        vocabulary = min(logits.shape[-1], teacher_logits.shape[-1])
        student_logprobs = F.log_softmax(logits[:, :vocabulary] / settings.distill_temperature, dim=-1)
        teacher_logprobs = F.log_softmax(teacher_logits[:, :vocabulary] / settings.distill_temperature, dim=-1)
        divergences.append(row.get("weight", 1) * divergence(student_logprobs, teacher_logprobs, settings.beta))
    return torch.cat(divergences).mean(), {}, answers


OBJECTIVES = {"sft": sft, "dpo": dpo, "orpo": orpo, "simpo": simpo, "kto": kto, "distill": distill}


def step_loss(model, other, tokenizer, rows, objective, given):
    """The loss of these rows as one step, and its figures as numbers."""
    settings = Settings(**{"beta": DEFAULT_BETA[objective]} | given)
    loss, metrics, learned = OBJECTIVES[objective](model, other, tokenizer, rows, settings)
    if settings.sft_weight and learned:
        loss = loss - settings.sft_weight * torch.cat(learned).mean()
    return loss, {name: value.item() for name, value in {"loss": loss, **metrics}.items()}


@torch.no_grad()
def evaluate(model, other, tokenizer, rows, objective, **settings):
    """The loss and metrics of the rows as one step. `other` is the reference, the teacher or None."""
    model.eval()
    if other is not None:
        other.eval()
    _, figures = step_loss(model, other, tokenizer, rows, objective, settings)
    return figures


def starting_model(folder, train_type, adapter=None):
    model = plain.load(folder)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
        if train_type == "full":
            model = model.merge_and_unload().requires_grad_(True)
    elif train_type == "lora":
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    return model.eval()


def train(
    folder,
    rows,
    objective,
    train_type,
    batch,
    rates,
    clip=1.0,
    adapter=None,
    ref_model=None,
    teacher_model=None,
    **settings,
):
    """Trains on the rows in order, one step for each rate. Returns each step's figures, and the model."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = starting_model(folder, train_type, adapter)
    other = None
    if objective == "distill":
        other = plain.load(teacher_model)
    elif objective in ("dpo", "kto"):
        other = plain.load(ref_model) if ref_model else copy.deepcopy(model)
    if other is not None:
        other.requires_grad_(False).eval()

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0.0)
    return loop(model, other, tokenizer, rows, objective, batch, rates, [optimizer], clip, **settings), model


def loop(model, other, tokenizer, rows, objective, batch, rates, optimizers, clip=1.0, **settings):
    """Returns each step's figures."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    batches = [rows[start : start + batch] for start in range(0, len(rows), batch)]
    steps = []
    for number, rate in enumerate(rates):
        # With zeros and not None, an optimizer also moves a vision weight in a step that has no image.
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        loss, figures = step_loss(model, other, tokenizer, batches[number % len(batches)], objective, settings)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, clip or math.inf)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        steps.append(figures | {"grad_norm": norm.item()})
    return steps
