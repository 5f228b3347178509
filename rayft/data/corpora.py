"""Opens the training data and the validation data that the settings name."""

from __future__ import annotations

from collections import Counter
from typing import Any

from rayft.config import Config
from rayft.data.sources import open_source
from rayft.data.sources.base import Source
from rayft.data.sources.caller import CallerDataset
from rayft.data.windows import Corpus, Split
from rayft.errors import InputError


def open_corpora(config: Config, dataset: Any) -> tuple[Corpus, Corpus | None]:
    """The training data, and the validation data if there is any. `dataset` is a `ray.data.Dataset` or None."""
    seed = config.seed
    sources = _training_sources(config, dataset)
    if config.split_dataset_ratio:
        _refuse_repeated_files(sources)
        trained = Split(ratio=config.split_dataset_ratio, seed=seed, held_out=False)
        held_out = Split(ratio=config.split_dataset_ratio, seed=seed, held_out=True)
        train = Corpus(sources, seed, shuffle=config.shuffle, split=trained)
        return train, Corpus(sources, seed, shuffle=False, split=held_out)
    train = Corpus(sources, seed, shuffle=config.shuffle)
    if not config.val_dataset:
        return train, None
    validation_sources = [open_source(entry, seed, validation=True) for entry in config.val_dataset]
    return train, Corpus(validation_sources, seed, shuffle=False)


def _training_sources(config: Config, dataset: Any) -> list[Source]:
    sources: list[Source] = [open_source(entry, config.seed) for entry in config.dataset]
    if dataset is not None:
        # With max_steps, only mixing needs the Dataset's size, and counting may mean running it.
        sources.append(CallerDataset(dataset, needs_size=bool(sources) or not config.max_steps))
    if not sources:
        raise InputError("dataset is required: give --dataset, or `dataset:` in a recipe.")
    return sources


def _refuse_repeated_files(sources: list[Source]) -> None:
    counts = Counter(file.location for source in sources for file in source.files)
    for location, count in counts.items():
        if count > 1:
            raise InputError(
                f"{location} is given twice, so held-out rows would be trained on. "
                "Name it once, with #N for more of its rows."
            )
