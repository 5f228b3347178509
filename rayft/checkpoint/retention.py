"""Removes the checkpoints, and the optimizer state, that are no longer wanted."""

from __future__ import annotations

import math
from contextlib import suppress

from rayft import storage
from rayft.checkpoint.format import INDEX_FILE, CheckpointIndex, checkpoint_folder, checkpoint_steps
from rayft.config import ResolvedConfig


class Retention:
    def __init__(self, config: ResolvedConfig) -> None:
        self._config = config
        # Steps that are known to be scheduled, so that their indexes are read only once.
        self._scheduled: set[int] = set()

    def prune(self, best_step: int | None) -> None:
        """Called only once the newest is complete. The best one stays, beside those that the limit allows."""
        *older, newest = checkpoint_steps(self._config.output_dir)
        limit = self._config.save_total_limit
        if limit:
            unwanted = older[: max(0, len(older) + 1 - limit)]
        else:
            # Those of save_steps stay. So does the second newest, in case the newest is damaged.
            unwanted = [step for step in older[:-1] if not self._is_scheduled(step)]
        for step in unwanted:
            if step != best_step:
                self._remove(step)
        self.drop_optimizer_state(before=newest)

    def drop_optimizer_state(self, before: float = math.inf) -> None:
        if not self._config.save_only_model:
            return
        for step in checkpoint_steps(self._config.output_dir):
            folder = self._folder(step)
            files = [name for name in storage.children(folder) if name.startswith("optimizer-")]
            if step >= before or not files:
                continue
            with suppress(ValueError):  # A damaged one stays as it is.
                index = CheckpointIndex.read(folder)
                index.shards = [shard.without_optimizer_state() for shard in index.shards]
                index.write(folder)
                for name in files:
                    storage.remove(storage.join(folder, name))

    def remove_after(self, last_step: int) -> None:
        self._scheduled.clear()
        for step in checkpoint_steps(self._config.output_dir, complete=False):
            if step > last_step:
                self._remove(step)

    def _folder(self, step: int) -> str:
        return checkpoint_folder(self._config.output_dir, step)

    def _is_scheduled(self, step: int) -> bool:
        """Its index knows, since an earlier launch may have had other save_steps."""
        if step not in self._scheduled:
            with suppress(ValueError):
                if CheckpointIndex.read(self._folder(step)).scheduled:
                    self._scheduled.add(step)
        return step in self._scheduled

    def _remove(self, step: int) -> None:
        # The index goes first, so that a half-removed checkpoint is never taken for a complete one.
        storage.remove(storage.join(self._folder(step), INDEX_FILE))
        storage.remove(self._folder(step))
