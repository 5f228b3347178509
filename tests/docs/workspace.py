"""A reader's folder: tiny models under the manual's names, and model-written data and recipes."""

import csv
import shutil

import yaml
from support import image_rows, shapes, tiny, vlms

from docs import manual

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

_LLAMA_FACTORY = {
    "model_name_or_path": MODEL,
    "stage": "sft",
    "finetuning_type": "lora",
    "dataset": "sums",
    "num_train_epochs": 1,
    "output_dir": "output/llamafactory",
}
_AXOLOTL = {
    "base_model": MODEL,
    "adapter": "lora",
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_target_linear": True,
    "datasets": [{"path": "data/alpaca.jsonl", "type": "alpaca"}],
    "micro_batch_size": 8,
    "learning_rate": 1e-4,
    "output_dir": "output/axolotl",
}
_TRL = {"model_name_or_path": MODEL, "num_train_epochs": 1}
_RECIPES = {
    "llamafactory.yaml": _LLAMA_FACTORY,
    "axolotl.yml": _AXOLOTL,
    "trl.yaml": _TRL | {"dataset_name": "rows.jsonl", "output_dir": "output/trl"},
    "trl-dpo.yaml": _TRL | {"dataset_name": "pairs.jsonl", "output_dir": "output/trl-dpo"},
}


def fill(folder):
    shutil.copytree(manual.ROOT / "jobs", folder / "jobs")
    _write_models(folder)
    _write_data(folder)
    for name, recipe in _RECIPES.items():
        (folder / name).write_text(yaml.safe_dump(recipe))
    for page in manual.PAGES:
        for block in manual.blocks(page):
            if block.file_name:
                (folder / block.file_name).write_text(block.text)


def _write_models(folder):
    """A folder wins over the hub's model of the same name, so the commands run exactly as they are written."""
    tiny.save_model(folder / MODEL, "llama", num_hidden_layers=1)
    tiny.save_model(folder / TEACHER, "llama")
    tiny.save_model(folder / "Qwen/Qwen2.5-0.5B-Instruct", "qwen2", num_hidden_layers=1)
    vlms.save_vlm(folder / VISION_MODEL, "idefics3")
    # The manual only plans this one.
    shapes.config("3B").save_pretrained(folder / "Qwen/Qwen2.5-3B-Instruct")


def _sums(numbers):
    return [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in numbers]


def _write_data(folder):
    rows = _sums(range(12))
    tiny.write_jsonl(folder / "rows.jsonl", rows)
    tiny.write_jsonl(folder / "more.jsonl", _sums(range(12, 20)))
    tiny.write_jsonl(folder / "questions.jsonl", [{"question": row["question"]} for row in rows])
    pairs = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "No idea."} for row in rows]
    tiny.write_jsonl(folder / "pairs.jsonl", pairs)

    (folder / "data").mkdir()
    alpaca = [{"instruction": row["question"], "input": "", "output": row["answer"]} for row in rows]
    tiny.write_jsonl(folder / "data/alpaca.jsonl", alpaca)
    (folder / "data/dataset_info.json").write_text('{"sums": {"file_name": "alpaca.jsonl"}}')

    vlms.write_pictures(folder, image_rows.SIZES)
    vlms.picture(seed=0).save(folder / "photo.jpg")
    tiny.write_jsonl(folder / "chats.jsonl", image_rows.questions(12))

    with (folder / "dialogs.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ID", "section_header", "section_text", "dialogue"])
        for days in range(2, 122):
            dialogue = f"Doctor: How long have you coughed?\nPatient: {days} days."
            writer.writerow([days, "GENHX", f"Cough for {days} days.", dialogue])
