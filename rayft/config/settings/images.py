"""The settings of rows that have images."""

from __future__ import annotations

from pydantic import BaseModel, JsonValue

from rayft.config.declaration import Group, OnEval, OnResume, setting
from rayft.config.kinds import Location, Size


class ImageSettings(BaseModel):
    use_images: bool | None = setting(
        None,
        "give the rows' images to the model (default: if it takes images, and a sample of the data has one)",
        Group.IMAGES,
        OnResume.FIXED,
        old_default=False,
    )
    image_folder: Location | None = setting(
        None,
        "where relative paths of images start (default: the folder of the data file)",
        Group.IMAGES,
        OnResume.SAME_CONTENT,
        on_eval=OnEval.INHERITED_WITH_DATA,
    )
    fetch_image_urls: bool = setting(
        False,
        "download images that rows give as http or https addresses",
        Group.IMAGES,
        OnResume.FIXED,
        on_eval=OnEval.INHERITED_WITH_DATA,
    )
    max_pixels: Size | None = setting(
        None,
        "scale a larger image down to this width x height, before the model's processor gets it",
        Group.IMAGES,
        OnResume.FIXED,
        on_eval=OnEval.INHERITED,
    )
    processor_kwargs: dict[str, JsonValue] = setting(
        {},
        'settings of the model\'s image processor, as in {"do_image_splitting": false}',
        Group.IMAGES,
        OnResume.FIXED,
        on_eval=OnEval.INHERITED,
    )
    train_projector: bool = setting(
        False, "also train the layers between the vision tower and the language model", Group.ADAPTER, OnResume.FIXED
    )
    train_vision_tower: bool = setting(False, "also train the vision tower", Group.ADAPTER, OnResume.FIXED)
