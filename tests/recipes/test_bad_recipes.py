"""Recipes that are damaged, or that hold values of a kind that no rule expects."""

import json
from pathlib import Path

import pytest

import rayft
from rayft import InputError

AXOLOTL = "base_model: m\n"
DESCRIBED = "datasets: [{path: org/rows, field_messages: talk}]\n"
DEEP_JSON = '{"a":' * 2000 + "1" + "}" * 2000


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def convert(text, **flags):
        Path("recipe.yaml").write_text(text)
        return rayft.convert("recipe.yaml", **flags).config

    return convert


def bomb(level):
    levels = [f"&b{number} " + level.replace("*", f"*b{number - 1}") for number in range(1, 25)]
    return f"[&b0 {{a: x}}, {', '.join(levels)}]"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        pytest.param(bomb("[*, *, *]"), "stand for too much text", id="aliases"),
        pytest.param(bomb("{!!merge <<: [*, *, *]}"), "stand for too much text", id="merges"),
        pytest.param("[" * 101 + "]" * 101, "more than 100 levels", id="deep"),
        pytest.param("[" * 1000, "more than 100 levels", id="deeper than the stack"),
        ("&a [*a]", "more than 100 levels"),
        *((value, "not valid YAML") for value in ("!!int x", "!!int ''", "!!bool x", "!!timestamp x", "!!map x")),
        ('"\\UFFFFFFFF"', "not valid YAML"),
    ],
)
def test_yaml_that_cannot_become_settings(convert, value, message):
    with pytest.raises(InputError, match=message):
        convert(f"model: m\ndataset: {value}\n")


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("system: Be brief: answer in German", "in quotes"),
        ("---\nmodel: n", "line 2: a second document"),
        ('system: "a\x1bb"', "control character U.001B at character 20"),
    ],
)
def test_a_common_slip_in_yaml_names_its_cure(convert, line, cure):
    with pytest.raises(InputError, match=cure):
        convert(f"model: m\n{line}\n")


def test_an_alias_of_the_usual_kind(convert):
    assert convert("model: m\ndataset: &data [a.csv, b.csv]\nval_dataset: *data\n").val_dataset == ["a.csv", "b.csv"]


def test_a_large_file_of_data_in_place_of_a_recipe(convert):
    with pytest.raises(InputError, match="more than 16 MiB"):
        convert("question,answer\n" * 1_100_000)


@pytest.mark.parametrize("line", ["chat-template-kwargs: {brief: false}", "chat_template_kwargs: {brief: false}"])
@pytest.mark.parametrize("run_name", ["a", "2026-13-45", "="])
def test_a_templates_false_stays_false(convert, line, run_name):
    assert convert(f"model: m\nrun_name: {run_name}\n{line}\n").chat_template_kwargs == {"brief": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model: m\nfsdp_config: "a\\0b"', "no file can have that name"),
        (AXOLOTL + "max_steps: 10\nsave_steps: nan", "save_steps takes a number"),
        (AXOLOTL + "max_steps: inf\nsave_steps: 0.5", "max_steps takes a number"),
        (AXOLOTL + "sequence_parallel_size: 1e308\ntensor_parallel_size: 8", "takes a whole number"),
        (AXOLOTL + "dataset: {a: b}\n" + DESCRIBED, "dataset takes a list of names"),
        (AXOLOTL + "tokens: !!pairs [{a: [b]}]", "tokens takes a list of names"),
        (AXOLOTL + DESCRIBED + "columns: {talk: prompt}", "the column talk is its prompt"),
        (AXOLOTL + "columns: a\n" + DESCRIBED, "columns takes"),
        pytest.param(AXOLOTL + f"special_tokens: '{DEEP_JSON}'", "special_tokens takes", id="deep JSON"),
    ],
)
def test_values_of_the_wrong_kind(convert, text, message):
    with pytest.raises(InputError, match=message):
        convert(text)


@pytest.mark.parametrize("columns", ["columns: {note: ignore}\n", """columns: '{"note": "ignore"}'\n"""])
def test_columns_add_to_those_of_the_datas_description_in_any_order(convert, columns):
    for text in (columns + DESCRIBED, DESCRIBED + columns):
        assert convert(AXOLOTL + text).columns == {"note": "ignore", "talk": "messages"}


@pytest.mark.parametrize(
    "content", [DEEP_JSON, json.dumps({"zero_optimization": {"stage": float("inf")}})], ids=["deep", "infinite"]
)
def test_json_files_that_a_recipe_names(convert, content):
    Path("dataset_info.json").write_text(content)
    with pytest.raises(InputError, match="deepspeed takes"):
        convert("model: m\ndeepspeed: dataset_info.json")
    with pytest.raises(InputError, match="dataset pairs is refused"):
        convert("model_name_or_path: m\nstage: sft\ndataset_dir: .\ndataset: pairs")


def test_a_name_of_ms_swift_that_is_too_long_for_a_file(convert):
    name = "a" * 5000 + ":en"
    assert convert("model: m", tool="swift", dataset=name).dataset == [name]


@pytest.mark.parametrize("name", ["columns", "rope_scaling"])
def test_deep_json_as_a_flag(convert, name):
    with pytest.raises(InputError, match=f"{name}: must be"):
        convert("model: m", **{name: DEEP_JSON})
