"""Counts the other tools' example recipes that `rayft plan` accepts as what they are.

Usage: python benchmarks/recipes.py --llamafactory DIR --axolotl DIR --trl DIR --swift DIR

It counts apart those for supervised training on text, for preferences or distillation on text, and for images.
Each DIR is a checkout of that tool. A recipe is translated as it stands, from the checkout's root. Its model and data
may be gated or huge, so the plan is made without the data and for a tiny model of a like kind. Nothing is downloaded.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ["HF_HUB_OFFLINE"] = "1"

import yaml
from support import tiny

import rayft
from rayft.cli.arguments import parse_arguments

IMAGE_NAMES = re.compile(r"mllm|vl\b|[-_]vl(?!lm)|omni|llava|vision|ocr|coco|image|grounding|rlhf_v", re.IGNORECASE)
AUDIO_AND_VIDEO_NAMES = re.compile(r"audio|video|asr|tts|speech|voxtral", re.IGNORECASE)
# By the tools' names for a method.
OBJECTIVES = {name: name for name in ("sft", "dpo", "orpo", "simpo", "kto")}
OBJECTIVES |= {"pt": "sft", "ipo": "dpo", "cpo": "simpo", "gkd": "distill"}
SHELL_VALUES = {"$nproc_per_node": "2", "$nnodes": "1"}


@dataclass
class Example:
    name: str
    words: list[str]
    # As the recipe itself says, read without rayft's tables.
    trains_adapter: bool
    environment: dict[str, str] = field(default_factory=dict)
    objective: str = "sft"
    has_images: bool = False

    @property
    def kind(self) -> str:
        if self.has_images:
            return "images"
        return "supervised" if self.objective == "sft" else "preferences and distillation"


def yaml_files(folder: str) -> Iterator[tuple[str, dict]]:
    for path in sorted(Path(folder).rglob("*.y*ml")):
        with contextlib.suppress(yaml.YAMLError):
            content = yaml.safe_load(path.read_bytes())
            if isinstance(content, dict):
                yield str(path), content


def llamafactory(_scratch: Path) -> Iterator[Example]:
    for path, recipe in yaml_files("examples"):
        objective = OBJECTIVES.get(recipe.get("pref_loss")) or OBJECTIVES.get(recipe.get("stage"))
        if objective and recipe.get("do_train") and not AUDIO_AND_VIDEO_NAMES.search(recipe["dataset"]):
            trains_adapter = recipe["finetuning_type"] != "full"
            has_images = bool(IMAGE_NAMES.search(recipe["dataset"]))
            yield Example(path, [path], trains_adapter, objective=objective, has_images=has_images)


def axolotl(_scratch: Path) -> Iterator[Example]:
    for path, recipe in yaml_files("examples"):
        other_kinds = ("reward_model", "process_reward_model", "diffusion")
        objective = OBJECTIVES.get(recipe.get("rl") or "sft")
        has_images = bool(recipe.get("processor_type"))
        if has_images and AUDIO_AND_VIDEO_NAMES.search(path):
            continue
        if objective and "base_model" in recipe and not any(map(recipe.get, other_kinds)):
            yield Example(path, [path], bool(recipe.get("adapter")), objective=objective, has_images=has_images)


def trl(scratch: Path) -> Iterator[Example]:
    """TRL has one example file. Its manual has more."""
    texts = [Path("examples/cli_configs/example_config.yaml").read_text()]
    manual = Path("docs/source/clis.md").read_text()
    texts += re.findall(r"```yaml\n(# (?:sft|dpo|kto)_config.yaml\n.*?)```", manual, re.DOTALL)
    for number, text in enumerate(texts):
        path = scratch / f"trl-{number}.yaml"
        path.write_text(text)
        command = re.match(r"# (dpo|kto)_config", text)
        objective = command[1] if command else "sft"
        # The flag takes the place of TRL's command.
        words = [str(path), "--objective", objective] if command else [str(path)]
        yield Example(path.name, words, trains_adapter=bool(yaml.safe_load(text).get("use_peft")), objective=objective)


def swift(_scratch: Path) -> Iterator[Example]:
    for path in sorted(Path("examples").rglob("*.sh")):
        text = re.sub(r"\$\(expr .*?\)", "8", path.read_text().replace("\\\n", " "))
        for before, command, flags in re.findall(r"^([^#\n]*?)swift(?: |/cli/)(sft|rlhf)(?:\.py)?\s(.*)", text, re.M):
            method = re.search(r"--rlhf_type\s+(\w+)", flags)
            objective = "sft" if command == "sft" else OBJECTIVES.get(method[1] if method else "dpo")
            is_other_task = "--task_type" in flags or AUDIO_AND_VIDEO_NAMES.search(f"{path} {flags}")
            if is_other_task or not objective:
                continue
            workers = re.search(r"NPROC_PER_NODE=(\S+)", before)
            environment = {"NPROC_PER_NODE": SHELL_VALUES.get(workers[1], workers[1])} if workers else {}
            environment |= dict(re.findall(r"\b(MAX_PIXELS|IMAGE_MAX_TOKEN_NUM)=(\d+)", before))
            has_images = bool("--freeze_vit" in flags or IMAGE_NAMES.search(f"{path} {flags}"))
            is_full = re.search(r"_type\s+full", flags)
            yield Example(str(path), shlex.split(flags, comments=True), not is_full, environment, objective, has_images)


@cache
def stand_in(scratch: Path, family: str) -> str:
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 64}
    tiny.config(family, **sizes).save_pretrained(scratch / family)
    return str(scratch / family)


def family_for(targets: list[str]) -> str:
    families = {"language_model": "gemma3", "experts": "qwen3_moe", "linear_attn": "qwen3_5_text"}
    return next((family for name, family in families.items() if name in " ".join(targets)), "llama")


def check(example: Example, scratch: Path) -> str | None:
    """Why it is refused, or None."""
    try:
        with mock.patch.dict(os.environ, example.environment):
            config = parse_arguments(["plan", *example.words]).config
        model = stand_in(scratch, "qwen3_moe" if config.router_aux_loss_coef else family_for(config.target_modules))
        assert config.objective == example.objective, f"{example.name} translates to another objective"
        changes = {"dataset": [], "val_dataset": [], "accelerator": "H100", "address": "local", "model_revision": None}
        # The stand-in has no processor for images.
        changes |= {"train_projector": False, "train_vision_tower": False}
        changes |= {name: model for name in ("ref_model", "teacher_model") if getattr(config, name)}
        try:
            plan = rayft.make_plan(config.replace(model=model, **changes))
        except rayft.InputError as error:
            if not re.match(r"target_modules: .* (has no layer|matches)", str(error)):
                raise
            # The names are those of the recipe's own model.
            plan = rayft.make_plan(config.replace(model=model, target_modules=["all-linear"], **changes))
    except rayft.InputError as error:
        return " ".join(str(error).split())
    assert plan.train_type == ("lora" if example.trains_adapter else "full"), f"{example.name} plans as something else"
    return None


def main() -> None:
    finders = {"llamafactory": llamafactory, "axolotl": axolotl, "trl": trl, "swift": swift}
    parser = argparse.ArgumentParser(description=__doc__)
    for tool in finders:
        parser.add_argument(f"--{tool}", metavar="DIR")
    counts = {}
    with tempfile.TemporaryDirectory() as scratch:
        for tool, folder in vars(parser.parse_args()).items():
            if not folder:
                continue
            with contextlib.chdir(folder):
                refusals = [(example, check(example, Path(scratch))) for example in finders[tool](Path(scratch))]
            for example, reason in refusals:
                if reason:
                    print(f"{tool}, {example.kind}, {example.name}: {reason}", flush=True)
                count = counts.setdefault(example.kind, {}).setdefault(tool, {"planned": 0, "recipes": 0})
                count["planned"] += not reason
                count["recipes"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
