"""The reference for rows with images: the stock processor and model, one example at a time.

It shares no code with rayft, and runs the vision tower again for every sequence.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoConfig

from support import plain, vlms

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


@torch.no_grad()
def assert_same_model(base, folder, wanted, encoder, row):
    """The saved result and the model `wanted` answer a row alike."""
    models = (plain.load_result(base, folder), wanted, plain.load(base))
    got, trained, start = (label_logits(model, encoder, row["messages"], row)[0] for model in models)
    # Measured against what training changed, or an untrained model would pass.
    assert (got - trained).norm() < 1e-2 * (trained - start).norm(), "the saved result is not the trained model"
