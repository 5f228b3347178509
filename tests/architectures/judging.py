"""Trains one class with rayft and with the plain loop, and says what came of it."""

import io
import json
import traceback
from contextlib import closing
from pathlib import Path

from peft import LoraConfig
from safetensors import safe_open
from support import architectures, plain, ranks, tiny

from rayft.config import Config
from rayft.errors import InputError, first_line
from rayft.model.outline import check_model
from rayft.report.console import Console
from rayft.run.export import export

# Longer than every window of a tiny model. Some share a batch in a mixer, and some do not.
ROWS = tiny.pairs([(3, 1), (30, 22), (2, 9), (5, 5), (9, 3), (1, 14)])
RATES = {"lora": 1e-4, "full": 1e-5}
RIGHT = ("fast", "fallback")


def judge(name, folder):
    """The verdict is fast, fallback, refused, unbuilt (there is no tiny model to try) or wrong."""
    return wrong_on_error(_judge, name, folder)


def wrong_on_error(judge_class, name, folder):
    try:
        return judge_class(name, Path(folder))
    except Exception as error:
        problem = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return {"verdict": "wrong", "why": problem, "traceback": traceback.format_exc()}


def _judge(name, folder):
    try:
        config = architectures.published_config(name)
    except Exception as error:
        return {"verdict": "unbuilt", "why": f"its default config is invalid ({first_line(error)})"}
    try:
        published = check_model(Config(model=name), config, max_length=128, special_ids=[]).capabilities
    except InputError as error:
        return {"verdict": "refused", "why": str(error)}
    try:
        base = architectures.save_tiny(folder / "base", name)
        plain.logits(plain.load(base))
    except Exception as error:
        return {"verdict": "unbuilt", "why": f"no tiny model runs ({first_line(error)})"}

    settings = {"model": base, "dataset": tiny.write_jsonl(folder / "rows.jsonl", ROWS), "global_batch_size": 6}
    settings |= {"shuffle": False, "lr_scheduler_type": "constant", "max_steps": 2, "max_length": 128}
    _check_full_training(base, folder / "full", settings)
    # Otherwise the fast path that the published size takes would not be the one that was tested.
    warnings = " ".join(json.loads((folder / "full/plan.json").read_text())["warnings"])
    assert published.notes or "Off the fast path" not in warnings, warnings
    _check_lora(base, folder / "lora", settings)
    return {
        "verdict": "fallback" if published.notes else "fast",
        "why": "; ".join(published.notes),
        "mixers": bool(published.mixers),
        "separable": published.separable,
        "router_loss": published.has_router_logits,
    }


def _check_full_training(base, output_dir, settings):
    metrics = ranks.train(output_dir=output_dir, train_type="full", learning_rate=RATES["full"], **settings)
    steps, trained = plain.train(base, ROWS, "full", batch=6, rates=[RATES["full"]] * 2, from_logits=True)
    plain.assert_same_steps(metrics, steps)
    _check_whole_model(base, output_dir / "model", trained)


def _check_lora(base, output_dir, settings):
    metrics = ranks.train(output_dir=output_dir, num_workers=2, learning_rate=RATES["lora"], **settings)
    adapter = output_dir / "model"
    targets = LoraConfig.from_pretrained(adapter)
    rates = [RATES["lora"]] * 2
    steps, trained = plain.train(base, ROWS, "lora", batch=6, rates=rates, targets=targets, from_logits=True)
    plain.assert_same_steps(metrics, steps)
    plain.assert_same_model(base, adapter, trained)
    with closing(Console(io.StringIO())) as console:
        export(str(adapter), str(output_dir / "merged"), console, merge=True)
    _check_whole_model(base, output_dir / "merged", trained)


def _check_whole_model(base, folder, trained):
    plain.assert_same_model(base, folder, trained)
    assert _architectures(folder) == _architectures(Path(base))
    assert _tensor_names(folder) == _tensor_names(Path(base))


def _architectures(folder):
    return json.loads((folder / "config.json").read_text())["architectures"]


def _tensor_names(folder):
    names = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names
