"""Removes the checkpoints, and the optimizer state, that are no longer wanted. A user's files among them stay."""

from __future__ import annotations

import math
import re
from contextlib import suppress

from rayft import storage
from rayft.checkpoint.format import (
    INDEX_FILE,
    CheckpointIndex,
    checkpoint_files,
    checkpoint_folder,
    steps_with_a_folder,
)
from rayft.config import ResolvedConfig

_OPTIMIZER_FILE = re.compile(r"optimizer-\d{5,}\.safetensors")
# A checkpoint from before version 3 has these too, and names them in its index.
_COPIED_RECORDS = {"metrics.jsonl", "rejected.jsonl"}
_OWN_FILE = re.compile(
    r"""
      (weights|optimizer)-\d{5,}\.safetensors
    | checkpoint\.json | config\.yaml
    | \.tmp\w{6} | \.\w+\.rayft-partial | [\w.]+\.\d+\.partial       # What a killed writer leaves.
    """,
    re.VERBOSE,
)


def remove_checkpoints_after(output_dir: str, last_step: int) -> None:
    """Also the earlier ones that are incomplete. No worker may be saving meanwhile."""
    files = checkpoint_files(output_dir)
    # A process that is killed while it removes a checkpoint may leave an empty folder.
    for step in steps_with_a_folder(output_dir):
        names = files.get(step, [])
        if step > last_step or INDEX_FILE not in names:
            _remove(checkpoint_folder(output_dir, step), names)


def _remove(folder: str, names: list[str]) -> None:
    own = list(filter(_OWN_FILE.fullmatch, names))
    if not _COPIED_RECORDS.isdisjoint(names):
        with suppress(FileNotFoundError, ValueError):
            own += _COPIED_RECORDS.intersection(CheckpointIndex.read(folder).records)
    # The index goes first, so that a half-removed checkpoint is never taken for a complete one.
    own.sort(key=lambda name: name != INDEX_FILE)
    storage.remove_files(folder, own)


class Retention:
    """It remembers what it has seen, so that the cost of a save does not grow with the number of checkpoints."""

    def __init__(self, config: ResolvedConfig) -> None:
        self._config = config
        # The steps of the complete checkpoints, the newest last. `look_up_to` finds them.
        self._steps: list[int] = []
        self._with_optimizer_state: set[int] = set()
        self._is_scheduled: dict[int, bool] = {}

    @property
    def newest_step(self) -> int | None:
        return self._steps[-1] if self._steps else None

    def add(self, index: CheckpointIndex) -> None:
        """A new checkpoint is complete."""
        newest = index.state.cursor.step
        self._steps.append(newest)
        self._with_optimizer_state.add(newest)
        self._is_scheduled[newest] = index.scheduled
        self._remove_unwanted(index)

    def _remove_unwanted(self, newest: CheckpointIndex) -> None:
        """The best one stays, beside those that the limit allows."""
        older = self._steps[:-1]
        limit = self._config.save_total_limit
        if limit:
            unwanted = older[: max(0, len(older) + 1 - limit)]
        else:
            # Those of save_steps stay. So does the second newest, in case the newest is damaged.
            unwanted = [step for step in older[:-1] if not self._was_scheduled(step)]
        best_step = newest.state.best_step if self._config.load_best_model_at_end else None
        for step in unwanted:
            if step != best_step:
                _remove(self._folder(step), storage.children(self._folder(step)))
                self._steps.remove(step)
        self.drop_optimizer_state(before=newest.state.cursor.step)

    def drop_optimizer_state(self, before: float = math.inf) -> None:
        if not self._config.save_only_model:
            return
        for step in [step for step in self._steps if step < before and step in self._with_optimizer_state]:
            folder = self._folder(step)
            with suppress(FileNotFoundError, ValueError):  # A damaged one stays as it is.
                index = CheckpointIndex.read(folder)
                index.shards = [shard.without_optimizer_state() for shard in index.shards]
                index.write(folder)
                storage.remove_files(folder, filter(_OPTIMIZER_FILE.fullmatch, storage.children(folder)))
            self._with_optimizer_state.remove(step)

    def look_up_to(self, start: CheckpointIndex | None) -> None:
        """`start` is the checkpoint that the workers have read, and found intact."""
        last_step = start.state.cursor.step if start else 0
        self._steps = []
        self._is_scheduled = {}
        for step, names in checkpoint_files(self._config.output_dir).items():
            if step > last_step or INDEX_FILE not in names:
                continue
            self._steps.append(step)
            if any(map(_OPTIMIZER_FILE.fullmatch, names)):
                self._with_optimizer_state.add(step)
        # The run may have stopped before it removed them, and may never save again.
        if start and self.newest_step == last_step:
            self._remove_unwanted(start)

    def _folder(self, step: int) -> str:
        return checkpoint_folder(self._config.output_dir, step)

    def _was_scheduled(self, step: int) -> bool:
        """Its index knows, since an earlier launch may have had other save_steps."""
        if step not in self._is_scheduled:
            self._is_scheduled[step] = False
            with suppress(FileNotFoundError, ValueError):
                self._is_scheduled[step] = CheckpointIndex.read(self._folder(step)).scheduled
        return self._is_scheduled[step]
