"""Completes the checkpoints that the workers write."""

from __future__ import annotations

from collections import defaultdict

from rayft import storage
from rayft.config import Config
from rayft.data.rejects import Account
from rayft.loop.checkpoint_format import INDEX_FILE, Index, Run, checkpoint_folder, checkpoint_steps
from rayft.loop.events import Saved, Saving


class Checkpoints:
    def __init__(self, config: Config, run: Run) -> None:
        self._config, self._run = config, run
        # By step. Another rank's `Saved` may arrive before rank 0's `Saving`.
        self._begun: dict[int, tuple[Index, int, dict[str, bytes]]] = {}
        self._saved: defaultdict[int, list[Saved]] = defaultdict(list)

    def _folder(self, step: int) -> str:
        return checkpoint_folder(self._config.output_dir, step)

    def begin(self, event: Saving, training: Account, validation: Account, files: dict[str, bytes]) -> None:
        index = Index(self._run, event.state, training, validation, [])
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

    def newest_step(self) -> int:
        return max(checkpoint_steps(self._config.output_dir), default=0)

    def remove_after(self, last: int) -> None:
        """Those are incomplete, damaged or of a run that is being replaced."""
        self._begun.clear()
        self._saved.clear()
        for step in checkpoint_steps(self._config.output_dir, complete=False):
            if step > last:
                self._remove(step)

    def _remove(self, step: int) -> None:
        storage.remove(storage.join(self._folder(step), INDEX_FILE))  # First, so that no part of it is ever seen.
        storage.remove(self._folder(step))
