"""Axolotl's keys for images, from `axolotl.processing_strategies`. Its recipes for images have a processor_type."""

from __future__ import annotations

import math
from typing import Any

from rayft.recipes import images
from rayft.recipes.first_rows import read_first_rows
from rayft.recipes.rules import Draft, Rule, Settings, as_list, as_number, refusal, table, to
from rayft.recipes.trainer import READ_ELSEWHERE

_KEYS = "freeze_mm_modules image_size image_resize_algorithm role_boundaries"


def _processor_type(key: str, value: Any, draft: Draft) -> None:
    if any(word in str(value).lower() for word in ("voxtral", "audio", "whisper", "speech", "video")):
        raise refusal(key, value, images.ONLY_TEXT_AND_IMAGES)


RULES = table(
    ("processor_type", Rule(_processor_type)),
    ("processor_kwargs", to("processor_kwargs")),
    (_KEYS, READ_ELSEWHERE),
    ("image_*", images.NO_IMAGES),
)


def finish(settings: Settings, draft: Draft) -> None:
    if not images.has_images(settings, draft.is_on("processor_type")):
        images.note_unused(draft, _KEYS)
        return
    # The only value of unfrozen_parameters that is accepted names the language model.
    if not draft.is_on("freeze_mm_modules") and not draft.is_on("unfrozen_parameters"):
        images.train_all_parts(settings, draft)
    images.read_rows_leniently(settings, read_first_rows(settings))
    if draft.is_on("image_size"):
        sides = [as_number("image_size", side) for side in as_list(draft.given["image_size"])]
        pixels = sides[0] ** 2 if len(sides) == 1 else math.prod(sides)
        images.translate(settings, draft, "image_size", "max_pixels", int(pixels))
        draft.differs("image_size", "a larger image is scaled to that area, and none is padded, stretched or enlarged")
    if draft.is_on("image_resize_algorithm"):
        draft.differs("image_resize_algorithm", "rayft and the model's processor choose how to resample")
    if draft.is_on("role_boundaries"):
        draft.differs("role_boundaries", "the answers are found from the chat template")
    if draft.is_on("skip_prepare_dataset"):
        draft.differs("sequence_len", "it limits rows with images too, and Axolotl passes those on at any length")
