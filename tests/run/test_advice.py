"""What a message advises is right, and a warning comes only where there is a problem."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from support import ranks, tiny
from support.resuming import stop_after

from rayft import InputError
from rayft.cli.arguments import parse_arguments
from rayft.report import diagnostics
from rayft.report.console import Console
from rayft.run.train import TrainingDriver


@pytest.fixture
def settings(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(91))
    return {"model": model_dir(), "dataset": dataset, "output_dir": str(tmp_path / "out")}


@pytest.mark.parametrize("flags", [[], ["--overwrite_output_dir"]])
def test_the_advice_to_resume_holds_for_a_recipe_that_overwrites(settings, tmp_path, flags):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps(settings | {"overwrite_output_dir": True}))

    def train(*more, **backend):
        config = parse_arguments(["train", str(recipe), *flags, *more]).config
        with open(tmp_path / "console", "w") as stream, closing(Console(stream)) as console:
            driver = TrainingDriver(config, console, SimpleNamespace(take=bytes))
            driver.run(None, ranks.ForkedRanks(**backend).open)

    with pytest.raises(KeyboardInterrupt, match="the same command with --overwrite_output_dir false to resume"):
        train(commands=stop_after(2))
    train("--overwrite_output_dir", "false")
    assert "Resuming from" in (tmp_path / "console").read_text()


def test_a_split_that_is_small_by_chance_gets_a_warning(settings):
    counts = {True: [], False: []}
    for seed in range(25):
        own = settings | {"split_dataset_ratio": 0.05, "seed": seed}
        is_warned = any("By chance" in warning for warning in ranks.prepare(**own)[1].warnings)
        counts[is_warned].append(sum(step.info.examples for step in ranks.steps(**own) if step.info.validation))
    assert max(counts[True]) < 0.05 * 91 / 2 < min(counts[False])


def test_a_renamed_column_that_the_rows_lack_is_named(settings, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"frage": "q", "antwort": "a"}])
    with pytest.raises(InputError, match="--columns names question, and the row has only: frage, antwort"):
        ranks.drive(**settings | {"dataset": dataset}, columns={"question": "prompt", "antwort": "response"})


def test_a_bucket_that_does_not_exist_is_named(settings, s3):
    with pytest.raises(InputError, match="The bucket does not exist"):
        ranks.drive(**settings | {"output_dir": "s3://absent/out"})


@pytest.mark.parametrize(("losses", "is_warned"), [([2, 0.003, 0.004], False), ([2, 0.3, 0.4], True)])
def test_a_rise_of_the_validation_loss_near_zero_is_noise(losses, is_warned):
    evaluations = [{"step": step, "eval_loss": loss} for step, loss in enumerate(losses)]
    run = SimpleNamespace(evaluations=evaluations, settings={})
    assert bool(list(diagnostics._validation_loss(run))) == is_warned
