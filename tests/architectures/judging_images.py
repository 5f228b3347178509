"""Trains one class on rows with images, with rayft and with the plain loop, and says what came of it."""

import re

import torch
from peft import LoraConfig
from support import architectures, plain, plain_cases, plain_images, plain_objectives, ranks, tiny, vlms

from architectures import with_processor
from architectures.judging import RATES, wrong_on_error
from rayft.config import Config
from rayft.errors import InputError, first_line
from rayft.model.outline import check_model

ROWS = [
    {"messages": plain_images.exchange("<image>what is this?", "noise"), "images": ["light.png"]},
    {"messages": plain_images.exchange("<image>what is this?", "noise"), "images": ["dark.png"]},
    {"messages": plain_images.exchange("<image>what is its size?", "small"), "images": ["light.png"]},
    {"messages": plain_images.exchange("a row with no image", "is fine too")},
    {"messages": plain_images.exchange("is <image> like <image>?", "no"), "images": ["wide.png", "dark.png"]},
]
STEPS = 2


def judge_with_images(name, folder):
    """The verdicts are those of `judge`, and "no processor"."""
    return wrong_on_error(_judge, name, folder)


def _judge(name, folder):
    try:
        check_model(Config(model=name), architectures.published_config(name), max_length=128, special_ids=[])
    except InputError as error:
        return {"verdict": "refused", "why": str(error)}
    except Exception as error:
        return {"verdict": "unbuilt", "why": f"its default config is invalid ({first_line(error)})"}
    _write_pictures(folder)
    try:
        with_processor.processor_classes(name)
        base = with_processor.save_tiny(folder / "base", name)
        encoder = plain_images.Encoder(vlms.load_processor(base), with_processor.END_OF_TURN, folder)
        _check_that_images_matter(base, encoder)
    except with_processor.NoProcessor as error:
        return {"verdict": "no processor", "why": str(error)}
    except Exception as error:
        return {"verdict": "unbuilt", "why": f"no tiny model runs on chats with images ({first_line(error)})"}

    settings = {"model": base, "dataset": tiny.write_jsonl(folder / "rows.jsonl", ROWS), "max_length": 4096}
    settings |= {"global_batch_size": len(ROWS), "shuffle": False, "lr_scheduler_type": "constant", "max_steps": STEPS}
    try:
        capabilities = ranks.planned_job(output_dir=folder / "plan", **settings).outline.capabilities
    except InputError as error:
        return {"verdict": "refused", "why": _without_paths(str(error), folder)}
    _check_lora(base, encoder, folder / "lora", settings)
    _check_full_training(base, encoder, folder / "full", settings)
    return {
        "verdict": "fallback" if capabilities.notes else "fast",
        "why": "; ".join(capabilities.notes),
        "mixers": bool(capabilities.mixers),
        "separable": capabilities.separable,
    }


def _without_paths(message, folder):
    """Of a message about rejected rows, only the first row's reason is kept."""
    example = re.search(r"For example, .*?line \d+: has image \((.*)\)", message)
    reason = example[1] if example else " ".join(message.split())
    return reason.replace(str(folder / "base"), "the model").replace(f"{folder}/", "")


def _write_pictures(folder):
    """A tower that takes the mean of its patches would hardly tell two pictures of plain noise apart."""
    vlms.picture(0, (112, 112)).save(folder / "light.png")
    vlms.picture(1, (112, 112)).point(lambda value: value // 4).save(folder / "dark.png")
    vlms.picture(2, (168, 84)).save(folder / "wide.png")


@torch.no_grad()
def _check_that_images_matter(base, encoder):
    """Otherwise a run that mixed up the images would pass."""
    model = plain.load(base)
    light, dark, *_ = (plain_objectives.evaluate(model, None, encoder, [row], "sft")["loss"] for row in ROWS)
    assert abs(light - dark) > 1e-3, "its loss does not depend on the image"


def _check_lora(base, encoder, output_dir, settings):
    """The default: only the language model trains."""
    metrics = ranks.train(output_dir=output_dir, num_workers=2, learning_rate=RATES["lora"], **settings)
    targets = LoraConfig.from_pretrained(output_dir / "model")
    targets.inference_mode = False
    model = plain_images.with_adapters(plain.load(base), targets)
    steps = plain_cases.loop_on_images(model, encoder, ROWS, batch=len(ROWS), rates=[RATES["lora"]] * STEPS)
    plain.assert_same_steps(metrics, steps)
    plain_images.assert_same_model(base, output_dir / "model", model, encoder, ROWS[-1])
    # Whatever loads the base model's processor loads the result's.
    assert type(vlms.load_processor(output_dir / "model")) is type(encoder.processor)


def _check_full_training(base, encoder, output_dir, settings):
    """Of all parts, so that the plain loop need not know which is which."""
    everything = {"train_type": "full", "train_projector": True, "train_vision_tower": True}
    metrics = ranks.train(output_dir=output_dir, learning_rate=RATES["full"], **everything, **settings)
    model = plain.load(base)
    steps = plain_cases.loop_on_images(model, encoder, ROWS, batch=len(ROWS), rates=[RATES["full"]] * STEPS)
    plain.assert_same_steps(metrics, steps)
    plain_images.assert_same_model(base, output_dir / "model", model, encoder, ROWS[-1])
