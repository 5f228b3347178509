"""What the tools' rules for images share. They run last, since they depend on the data and on the kind of training."""

from __future__ import annotations

import re
from typing import Any

from rayft.errors import InputError
from rayft.recipes.first_rows import FirstRows, renames_of
from rayft.recipes.rules import Draft, Settings, as_list, is_on, is_true, no_effect
from rayft.recipes.trainer import adapts_all_linear

TOWER = "train_vision_tower"
PROJECTOR = "train_projector"
NO_IMAGES = no_effect("only text is trained, and the rest of a multimodal model stays frozen")
ONLY_TEXT_AND_IMAGES = "rayft trains on text and images, and not on audio or video"
LANGUAGE_MODEL_TRAINS = "rayft always trains the language model. Leave the key out to train it with the other parts"

# How transformers' models name these parts. Qwen's projector is inside its tower.
_NAMES_OF_PARTS = {
    TOWER: re.compile(r"vision_(tower|model|encoder)|visual(?!\W*merger)"),
    PROJECTOR: re.compile(r"projector|merger|connector|vision_adapter"),
}
_LANGUAGE_MODEL = re.compile(r"language_model|text_model")
_PLAIN_NAME = re.compile(r"[\w.]+")


def has_images(settings: Settings, found: bool) -> bool:
    """rayft's own use_images comes before what was found."""
    said = settings.get("use_images")
    return found if said is None else is_on(said)


def given_keys(draft: Draft, keys: str) -> list[str]:
    return [key for key in keys.split() if draft.given.get(key) is not None]


def note_unused(draft: Draft, keys: str) -> None:
    for key in given_keys(draft, keys):
        NO_IMAGES.apply(key, None, draft)


def is_unfrozen(draft: Draft, key: str) -> bool:
    """For a key such as freeze_vit, which is true by default."""
    return draft.given.get(key) is not None and not is_true(key, draft.given[key])


def translate(settings: Settings, draft: Draft, key: str, name: str, value: Any) -> None:
    """`key` gives this setting, unless rayft's own name for it is there too."""
    settings.setdefault(name, value)
    draft.given_as[name] = key


def read_rows_leniently(settings: Settings, rows: FirstRows) -> None:
    """ms-swift, Axolotl and TRL add a missing placeholder, and read paths from the working directory."""
    if rows.path_starts_at("."):
        settings.setdefault("image_folder", ".")
    renames = renames_of(settings)
    # A wrong value of columns stays, for `Config` to report.
    if "images" in rows.columns and (renames or not is_on(settings.get("columns"))):
        to_images = [name for name, purpose in renames.items() if purpose == "images"]
        settings["columns"] = renames | dict.fromkeys(to_images or ["images"], "image")


def train_all_parts(settings: Settings, draft: Draft) -> None:
    """For a tool that freezes no part: it trains every weight, or looks for its targets in the whole model."""
    if "adapter" in settings:
        return
    if settings.get("train_type") == "full" or adapts_all_linear(settings):
        settings.setdefault(TOWER, True)
        settings.setdefault(PROJECTOR, True)
    else:
        follow_named_targets(settings, draft)


def follow_named_targets(settings: Settings, draft: Draft) -> None:
    """PEFT matches names in the whole model, and rayft in the language model."""
    targets = [str(target) for target in as_list(settings.get("target_modules", []))]
    key = "The choice of layers"
    named = [part for part, names in _NAMES_OF_PARTS.items() if any(map(names.search, targets))]
    for part in named:
        translate(settings, draft, key, part, True)
    kept = [target for target in targets if not _is_outside_language_model(target)]
    if named:
        if not kept:
            raise InputError("Adapters on the vision tower or the projector alone are refused: add a language layer.")
        settings["target_modules"] = kept
        draft.differs(key, f"under {' and '.join(named)}, all linear layers of a part get an adapter, named or not")
    if TOWER not in settings and not all(map(_LANGUAGE_MODEL.search, kept)):
        draft.differs(
            key,
            "the names count in the language model only, and not in a vision tower that has them too. "
            "--train_vision_tower adapts all of its linear layers",
        )


def _is_outside_language_model(target: str) -> bool:
    if not any(names.search(target) for names in _NAMES_OF_PARTS.values()):
        return False
    # A pattern with alternatives may match in both.
    return bool(_PLAIN_NAME.fullmatch(target)) or "|" not in target
