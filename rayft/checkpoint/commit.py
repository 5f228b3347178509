"""The driver's part of a checkpoint: once every rank has stored its files, it adds the recipe and the index."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from rayft import storage
from rayft.checkpoint.events import Saved, Saving
from rayft.checkpoint.format import CheckpointIndex, RowsSoFar, Run, Totals, checkpoint_folder
from rayft.checkpoint.retention import Retention
from rayft.config import ResolvedConfig


@dataclass(frozen=True, kw_only=True)
class RecordsAtStep:
    rows: RowsSoFar
    totals: Totals
    # Of metrics.jsonl and rejected.jsonl.
    lines: dict[str, int]
    recipe: bytes


class CheckpointCommitter:
    def __init__(self, config: ResolvedConfig, run: Run, save_records: Callable[[], None]) -> None:
        self._config = config
        self._run = run
        self._save_records = save_records
        self.retention = Retention(config)
        # Both by step. Another rank's `Saved` may arrive before rank 0's `Saving`.
        self._pending: dict[int, tuple[Saving, RecordsAtStep]] = {}
        self._saved: defaultdict[int, list[Saved]] = defaultdict(list)

    def begin(self, saving: Saving, records: RecordsAtStep) -> None:
        self._pending[saving.state.cursor.step] = (saving, records)

    def add(self, saved: Saved) -> None:
        self._saved[saved.step].append(saved)
        if saved.step not in self._pending:
            return
        saving, _ = self._pending[saved.step]
        if len(self._saved[saved.step]) == saving.ranks:
            self._commit(saved.step)

    def roll_back_to(self, start: CheckpointIndex | None) -> None:
        """The workers start from there. They may already be saving again, so rank 0 has removed what came after it."""
        self._pending.clear()
        self._saved.clear()
        self.retention.look_up_to(start)

    def _commit(self, step: int) -> None:
        saving, records = self._pending.pop(step)
        shards = [shard for saved in self._saved.pop(step) for shard in saved.shards]
        folder = checkpoint_folder(self._config.output_dir, step)
        self._save_records()
        storage.write(storage.join(folder, "config.yaml"), records.recipe)
        save_steps = self._config.save_steps
        index = CheckpointIndex(
            **dict(self._run),
            state=saving.state,
            shards=sorted(shards, key=lambda shard: shard.weights_file),
            rows=records.rows,
            totals=records.totals,
            record_lines=records.lines,
            records={"config.yaml": zlib.crc32(records.recipe)},
            scheduled=save_steps > 0 and step % save_steps == 0,
        )
        index.write(folder)
        self.retention.add(index)
