"""Completes the checkpoints that the workers write, and removes those that are no longer wanted."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from contextlib import suppress

from rayft import storage
from rayft.config import Config
from rayft.data.rejects import Account
from rayft.loop.checkpoint_format import INDEX_FILE, Index, Run, Shard, checkpoint_folder, checkpoint_steps
from rayft.loop.events import Saved, Saving


class Checkpoints:
    def __init__(self, config: Config, run: Run) -> None:
        self._config, self._run = config, run
        self._scheduled: set[int] = set()
        # By step. Another rank's `Saved` may arrive before rank 0's `Saving`.
        self._begun: dict[int, tuple[Index, int, dict[str, bytes]]] = {}
        self._saved: defaultdict[int, list[Saved]] = defaultdict(list)

    def _folder(self, step: int) -> str:
        return checkpoint_folder(self._config.output_dir, step)

    def begin(self, event: Saving, training: Account, validation: Account, files: dict[str, bytes]) -> None:
        every, records = self._config.save_steps, {name: zlib.crc32(content) for name, content in files.items()}
        scheduled = bool(every and event.state.cursor.step % every == 0)
        index = Index(self._run, event.state, training, validation, [], records, scheduled)
        self._begun[event.state.cursor.step] = (index, event.ranks, files)

    def add(self, event: Saved) -> None:
        saved = self._saved[event.step]
        saved.append(event)
        if event.step not in self._begun or len(saved) < self._begun[event.step][1]:
            return
        index, _, files = self._begun.pop(event.step)
        shards = (shard for rank in self._saved.pop(event.step) for shard in rank.shards)
        index.shards = sorted(shards, key=lambda shard: list(shard.files))
        for name, content in files.items():
            storage.write(storage.join(self._folder(event.step), name), content)
        index.write(self._folder(event.step))
        self._prune(index.state.best_step if self._config.load_best_model_at_end else None)

    def _prune(self, best: int | None) -> None:
        """Called only once the newest is whole. The best one stays, beside those that the limit allows."""
        *older, newest = checkpoint_steps(self._config.output_dir)
        if limit := self._config.save_total_limit:
            unwanted = older[: max(0, len(older) + 1 - limit)]
        else:
            # Of those that nobody asked for, the last two guard against one that is damaged.
            unwanted = [step for step in older[:-1] if not self._is_scheduled(step)]
        for step in set(unwanted) - {best}:
            self._remove(step)
        self.drop_optimizer_state(before=newest)

    def _is_scheduled(self, step: int) -> bool:
        """Its index knows, since an earlier launch may have had other save_steps."""
        with suppress(ValueError, KeyError, TypeError):
            if step in self._scheduled or Index.read(self._folder(step)).scheduled:
                self._scheduled.add(step)
        return step in self._scheduled

    def drop_optimizer_state(self, before: float = math.inf) -> None:
        for step in checkpoint_steps(self._config.output_dir) if self._config.save_only_model else ():
            folder = self._folder(step)
            files = [name for name in storage.children(folder) if name.startswith("optimizer-")]
            if step < before and files:
                with suppress(ValueError, KeyError, TypeError):  # A damaged one stays as it is.
                    index = Index.read(folder)
                    index.shards = [Shard(s.parameters, dict(list(s.files.items())[:1])) for s in index.shards]
                    index.write(folder)
                    for name in files:
                        storage.remove(storage.join(folder, name))

    def newest_step(self) -> int:
        return max(checkpoint_steps(self._config.output_dir), default=0)

    def remove_after(self, last: int) -> None:
        """Those are incomplete, damaged or of a run that is being replaced."""
        self._begun.clear()
        self._saved.clear()
        self._scheduled.clear()
        for step in checkpoint_steps(self._config.output_dir, complete=False):
            if step > last:
                self._remove(step)

    def _remove(self, step: int) -> None:
        storage.remove(storage.join(self._folder(step), INDEX_FILE))  # First, so that no part of it is ever seen.
        storage.remove(self._folder(step))
