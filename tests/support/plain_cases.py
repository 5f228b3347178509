"""The plain loop for any mix of objective, adapter, optimizer and images. It shares no code with rayft."""

import copy

import torch
from bitsandbytes.optim import AdamW8bit
from peft import LoraConfig, PeftModel
from transformers import Adafactor, AutoTokenizer

from support import plain, plain_images, plain_objectives


def is_trained(name, with_vision):
    return with_vision or plain_images.part_of(name) == "language_model"


def with_new_adapter(model, with_vision, **options):
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if name != "lm_head" and is_trained(name, with_vision)]
    return plain_images.with_adapters(model, LoraConfig(lora_alpha=32, target_modules=targets, **options))


def starting_model(folder, settings):
    model = plain.load(folder)
    with_vision = settings.get("train_vision_tower", False)
    if settings.get("train_type") == "full":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(is_trained(name, with_vision))
        return model
    if "adapter" in settings:
        return PeftModel.from_pretrained(model, settings["adapter"], is_trainable=True)
    options = {name: settings[name] for name in ("use_rslora", "use_dora", "modules_to_save") if name in settings}
    return with_new_adapter(model, with_vision, r=settings["lora_rank"], **options)


def optimizers_for(model, optim, weight_decay=0.0, **adam):
    """One for each parameter. Norms never decay."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    optimizers = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_embedding = id(parameter) in embeddings
        is_hidden_matrix = parameter.ndim == 2 and not is_embedding and "lm_head" not in name
        decay = 0.0 if "norm" in name else weight_decay
        if optim == "adafactor":
            made = Adafactor([parameter], lr=1, weight_decay=decay, scale_parameter=False, relative_step=False)
        elif optim == "muon" and is_hidden_matrix:
            made = torch.optim.Muon([parameter], weight_decay=decay, adjust_lr_fn="match_rms_adamw")
        elif optim == "adamw_8bit" and not is_embedding:
            made = AdamW8bit([parameter], weight_decay=decay, **adam)
        else:
            made = torch.optim.AdamW([parameter], weight_decay=decay, **adam)
        optimizers.append(made)
    return optimizers


def loop_on_images(model, encoder, rows, batch, rates, objective="sft", teacher=None):
    """With AdamW, on the rows in order. Returns each step's loss and gradient norm."""
    other = copy.deepcopy(model) if objective in ("dpo", "kto") else teacher
    optimizers = optimizers_for(model, "adamw")
    steps = plain_objectives.loop(model.train(), other, encoder, rows, objective, batch, rates, optimizers)
    model.eval()
    return [{"loss": step["loss"], "grad_norm": step["grad_norm"]} for step in steps]


def train_on_images(folder, rows, image_folder, train_type, batch, rates, objective="sft", teacher_model=None, **parts):
    """`parts` are `train_projector` and `train_vision_tower`. Returns each step's figures, and the model."""
    model = plain_images.starting_model(folder, train_type, **parts)
    teacher = plain.load(teacher_model) if teacher_model else None
    encoder = plain_images.encoder_of(folder, image_folder)
    return loop_on_images(model, encoder, rows, batch, rates, objective, teacher), model


def train(settings, rows, image_folder=None):
    """`settings` are rayft's, with a model that is already rounded to any `quant_bits`. Returns each step's figures."""
    folder = settings["model"]
    model = starting_model(folder, settings).eval()
    other = plain.load(settings["teacher_model"]) if "teacher_model" in settings else copy.deepcopy(model)
    tokenizer = plain_images.encoder_of(folder, image_folder) if image_folder else AutoTokenizer.from_pretrained(folder)
    return plain_objectives.loop(
        model,
        other.requires_grad_(False).eval(),
        tokenizer,
        rows,
        settings["objective"],
        batch=settings["global_batch_size"],
        rates=[settings["learning_rate"]] * settings["max_steps"],
        optimizers=optimizers_for(model, settings["optim"]),
    )
