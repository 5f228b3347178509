"""The driver's part of a checkpoint: once every rank has stored its files, it adds the records and the index."""

from __future__ import annotations

import zlib
from collections import defaultdict
from dataclasses import dataclass

from rayft import storage
from rayft.checkpoint.events import Saved, Saving
from rayft.checkpoint.format import CheckpointIndex, RowsSoFar, Run, checkpoint_folder
from rayft.checkpoint.retention import Retention
from rayft.config import ResolvedConfig


@dataclass(frozen=True)
class _Pending:
    saving: Saving
    rows: RowsSoFar
    records: dict[str, bytes]


class CheckpointCommitter:
    def __init__(self, config: ResolvedConfig, run: Run) -> None:
        self._config = config
        self._run = run
        self.retention = Retention(config)
        # Both by step. Another rank's `Saved` may arrive before rank 0's `Saving`.
        self._pending: dict[int, _Pending] = {}
        self._saved: defaultdict[int, list[Saved]] = defaultdict(list)

    def begin(self, saving: Saving, rows: RowsSoFar, records: dict[str, bytes]) -> None:
        """`rows` and `records` are as they were at the checkpoint's step."""
        self._pending[saving.state.cursor.step] = _Pending(saving=saving, rows=rows, records=records)

    def add(self, saved: Saved) -> None:
        self._saved[saved.step].append(saved)
        pending = self._pending.get(saved.step)
        if pending and len(self._saved[saved.step]) == pending.saving.ranks:
            self._commit(saved.step)

    def roll_back_to(self, step: int) -> None:
        """Later checkpoints are incomplete, damaged, or of a run that is being replaced."""
        self._pending.clear()
        self._saved.clear()
        self.retention.remove_after(step)

    def _commit(self, step: int) -> None:
        pending = self._pending.pop(step)
        shards = [shard for saved in self._saved.pop(step) for shard in saved.shards]
        folder = checkpoint_folder(self._config.output_dir, step)
        for name, content in pending.records.items():
            storage.write(storage.join(folder, name), content)
        save_steps = self._config.save_steps
        index = CheckpointIndex(
            **dict(self._run),
            state=pending.saving.state,
            shards=sorted(shards, key=lambda shard: shard.weights_file),
            rows=pending.rows,
            records={name: zlib.crc32(content) for name, content in pending.records.items()},
            scheduled=save_steps > 0 and step % save_steps == 0,
        )
        index.write(folder)
        self.retention.prune(best_step=index.state.best_step if self._config.load_best_model_at_end else None)
