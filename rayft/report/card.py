"""The model card: what a saved model says of its training, for people."""

from __future__ import annotations

import re
from typing import Any

import yaml

from rayft import storage


def write_card(folder: str, record: dict[str, Any]) -> None:
    is_adapter = storage.exists(storage.join(folder, "adapter_config.json"))
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    header |= {"base_model": record["base_model"]} if record["base_is_on_the_hub"] else {}
    loader = "peft.AutoPeftModelForCausalLM" if is_adapter else "transformers.AutoModelForCausalLM"
    parts = [
        f"---\n{yaml.safe_dump(header | {'tags': ['rayft', 'sft']})}---",
        f"# A fine-tuned {'LoRA adapter' if is_adapter else 'model'}",
        f"It was trained with rayft, and loads with `{loader}`. Use the chat template and the generation settings in "
        "this folder" + (", and the system prompt below." if record["system"] else "."),
        _section("Base model", {"name": record["base_model"]}),
        *([_section("System prompt", {"system": record["system"]})] if record["system"] else []),
        *(_section(name.capitalize(), record[name]) for name in ("result", "data", "settings")),
    ]
    storage.write(storage.join(folder, "README.md"), "\n\n".join(parts).encode() + b"\n")


def _section(title: str, values: dict[str, Any]) -> str:
    """Users' text stays text, inside a fence that it cannot close."""
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"## {title}\n\n{fence}yaml\n{text}{fence}"
