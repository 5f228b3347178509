"""Declaring, checking and resolving the settings."""

import pytest
from support import ranks, tiny

from rayft import Config, InputError
from rayft.cli.arguments import build_config, split_flags
from rayft.run.records import recipe_text


def parse(*words):
    return build_config(*split_flags([*map(str, words)]))


def test_python_callers_get_the_same_checks():
    with pytest.raises(InputError, match="Did you mean lora_rank"):
        Config(model="m", lora_rnk=4)


def test_the_saved_settings_are_a_recipe_that_keeps_the_step_size(model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_workers": 2, "system": "null"}
    config = ranks.planned(**settings)[0]
    (tmp_path / "config.yaml").write_text(recipe_text(config))
    assert parse(tmp_path / "config.yaml") == config
    assert parse(tmp_path / "config.yaml", "--num_workers", "1").global_batch_size == 12
    with pytest.raises(InputError, match="is 12"):
        ranks.prepare(**settings, global_batch_size=32)
