"""The reference for rows with images: the stock processor and model, one example at a time.

It shares no code with rayft, and runs the vision tower again for every sequence.
"""

import copy
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoConfig

from support import plain, vlms

BETA = 0.1
# The parts of the models in `vlms`, by their names. The first match counts.
PARTS = {
    "projector": r"model\.(connector|multi_modal_projector|visual\.merger|visual\.deepstack_merger_list)\b",
    "vision_tower": r"model\.(vision_model|vision_tower|visual)\b",
    "language_model": "",
}


@dataclass
class Encoder:
    processor: object
    end_of_turn: str
    image_folder: Path

    def with_parts(self, messages, images):
        """Each `<image>` becomes a part that holds the next image."""
        pictures = (Image.open(Path(self.image_folder) / name).convert("RGB") for name in images)
        chat = []
        for message in messages:
            parts = []
            for piece in re.split("(<image>)", message["content"]):
                if piece == "<image>":
                    parts.append({"type": "image", "image": next(pictures)})
                elif piece:
                    parts.append({"type": "text", "text": piece})
            chat.append({"role": message["role"], "content": parts})
        return chat

    def inputs(self, chat, **options):
        return self.processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt", **options)

    def encode(self, messages, images):
        """The model's inputs, and a mask of each answer from the generation prompt through the end of the turn."""
        chat = self.with_parts(messages, images)
        inputs = self.inputs(chat)
        ids = inputs["input_ids"][0].tolist()
        end_id = self.processor.tokenizer.convert_tokens_to_ids(self.end_of_turn)
        is_label = torch.zeros(len(ids), dtype=torch.bool)
        for number, message in enumerate(chat):
            if message["role"] == "assistant":
                prompt = self.inputs(chat[:number], add_generation_prompt=True)["input_ids"][0].tolist()
                assert ids[: len(prompt)] == prompt, "the template changes earlier turns"
                is_label[len(prompt) : ids.index(end_id, len(prompt)) + 1] = True
        return inputs, is_label


def encoder_of(folder, image_folder, **processor_kwargs):
    family = vlms.FAMILIES[AutoConfig.from_pretrained(folder).model_type]
    return Encoder(vlms.load_processor(folder, **processor_kwargs), family.end_of_turn, image_folder)


def exchange(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def label_logits(model, encoder, messages, row):
    """The logits that predict the labels, and the labels."""
    inputs, is_label = encoder.encode(messages, row.get("images", []))
    logits = model(**inputs, use_cache=False).logits[0]
    return logits[:-1][is_label[1:]], inputs["input_ids"][0][is_label]


def log_ratio(model, reference, encoder, row, answer):
    """Of an answer to the row's prompt and images: log p(model) - log p(reference)."""
    messages = exchange(row["prompt"], answer)
    nll = F.cross_entropy(*label_logits(model, encoder, messages, row), reduction="sum")
    with torch.no_grad():
        reference_nll = F.cross_entropy(*label_logits(reference, encoder, messages, row), reduction="sum")
    return reference_nll - nll


def sft(model, _, encoder, rows):
    losses = [F.cross_entropy(*label_logits(model, encoder, row["messages"], row), reduction="none") for row in rows]
    return torch.cat(losses).mean()


def dpo(model, reference, encoder, rows):
    margins = []
    for row in rows:
        chosen = log_ratio(model, reference, encoder, row, row["chosen"])
        rejected = log_ratio(model, reference, encoder, row, row["rejected"])
        margins.append(BETA * (chosen - rejected))
    return -F.logsigmoid(torch.stack(margins)).mean()


def kto(model, reference, encoder, rows):
    """The reference point z comes from each prompt, with its own images, and the answer of the row before it."""
    with torch.no_grad():
        mismatches = [
            log_ratio(model, reference, encoder, row, rows[index - 1]["completion"]) for index, row in enumerate(rows)
        ]
    z = torch.stack(mismatches).mean().clamp(min=0)
    losses = []
    for row in rows:
        gain = log_ratio(model, reference, encoder, row, row["completion"]) - z
        losses.append(1 - torch.sigmoid(BETA * (gain if row["label"] else -gain)))
    return torch.stack(losses).mean()


def distill(model, teacher, encoder, rows):
    """KL(teacher || student) at each label."""
    divergences = []
    for row in rows:
        student_logits, _ = label_logits(model, encoder, row["messages"], row)
        with torch.no_grad():
            teacher_logits, _ = label_logits(teacher, encoder, row["messages"], row)
        log_p = teacher_logits.log_softmax(-1)
        divergences.append((log_p.exp() * (log_p - student_logits.log_softmax(-1))).sum(-1))
    return torch.cat(divergences).mean()


OBJECTIVES = {"sft": sft, "dpo": dpo, "kto": kto, "distill": distill}


def part_of(name):
    return next(part for part, pattern in PARTS.items() if re.match(pattern, name))


def with_adapters(model, config):
    torch.manual_seed(42)
    return get_peft_model(model, config)


def starting_model(folder, train_type, train_projector=False, train_vision_tower=False):
    model = plain.load(folder)
    is_trained = {"language_model": True, "projector": train_projector, "vision_tower": train_vision_tower}
    if train_type == "full":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(is_trained[part_of(name)])
        return model

    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if name != "lm_head" and is_trained[part_of(name)]]
    # Gemma 3's projector has no linear layer to adapt.
    is_whole = train_projector and not any(part_of(name) == "projector" for name in linear)
    whole = ["multi_modal_projector"] if is_whole else None
    return with_adapters(model, LoraConfig(r=8, lora_alpha=32, target_modules=targets, modules_to_save=whole))


def loop(model, encoder, rows, batch, rates, objective="sft", teacher=None):
    """Trains on the rows in order, one step for each rate. Returns each step's figures."""
    other = copy.deepcopy(model) if objective in ("dpo", "kto") else teacher
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0.0)
    batches = [rows[start : start + batch] for start in range(0, len(rows), batch)]
    steps = []
    for number, rate in enumerate(rates):
        # With zeros and not None, Adam also moves a vision weight in a step that has no image.
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        loss = OBJECTIVES[objective](model, other, encoder, batches[number % len(batches)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
    model.eval()
    return steps


def train(folder, rows, image_folder, train_type, batch, rates, objective="sft", teacher_model=None, **parts):
    """`parts` are `train_projector` and `train_vision_tower`. Returns each step's figures, and the model."""
    model = starting_model(folder, train_type, **parts)
    teacher = plain.load(teacher_model) if teacher_model else None
    return loop(model, encoder_of(folder, image_folder), rows, batch, rates, objective, teacher), model


@torch.no_grad()
def assert_same_model(base, folder, wanted, encoder, row):
    """The saved result and the model `wanted` answer a row alike."""
    models = (plain.load_result(base, folder), wanted, plain.load(base))
    got, trained, start = (label_logits(model, encoder, row["messages"], row)[0] for model in models)
    # Measured against what training changed, or an untrained model would pass.
    assert (got - trained).norm() < 1e-2 * (trained - start).norm(), "the saved result is not the trained model"
