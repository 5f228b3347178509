"""Other tools' recipes for images. The recipes here are written for these tests."""

import json
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import rayft
from rayft import InputError

CHAT = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A cat."}]
DATASET_INFO = {
    "pictures": {"file_name": "rows/pictures.json", "formatting": "sharegpt", "columns": {"images": "images"}},
    "photos": {"hf_hub_url": "org/photos", "formatting": "sharegpt", "columns": {"images": "photo"}},
    "words": {"file_name": "rows/pictures.json", "formatting": "sharegpt"},
    "sounds": {"file_name": "sounds.json", "columns": {"audios": "audios"}},
}
BASES = {
    "swift": {"model": "Qwen/Qwen3-VL-4B-Instruct", "dataset": "data/pictures.jsonl"},
    "llamafactory": {"model_name_or_path": "org/model", "dataset": "pictures"},
    "axolotl": {"base_model": "org/model", "processor_type": "AutoProcessor", "datasets": ["data/pictures.jsonl"]},
    "trl": {"model_name_or_path": "org/model", "dataset_name": "data/pictures.jsonl"},
}
FULL = {"finetuning_type": "full"}
LORA = {"adapter": "lora"}
LANGUAGE_LAYERS = r"model.language_model.layers.[\d]+.(mlp|self_attn).(up|q)_proj"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM", "ROOT_IMAGE_DIR"):
        monkeypatch.delenv(name, raising=False)
    Path("data/rows").mkdir(parents=True)
    Path("data/cat.png").touch()
    Path("data/dataset_info.json").write_text(json.dumps(DATASET_INFO))
    rows = [{"messages": CHAT, "images": []}, {"messages": CHAT, "images": ["cat.png"]}]
    Path("data/rows/pictures.json").write_text(json.dumps(rows, indent=2))
    write_rows("data/pictures.jsonl", *rows)
    write_rows("data/words.jsonl", {"messages": CHAT, "tools": [{"image": {"type": "image"}}]})


def write_rows(path, *rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))


def convert(tool, **keys):
    return rayft.convert(tool=tool, **(BASES[tool] | keys))


def trained_parts(config):
    parts = {"tower": config.train_vision_tower, "projector": config.train_projector}
    return " ".join(name for name, trains in parts.items() if trains)


@pytest.mark.parametrize(
    ("tool", "keys", "parts", "note"),
    [
        ("swift", {}, "", ""),
        ("swift", {"tuner_type": "full", "vit_lr": 1e-6}, "", "vit_lr has no effect"),
        ("swift", {"freeze_vit": "false", "vit_lr": "1e-4"}, "tower", ""),
        ("swift", {"freeze_aligner": "false", "tuner_type": "full"}, "projector", ""),
        ("swift", {"freeze_vit": "false", "target_modules": "q_proj"}, "", "in the language model only"),
        ("llamafactory", FULL, "", ""),
        ("llamafactory", {"freeze_vision_tower": False}, "tower", ""),
        ("llamafactory", {"freeze_vision_tower": False, "lora_target": "q_proj"}, "tower", "not only those"),
        ("llamafactory", {"freeze_multi_modal_projector": False}, "", "the projector stays frozen"),
        ("llamafactory", FULL | {"freeze_multi_modal_projector": False}, "projector", ""),
        ("llamafactory", {"freeze_vision_tower": False, "dataset": "data/pictures.jsonl"}, "tower", ""),
        ("axolotl", {}, "tower projector", ""),
        ("axolotl", {"train_vision_tower": False}, "projector", ""),
        ("axolotl", {"freeze_mm_modules": True}, "", ""),
        ("axolotl", {"unfrozen_parameters": ["model.language_model.*"]}, "", ""),
        ("axolotl", LORA | {"lora_target_linear": True}, "tower projector", ""),
        ("axolotl", LORA | {"lora_target_modules": LANGUAGE_LAYERS}, "", ""),
        ("axolotl", LORA | {"lora_target_modules": ["q_proj", "visual.merger.mlp.0"]}, "projector", "named or not"),
        ("trl", {}, "tower projector", ""),
        ("trl", {"use_peft": True}, "", "in the language model only"),
        ("trl", {"use_peft": True, "lora_target_modules": "all-linear"}, "tower projector", ""),
        ("trl", {"dataset_name": "org/rows"}, "", "add --use_images"),
        ("trl", {"dataset_name": "org/rows", "use_images": True}, "tower projector", ""),
        ("trl", {"use_images": False}, "", ""),
    ],
)
def test_the_same_parts_train_or_a_note_says_what_differs(tool, keys, parts, note):
    translation = convert(tool, **keys)
    notes = " ".join(translation.notes)
    assert trained_parts(translation.config) == parts
    assert note in notes if note else "works differently" not in notes


@pytest.mark.parametrize(
    ("tool", "keys"),
    [
        ("swift", {"dataset": "data/words.jsonl", "freeze_vit": "true", "vit_lr": 1e-6, "norm_bbox": "none"}),
        ("llamafactory", {"dataset": "words", "freeze_vision_tower": False, "image_max_pixels": 9, "media_dir": "x"}),
        ("axolotl", {"processor_type": None, "image_size": 512}),
        ("trl", {"dataset_name": "data/words.jsonl"}),
    ],
)
def test_a_recipe_for_text_gets_no_setting_of_images(tool, keys):
    recipe = convert(tool, **keys).recipe
    assert [word for word in ("image", "pixels", "vision", "projector") if word in recipe] == []


@pytest.mark.parametrize(
    ("tool", "keys", "message"),
    [
        ("swift", {"freeze_llm": "true"}, "always trains the language model"),
        ("swift", {"freeze_vit": "false", "vit_lr": 1e-5}, "vit_lr is refused: all parts have one learning rate"),
        ("swift", {"norm_bbox": "none"}, "Write the coordinates into the text"),
        ("swift", {"model_kwargs": '{"fps_max_frames": 12}'}, "fps_max_frames is refused: .* audio or video"),
        ("swift", {"model_kwargs": '{"max_num": 4}'}, "--processor_kwargs"),
        ("swift", {"columns": "{"}, "columns"),
        ("llamafactory", {"freeze_language_model": True}, "always trains the language model"),
        ("llamafactory", {"dataset": "sounds"}, "it has audios"),
        ("llamafactory", {"use_audio_in_video": True}, "use_audio_in_video is refused"),
        ("llamafactory", {"stage": "pt"}, "Give stage sft"),
        ("axolotl", {"processor_type": "VoxtralProcessor"}, "audio or video"),
        ("axolotl", LORA | {"lora_target_modules": [r"model.vision_tower.*"]}, "alone are refused"),
    ],
)
def test_what_rayft_lacks_is_refused(tool, keys, message):
    with pytest.raises(InputError, match=message):
        convert(tool, **keys)


def test_bounding_boxes_in_the_data_are_refused():
    write_rows("data/pictures.jsonl", {"messages": CHAT, "images": ["cat.png"], "objects": {"bbox": [[1, 2]]}})
    with pytest.raises(InputError, match="<bbox>"):
        convert("swift")


@pytest.mark.parametrize(
    ("variables", "keys", "pixels"),
    [
        ({}, {}, None),
        ({"MAX_PIXELS": "5000"}, {}, 5000),
        ({"MAX_PIXELS": "5000"}, {"max_pixels": 4000}, 4000),
        ({"MAX_PIXELS": "5000"}, {"model_kwargs": '{"max_pixels": 6000}'}, 6000),
        ({"MAX_PIXELS": "5000", "IMAGE_MAX_TOKEN_NUM": "10"}, {}, 10 * 32 * 32),
        ({"IMAGE_MAX_TOKEN_NUM": "10"}, {"model": "Qwen/Qwen2.5-VL-3B-Instruct"}, 10 * 28 * 28),
        ({"IMAGE_MAX_TOKEN_NUM": "10"}, {"model": "org/model"}, None),
    ],
)
def test_swifts_limits_of_pixels(monkeypatch, variables, keys, pixels):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert convert("swift", **keys).config.max_pixels == pixels


def test_llamafactorys_processor_and_columns():
    assert convert("llamafactory").config.max_pixels == 768 * 768
    config = convert("llamafactory", dataset="photos", image_max_pixels=4096, image_do_pan_and_scan=True).config
    assert config.max_pixels == 4096
    assert config.processor_kwargs["do_pan_and_scan"] is True
    assert config.columns["photo"] == "image"
    assert convert("llamafactory", template="intern_vl").config.processor_kwargs == {"crop_to_patches": False}


def test_axolotls_processor():
    config = convert("axolotl", image_size=512, processor_kwargs={"do_image_splitting": False}).config
    assert config.max_pixels == 512 * 512
    assert config.processor_kwargs == {"do_image_splitting": False}
    assert convert("axolotl", image_size=[300, 200]).config.max_pixels == 60_000


def test_paths_start_where_the_tool_looks(monkeypatch):
    assert convert("llamafactory").config.image_folder == "data"
    assert convert("llamafactory", media_dir="media").config.image_folder == "media"
    assert convert("swift").config.image_folder is None
    Path("data/cat.png").rename("cat.png")
    assert [convert(tool).config.image_folder for tool in BASES] == ["."] * 4
    monkeypatch.setenv("ROOT_IMAGE_DIR", "media")
    assert convert("swift").config.image_folder == "media"


@pytest.mark.parametrize("tool", ["swift", "axolotl", "trl"])
def test_a_column_of_images_needs_no_placeholder(tool):
    assert convert(tool).config.columns["images"] == "image"
    write_rows("data/pictures.jsonl", {"messages": CHAT, "pic": ["cat.png"]})
    assert convert(tool, columns='{"pic": "images"}').config.columns == {"pic": "image"}


def test_images_are_found_in_parquet_and_in_parts():
    Path("table").mkdir()
    parquet.write_table(pa.table({"image": [b"x"], "messages": [CHAT]}), "table/train.parquet")
    write_rows("parts.jsonl", {"messages": [{"role": "user", "content": [{"type": "image", "path": "cat.png"}]}]})
    for name in ("table", "parts.jsonl"):
        assert convert("trl", dataset_name=name, dataset_train_split="train[:5]").config.train_vision_tower


@pytest.mark.parametrize("tool", BASES)
def test_a_converted_recipe_is_the_same_run(tool):
    original = convert(tool)
    Path("recipe.yaml").write_text(original.recipe)
    assert rayft.convert("recipe.yaml").config.model_dump() == original.config.model_dump()


@pytest.mark.parametrize("value", ["x", "-1", "1e999", "nan", [], ["a", {"b": None}], {"a": ["b"]}, "{"], ids=str)
@pytest.mark.parametrize("tool", BASES)
def test_no_value_gives_a_traceback_in_a_run_with_images(tool, value):
    words = ("image", "pixels", "freeze", "vit", "media", "processor", "target", "model_kwargs", "columns", "dataset")
    keys = {*rayft.recipes.TOOLS[tool].rules, "columns", "max_pixels", "processor_kwargs", "use_images"}
    refusals = 0
    for key in (key for key in keys if any(word in key for word in words)):
        try:
            convert(tool, **{key.replace("*", "x"): value})
        except InputError:
            refusals += 1
    assert refusals
