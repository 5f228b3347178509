"""Keeps each example's loss in an evaluation, so that two models can be compared example by example."""

from __future__ import annotations

from hashlib import blake2b

import numpy as np
from torch import Tensor

from rayft.data.examples import image_key
from rayft.data.steps import MicroBatch
from rayft.engine.collectives import from_all_ranks
from rayft.events import ExampleLosses
from rayft.model.outputs import LossFunction, Outputs


class LossRecorder:
    """Takes the place of `loss_function`. Of the ranks that split one micro-batch, only one `records`."""

    def __init__(self, loss_function: LossFunction, records: bool) -> None:
        self._loss_function = loss_function
        self._records = records
        # For each sequence: a hash of it, its summed loss, and its number of labels.
        self._rows: list[tuple[bytes, float, int]] = []

    def __call__(self, outputs: Outputs, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        # On every rank, since this communicates.
        losses = -outputs.token_logprobs().cpu().numpy().astype(np.float64)
        if self._records:
            self._record(losses, batch)
        return self._loss_function(outputs, batch)

    def _record(self, losses: np.ndarray, batch: MicroBatch) -> None:
        done = 0
        for example in batch.unpack():
            for input_ids, loss_mask, images in example.sequences:
                weights = loss_mask[loss_mask != 0].astype(np.float64)
                content = input_ids.astype(np.int32).tobytes() + loss_mask.astype(np.float32).tobytes()
                content += image_key(images)
                loss = float(losses[done : done + len(weights)] @ weights)
                self._rows.append((blake2b(content, digest_size=8).digest(), loss, len(weights)))
                done += len(weights)

    def gather(self) -> ExampleLosses:
        """Every rank calls this. The order follows from the examples, and so is the same for any model and layout."""
        rows = sorted(row for own in from_all_ranks(self._rows) for row in own)
        return ExampleLosses(sums=[loss for _, loss, _ in rows], labels=[labels for _, _, labels in rows])
