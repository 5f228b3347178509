"""LLaMA-Factory's keys and defaults for images, from `llamafactory.model.model_utils.visual` and `data.mm_plugin`."""

from __future__ import annotations

from rayft.recipes import images
from rayft.recipes.first_rows import FirstRows, read_first_rows
from rayft.recipes.llamafactory_data import names_images
from rayft.recipes.rules import Draft, Settings, as_mapping, as_number, no_effect, refused, table
from rayft.recipes.trainer import READ_ELSEWHERE, adapts_all_linear

_KEYS = """freeze_vision_tower freeze_multi_modal_projector image_max_pixels image_min_pixels image_do_pan_and_scan
    crop_to_patches media_dir"""
_MAX_PIXELS = 768 * 768
_MIN_PIXELS = 32 * 32
# What each switch hands to the image processor.
_PROCESSOR_KWARGS: dict[str, Settings] = {
    "image_do_pan_and_scan": {
        "do_pan_and_scan": True,
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    },
    "crop_to_patches": {"crop_to_patches": True, "min_patches": 1, "max_patches": 12},
}

RULES = table(
    (_KEYS, READ_ELSEWHERE),
    ("freeze_language_model", refused(images.LANGUAGE_MODEL_TRAINS)),
    ("use_audio_in_video", refused(images.ONLY_TEXT_AND_IMAGES)),
    ("video_* audio_*", no_effect("data with audio or video is refused")),
    ("image_*", images.NO_IMAGES),
)


def finish(settings: Settings, draft: Draft) -> None:
    is_described = names_images(draft)
    rows = FirstRows() if is_described is False else read_first_rows(settings)
    if not images.has_images(settings, is_described or rows.has_images):
        images.note_unused(draft, _KEYS)
        return
    _finish_parts(settings, draft)
    _finish_processor(settings, draft)
    _finish_folder(rows, settings, draft)


def _finish_parts(settings: Settings, draft: Draft) -> None:
    tower = "freeze_vision_tower"
    projector = "freeze_multi_modal_projector"
    is_full = settings.get("train_type") == "full"
    if "adapter" in settings:
        for key in images.given_keys(draft, f"{tower} {projector}"):
            draft.unused["the adapter that is continued has its layers"].append(key)
        return
    if images.is_unfrozen(draft, tower):
        images.translate(settings, draft, tower, images.TOWER, True)
        if not is_full and not adapts_all_linear(settings):
            draft.differs(tower, "all linear layers of the tower get an adapter, and not only those in lora_target")
    if not images.is_unfrozen(draft, projector):
        return
    if is_full:
        images.translate(settings, draft, projector, images.PROJECTOR, True)
    elif images.PROJECTOR not in settings:
        draft.differs(
            projector,
            "under LoRA the projector stays frozen. LLaMA-Factory adapts those of its layers that have the name of "
            "another target, and --train_projector adapts all",
        )


def _finish_processor(settings: Settings, draft: Draft) -> None:
    if images.given_keys(draft, "image_max_pixels"):
        images.translate(settings, draft, "image_max_pixels", "max_pixels", draft.given["image_max_pixels"])
    settings.setdefault("max_pixels", _MAX_PIXELS)
    if as_number("image_min_pixels", draft.given.get("image_min_pixels") or _MIN_PIXELS) != _MIN_PIXELS:
        draft.differs("image_min_pixels", "only the model's processor enlarges an image. See --processor_kwargs")
    options: Settings = {}
    if str(draft.given.get("template")).startswith(("intern_vl", "intern_s1")):
        # These models' own processor would crop.
        options["crop_to_patches"] = False
    for key in filter(draft.is_on, _PROCESSOR_KWARGS):
        options |= _PROCESSOR_KWARGS[key]
        draft.given_as["processor_kwargs"] = key
    if options:
        settings["processor_kwargs"] = options | as_mapping("processor_kwargs", settings.get("processor_kwargs", {}))


def _finish_folder(rows: FirstRows, settings: Settings, draft: Draft) -> None:
    """LLaMA-Factory looks in media_dir, which is dataset_dir by default, and then in the working directory."""
    folder = str(draft.given.get("media_dir") or draft.given.get("dataset_dir") or "data")
    if rows.path_starts_at(".") and not rows.path_starts_at(folder):
        settings.setdefault("image_folder", ".")
    elif draft.given.get("media_dir"):
        images.translate(settings, draft, "media_dir", "image_folder", folder)
    elif rows.path_starts_at(folder):
        settings.setdefault("image_folder", folder)
