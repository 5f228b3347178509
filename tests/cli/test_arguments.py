"""Flags and recipes."""

import subprocess
import sys

import pytest

from rayft import InputError
from rayft.cli import main
from rayft.cli.arguments import build_config, split_flags


def parse(*words):
    return build_config(*split_flags([*map(str, words)]))


def test_flags_beat_the_recipe_in_either_spelling(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("model: m\nlora-rank: 4\nlearning_rate: 1e-3\nmax_steps: 9\nsystem: 007\noutput_dir: no\n")
    config = parse(recipe, "--lora-rank=16", "--dataset", "a", "b", "--num_train_epochs", "2", "--dataset", "c")
    assert (config.lora_rank, config.learning_rate, config.dataset) == (16, 1e-3, ["a", "b", "c"])
    assert (config.max_steps, config.system, config.output_dir) == (None, "007", "no")


@pytest.mark.parametrize(("words", "value"), [([], True), (["true"], True), (["False"], False)])
def test_booleans(words, value):
    assert parse("--gradient_checkpointing", *words, "--model", "m").gradient_checkpointing is value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lerning_rate", "1"], "Did you mean learning_rate?"),
        (["--strategy", "zero4"], "'zero3' or 'fsdp' (got 'zero4')"),
        (["--learning_rate", "nan"], "finite"),
        (["--lora_rank"], "needs a value"),
        (["--system", "two", "words"], "Quote spaces"),
        (["--columns", "a=b"], "must be JSON"),
        (["--val_dataset", "v", "--split_dataset_ratio", "0.1"], "keep one"),
        (["--dataset", "s3://key:se/cret@bucket/rows.jsonl"], "holds credentials"),
        (["--num_workers", "3:2"], "a range such as 2:8"),
        (["--cutoff_len", "9", "--max_length", "8"], "both set max_length"),
        (["--deepspeed", "zero4"], "zero0 to zero3"),
        ([], "dataset is required"),
        (["--dataset", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_a_mistake_is_told_in_a_few_lines(capfd, words, message):
    assert main(["train", "--model", "m", *words]) == 2
    output = capfd.readouterr()
    assert message in output.err
    assert "cret" not in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model: m\nseed: 1\nseed: 2\n", "line 3: seed is given twice"),
        (b"model: [m\n", "not valid YAML"),
        (b"- model\n", "`name: value` lines"),
        (b"model: \xe9\n", "UTF-8"),
        (b"model: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        (b"model: m\nmax_lenght: 9\n", "Did you mean max_length"),
    ],
)
def test_bad_recipes(tmp_path, content, message):
    (tmp_path / "recipe.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        parse(tmp_path / "recipe.yaml")


@pytest.mark.parametrize("words", [["--help"], ["train", "--lerning_rate", "1"]])
def test_help_and_typos_import_nothing_heavy(words):
    code = f"import sys, rayft.cli; rayft.cli.main({words}); print({{'torch', 'ray', 'numpy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")


@pytest.mark.parametrize("name", ["model/weights", "metrics.jsonl", "config.yaml"])
def test_an_earlier_run_is_not_overwritten(capfd, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("precious")
    assert main(["train", "--model", "m", "--dataset", "d", "--output_dir", str(tmp_path)]) == 2
    assert "--overwrite_output_dir" in capfd.readouterr().err
    assert (tmp_path / name).read_text() == "precious"
