"""Every number has a range."""

import pytest
from support import ranks, tiny, work

from rayft import Config, InputError
from rayft.cli import main
from rayft.config.lookup import ranges

SCHEMAS = Config.model_json_schema()["properties"]


def number_schema(schema):
    if schema.get("type") in ("integer", "number"):
        return schema
    parts = [*schema.get("anyOf", ()), schema.get("items")]
    return next(filter(None, map(number_schema, filter(None, parts))), None)


NUMBERS = {name: number_schema(schema) for name, schema in SCHEMAS.items() if number_schema(schema)}


def test_no_number_lacks_a_range():
    assert NUMBERS.keys() == ranges().keys() and len(NUMBERS) > 25


def test_a_limit_keeps_its_decimals():
    assert ranges()["label_smoothing"] == "at least 0 and below 0.5"
    assert ranges()["lora_rank"] == "from 1 to 65,536"


@pytest.mark.parametrize("name", ["columns", "processor_kwargs", "chat_template_kwargs", "rope_scaling"])
def test_json_that_is_nested_too_deeply_is_refused_in_words(name):
    with pytest.raises(InputError, match=f"{name}: must be"):
        Config(model="m", **{name: '{"a":' * 100_000})


@pytest.mark.parametrize("value", ["-7", "1" + "0" * 40, "9" * 5000, "inf", "nan"], ids=lambda text: text[:20])
def test_a_value_outside_gets_one_line(value, capfd):
    for name in NUMBERS:
        assert main(["train", "--model", "m", f"--{name}={value}"]) == 2
        [line] = capfd.readouterr().err.splitlines()
        assert name in line and len(line) < 400
        assert ranges()[name] in line or value in ("inf", "nan"), line


@pytest.mark.parametrize("name", [name for name, schema in NUMBERS.items() if "maximum" in schema])
def test_the_largest_value_is_planned_or_refused_in_words(name, model_dir, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "a", "answer": "b"}\n')
    words = ["--model", model_dir(), "--dataset", str(tmp_path / "rows.jsonl"), "--address", "local"]
    assert main(["plan", *words, f"--{name}", str(NUMBERS[name]["maximum"])]) in (0, 2)


def test_the_numbers_that_are_no_settings(model_dir, monkeypatch, capfd):
    for words in (
        ["chat", model_dir(), "--max_new_tokens", "1" + "0" * 19],
        ["chat", model_dir(), "--temperature", "1e-300"],
        ["inspect", "--model", model_dir(), "--dataset", "rows.jsonl#" + "9" * 5000],
    ):
        assert main(words) == 2
        [line] = capfd.readouterr().err.splitlines()
        assert " from 1" in line
    monkeypatch.setenv("RAYFT_STORAGE_WAIT_MINUTES", "soon")
    assert main(["train", "--model", model_dir(), "--dataset", "rows.jsonl"]) == 2
    assert "RAYFT_STORAGE_WAIT_MINUTES must be a number from 0" in capfd.readouterr().err
    with pytest.raises(InputError, match="num_workers"):
        Config(model="m", num_workers="2:100001")


@pytest.mark.parametrize("length", ["max_steps", "num_train_epochs"])
def test_a_run_with_the_largest_counts_and_times_takes_its_first_step(model_dir, tmp_path, length):
    names = [length, "warmup_steps", "save_steps", "save_total_limit", "logging_steps", "save_minutes", "max_grad_norm"]
    settings = {name: NUMBERS[name]["maximum"] for name in names}
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    [step] = ranks.train(**settings, model=model_dir(), dataset=dataset, output_dir=tmp_path, commands=work.stop)
    assert step["loss"] > 0
