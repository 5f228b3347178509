"""The model card: the README.md that tells people how a saved model was trained."""

from __future__ import annotations

import json
import re
from types import SimpleNamespace
from typing import Any

import yaml

from rayft import storage
from rayft.model.architecture import auto_class

MERGE_FOR_VLLM = (
    "vLLM does not load an adapter that trains special tokens. To serve it there, use `rayft export --merge`."
)
MERGE_FOR_ROPE = (
    "An adapter cannot hold rope_scaling. Outside rayft, give it to the base model too, or use `rayft export --merge`."
)


def write_card(folder: str, record: dict[str, Any]) -> None:
    """`record` is the content of training.json."""
    is_adapter = storage.exists(storage.join(folder, "adapter_config.json"))
    loader = "peft.AutoPeftModelForCausalLM" if is_adapter else _model_loader(folder)
    parts = [
        _front_matter(record, is_adapter),
        _introduction(record, is_adapter, loader),
        _section("Base model", {"name": record["base_model"]}),
    ]
    for name, title in (("ref_model", "Reference model"), ("teacher_model", "Teacher")):
        if name in record:
            parts.append(_section(title, {"name": record[name]}))
    if record["system"]:
        parts.append(_section("System prompt", {"system": record["system"]}))
    if record.get("chat_template_kwargs"):
        parts.append(_section("Variables for the chat template", record["chat_template_kwargs"]))
    for name in ("result", "data", "settings"):
        parts.append(_section(name.capitalize(), record[name]))
    text = "\n\n".join(parts) + "\n"
    storage.write(storage.join(folder, "README.md"), text.encode())


def _front_matter(record: dict[str, Any], is_adapter: bool) -> str:
    """The metadata that the Hugging Face hub reads."""
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if record["settings"].get("use_images") else "text-generation",
        "tags": ["rayft", record["settings"].get("objective", "sft")],
    }
    if record["base_is_on_the_hub"]:
        metadata["base_model"] = record["base_model"]
    return f"---\n{yaml.safe_dump(metadata)}---"


def _model_loader(folder: str) -> str:
    """From the file alone, since building the config could run the model's own code."""
    settings = json.loads(storage.read(storage.join(folder, "config.json")))
    model_config = SimpleNamespace(**{"architectures": None, "model_type": None} | settings)
    return f"transformers.{auto_class(model_config).__name__}"


def _introduction(record: dict[str, Any], is_adapter: bool, loader: str) -> str:
    kind = "LoRA adapter" if is_adapter else "model"
    system_prompt = ", and the system prompt below" if record["system"] else ""
    text = (
        f"# A fine-tuned {kind}\n\n"
        f"It was trained with rayft, and loads with `{loader}`. "
        f"Use the chat template and the generation settings in this folder{system_prompt}."
    )
    if record.get("chat_template_kwargs"):
        text += " Give the variables below to `apply_chat_template`, or to a server as `chat_template_kwargs`."
    if record["settings"].get("use_images"):
        text += f"\n\n{_describe_images(record['settings'])}"
    if is_adapter and record["settings"].get("train_special_tokens"):
        text += f"\n\n{MERGE_FOR_VLLM}"
    if is_adapter and record["settings"].get("rope_scaling"):
        text += f"\n\n{MERGE_FOR_ROPE}"
    return text


def _describe_images(settings: dict[str, Any]) -> str:
    text = "It was trained on images, which were turned upright and put on white. Use the processor in this folder."
    if settings.get("processor_kwargs"):
        text += " Its files have the `processor_kwargs` below. Gemma's processors also need them in each call."
    if settings.get("max_pixels"):
        text += " Unless the processor has `max_pixels` itself, as Qwen's has, first scale images down to that."
    return text


def _section(title: str, values: dict[str, Any]) -> str:
    """The code fence is longer than any run of backticks in the user's text, so that text cannot close it."""
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"## {title}\n\n{fence}yaml\n{text}{fence}"
