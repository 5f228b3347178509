"""ms-swift's flags and variables for images, from `swift.arguments.tuner_args` and `swift.model.models.qwen`."""

from __future__ import annotations

import os
import re
from typing import Any

from rayft.errors import InputError
from rayft.recipes import images
from rayft.recipes.first_rows import read_first_rows
from rayft.recipes.rules import Draft, Rule, Settings, as_mapping, as_number, is_on, refusal, refused, table, to
from rayft.recipes.trainer import READ_ELSEWHERE, SPEED, adapts_all_linear, has_new_adapter

# For each part, the flags that freeze it and that give its learning rate.
_FLAGS = {images.TOWER: ("freeze_vit", "vit_lr"), images.PROJECTOR: ("freeze_aligner", "aligner_lr")}
_READ_VARIABLES = ("MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM", "ROOT_IMAGE_DIR")
_OTHER_VARIABLES = ("MIN_PIXELS", "IMAGE_MIN_TOKEN_NUM", "MAX_NUM", "INPUT_SIZE", "MAX_SLICE_NUMS", "MAX_PARTITION")
_FOR_AUDIO_OR_VIDEO = re.compile(r"VIDEO|AUDIO|FPS|FRAME|SAMPLING_RATE")
# The side of the square of pixels that becomes one token, by the model's name.
_TOKEN_SIDES = {r"qwen2|qvq": 28, r"qwen3": 32}
_NO_BOXES = "rayft does not fill in <bbox> and <ref-object> from a column objects. Write the coordinates into the text"


def _model_kwargs(key: str, value: Any, draft: Draft) -> None:
    """ms-swift turns them into variables. `finish` reads those."""
    names = as_mapping(key, value) if is_on(value) else {}
    for name in names:
        if name.upper() in _READ_VARIABLES:
            continue
        if _FOR_AUDIO_OR_VIDEO.search(name.upper()):
            raise refusal(f"{key}:", name, images.ONLY_TEXT_AND_IMAGES)
        raise refusal(f"{key}:", name, "give the image processor's own name for it in --processor_kwargs")


RULES = table(
    ("max_pixels", to("max_pixels")),
    ("model_kwargs", Rule(_model_kwargs)),
    ("freeze_llm", refused(images.LANGUAGE_MODEL_TRAINS)),
    ("freeze_vit freeze_aligner vit_lr aligner_lr norm_bbox", READ_ELSEWHERE),
    ("vit_*", SPEED),
)


def finish(settings: Settings, draft: Draft) -> None:
    rows = read_first_rows(settings)
    variables = _variables(draft)
    # Remote data is not looked at, so there the flags have to tell.
    asks_for_images = (
        any(images.is_unfrozen(draft, freeze) for freeze, _ in _FLAGS.values())
        or images.given_keys(draft, "max_pixels norm_bbox")
        or variables.keys() & set(_READ_VARIABLES)
    )
    has_images = images.has_images(settings, rows.has_images or (rows.is_partial and bool(asks_for_images)))
    for part in _FLAGS:
        _finish_part(part, settings, draft)
    # Also if no image was seen, since later rows may have one.
    _finish_variables(variables, settings, draft)
    if not has_images:
        images.note_unused(draft, "norm_bbox")
        return
    if "objects" in rows.columns:
        raise InputError(f"The data is refused: {_NO_BOXES}.")
    if images.given_keys(draft, "norm_bbox"):
        raise refusal("norm_bbox", None, _NO_BOXES)
    for name in _OTHER_VARIABLES:
        if name in variables:
            draft.differs(name, "it is not read. Give the image processor's own name for it in --processor_kwargs")
    if _names_targets(settings):
        images.follow_named_targets(settings, draft)
    images.read_rows_leniently(settings, rows)


def _names_targets(settings: Settings) -> bool:
    return has_new_adapter(settings) and not adapts_all_linear(settings)


def _finish_part(part: str, settings: Settings, draft: Draft) -> None:
    freeze, rate = _FLAGS[part]
    if not images.is_unfrozen(draft, freeze):
        if images.given_keys(draft, freeze):
            draft.unused["rayft does the same"].append(freeze)
    elif _names_targets(settings) or "adapter" in settings:
        draft.unused["ms-swift reads them only for full training or a new adapter on all-linear"].append(freeze)
    else:
        images.translate(settings, draft, freeze, part, True)
    if not images.given_keys(draft, rate):
        return
    if not is_on(settings.get(part)):
        draft.unused["that part of the model is frozen"].append(rate)
    elif as_number(rate, draft.given[rate]) != as_number("learning_rate", settings["learning_rate"]):
        raise refusal(rate, None, "all parts have one learning rate. Leave it out, or freeze that part")


def _variables(draft: Draft) -> Settings:
    variables = {name: os.environ[name] for name in (*_READ_VARIABLES, *_OTHER_VARIABLES) if os.environ.get(name)}
    if draft.is_on("model_kwargs"):
        given = as_mapping("model_kwargs", draft.given["model_kwargs"])
        variables |= {name.upper(): value for name, value in given.items()}
    return variables


def _finish_variables(variables: Settings, settings: Settings, draft: Draft) -> None:
    if "ROOT_IMAGE_DIR" in variables:
        images.translate(settings, draft, "ROOT_IMAGE_DIR", "image_folder", variables["ROOT_IMAGE_DIR"])
    # As in ms-swift, the first comes before the second.
    name = next((name for name in ("IMAGE_MAX_TOKEN_NUM", "MAX_PIXELS") if name in variables), None)
    if not name:
        return
    pixels = as_number(name, variables[name])
    if name == "IMAGE_MAX_TOKEN_NUM":
        model = str(settings.get("model")).lower()
        side = next((side for family, side in _TOKEN_SIDES.items() if re.search(family, model)), None)
        if not side:
            draft.differs(name, "it is read only for a model with Qwen2 or Qwen3 in its name. Give --max_pixels")
            return
        pixels *= side * side
    # ms-swift applies the flag and then the variable, so the lower one counts.
    if "max_pixels" not in settings or pixels < as_number("max_pixels", settings["max_pixels"]):
        settings["max_pixels"] = int(pixels)
        draft.given_as["max_pixels"] = name
        draft.notes.append(f"max_pixels is {int(pixels)}, from {name}.")
