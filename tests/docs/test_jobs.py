"""The recipes in jobs/. tests/plan/test_choice.py plans those for text, at their models' real sizes."""

import json

import pytest
from support import tiny

import rayft
from docs import manual, workspace

# runtime_env.yaml is Ray's file, which tests/cluster checks.
RECIPES = sorted(path.name for path in (manual.ROOT / "jobs").glob("*.yaml") if path.name != "runtime_env.yaml")


def test_the_manual_lists_every_recipe():
    listed = manual.code_spans(manual.page_named("getting-started.md"))
    assert [name for name in RECIPES if name not in listed] == []


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_has_only_rayft_s_own_settings(name):
    translation = rayft.convert(manual.ROOT / "jobs" / name)
    assert translation.tool == "rayft"
    assert translation.notes == []


def test_the_recipe_for_images_plans_for_a_laptop(folder, command):
    plan = json.loads(command("plan", "jobs/images.yaml", "--json", dataset="chats.jsonl", accelerator="cpu"))
    assert plan["strategy"] == "ddp"
    assert plan["warnings"] == []


@pytest.mark.chaos
@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_trains_a_tiny_model_on_cpus(name, folder, command):
    config = rayft.convert(f"jobs/{name}").config
    changes = {"model": workspace.MODEL, "dataset": "rows.jsonl", "output_dir": "run", "max_steps": 1}
    changes |= {"accelerator": "cpu", "num_workers": config.sequence_parallel_size or 1}
    if config.model == workspace.VISION_MODEL:
        changes |= {"model": workspace.VISION_MODEL, "dataset": "chats.jsonl"}
    if config.traits.is_preference:
        changes["dataset"] = "pairs.jsonl"
    if config.teacher_model:
        changes["teacher_model"] = workspace.TEACHER
    if config.packing:
        # A step of the recipe's size would take the few rows thousands of times.
        changes["global_batch_size"] = 1
    command("train", f"jobs/{name}", **changes)
    [step] = [line for line in tiny.read_jsonl(folder / "run/metrics.jsonl") if "loss" in line]
    assert step["loss"] > 0
