"""Saves the model at the end of a run: the last step's, or the best one's."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from rayft import storage
from rayft.checkpoint.events import BestStepChosen
from rayft.checkpoint.format import INDEX_FILE, CheckpointIndex, TrainerState, checkpoint_files, checkpoint_folder
from rayft.checkpoint.trained import checkpoint_weights
from rayft.checkpoint.training_record import RECORD_FILE
from rayft.checkpoint.writing import storing
from rayft.engine.base import Engine
from rayft.events import Emit, Notice, Phase
from rayft.model.base_files import fetch_base_folder
from rayft.model.export import Exporter
from rayft.model.renaming import names_in_model
from rayft.storage.staging import mark_unfinished, unfinished_files
from rayft.trainer.job import TrainingJob

# How long the driver may take to commit a checkpoint whose files are all in place.
_COMMIT_SECONDS = 120
_POLL_SECONDS = 0.2


def make_exporter(job: TrainingJob, lm: Any, emit: Emit) -> Exporter:
    """Before training, so that the user hears early of a file that cannot be fetched."""
    if job.config.train_type == "lora":
        lm.active_peft_config.revision = job.config.model_revision or None
    if dist.get_rank() != 0:
        return Exporter(lm, job.dtype, must_change=False)
    base = fetch_base_folder(job.config, warn=lambda text: emit(Notice(text)))
    return Exporter(lm, job.dtype, must_change=True, base=base, processor_settings=job.config.processor_settings)


def save_final_model(
    job: TrainingJob, engine: Engine, exporter: Exporter, lm: nn.Module, state: TrainerState, emit: Emit
) -> None:
    emit(Phase("saving the model"))
    writes = dist.get_rank() == 0
    best_weights = {}
    if job.config.load_best_model_at_end and writes:
        with storing(job.config.output_dir):
            best_weights = _best_weights(job.config.output_dir, state, lm, emit)

    def final_weight(parameter: Tensor) -> Tensor:
        # Gathering needs every rank, so rank 0 takes part even where it has a better value.
        last_weight = engine.gather(parameter)
        return best_weights.get(parameter, last_weight)

    location = storage.join(job.config.output_dir, "model")
    # The driver adds these two, and then marks the folder as whole.
    staging = storage.staged_folder(location, added_later=["README.md", RECORD_FILE])
    with storing(location), staging if writes else nullcontext() as folder:
        exporter.save(final_weight, folder, job.tokenizer, job.stop_ids)
        if writes and job.earlier_model_files and unfinished_files(location) is None:
            mark_unfinished(location, list(job.earlier_model_files))


def _best_weights(output_dir: str, state: TrainerState, lm: nn.Module, emit: Emit) -> dict[Tensor, Tensor]:
    """By parameter. There are none if the last step is the best."""
    if state.best_step is None or state.best_step == state.cursor.step:
        return {}
    if state.best_step not in checkpoint_files(output_dir):
        emit(Notice(f"The best step, {state.best_step}, has no checkpoint here, so the result is the last step's."))
        return {}
    location = checkpoint_folder(output_dir, state.best_step)
    # Looks are counted, and not seconds: while the storage is away, the driver cannot commit either.
    for _ in range(round(_COMMIT_SECONDS / _POLL_SECONDS)):
        if storage.info(storage.join(location, INDEX_FILE)).size:
            break
        time.sleep(_POLL_SECONDS)
    index = CheckpointIndex.read(location)
    weights = checkpoint_weights(location, index, names_in_model(lm, index.shapes))
    emit(BestStepChosen(step=state.best_step))
    return {lm.get_parameter(name): weight for name, weight in weights.items()}
