from functools import cache

import pytest
from peft import LoraConfig
from support import plain, ranks, tiny


@pytest.fixture
def settings(model_dir, tmp_path):
    """Three steps on `tiny.UNEQUAL` in order, as `reference` takes them."""
    return {
        "model": model_dir(),
        "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL),
        "output_dir": tmp_path,
        "shuffle": False,
        "lr_scheduler_type": "constant",
        "learning_rate": 1e-3,
        "global_batch_size": 5,
    }


@pytest.fixture
def train(settings):
    def train(**changes):
        return ranks.train(**settings | changes)

    return train


@pytest.fixture(scope="session")
def reference():
    """The plain loop's steps and its trained model, computed once for each model."""

    @cache
    def reference(model, train_type="lora", targets="all-linear"):
        if isinstance(targets, tuple):
            targets = list(targets)
        return plain.train(model, tiny.UNEQUAL, train_type, batch=5, rates=[1e-3] * 3, targets=targets)

    return reference


@pytest.fixture
def assert_as_plain_loop(tmp_path):
    """For a run with `settings`. The plain loop adapts the modules that the run's adapter names."""

    def check(model, metrics):
        result = tmp_path / "model"
        is_adapter = (result / "adapter_config.json").exists()
        targets = LoraConfig.from_pretrained(result) if is_adapter else None
        train_type = "lora" if is_adapter else "full"
        steps, trained = plain.train(model, tiny.UNEQUAL, train_type, batch=5, rates=[1e-3] * 3, targets=targets)
        plain.assert_same_steps(metrics, steps)
        plain.assert_same_model(model, result, trained)

    return check
