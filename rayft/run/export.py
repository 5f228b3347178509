"""`rayft export`: a run, a checkpoint or an adapter becomes a folder for plain transformers and PEFT."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from peft import PeftModel

from rayft import storage
from rayft.checkpoint.locate import find_trained
from rayft.checkpoint.trained import TrainedModel
from rayft.checkpoint.training_record import write_record
from rayft.config import Config
from rayft.data.tokenizer_loading import load_tokenizer
from rayft.errors import InputError
from rayft.model.base_files import fetch_base_folder
from rayft.model.export import Exporter
from rayft.model.merging import merging
from rayft.paths import write_path, writing
from rayft.report.card import MERGE_FOR_VLLM, write_card
from rayft.report.console import Console
from rayft.storage.staging import UNFINISHED_FILE, is_partial, unfinished_files

ExportKind = Literal["adapter", "merged model", "model"]


@dataclass(frozen=True, kw_only=True)
class Exported:
    kind: ExportKind
    output_dir: str
    # None for an adapter that rayft did not train.
    step: int | None


def export(
    source: str,
    output_dir: str,
    console: Console,
    *,
    merge: bool = False,
    torch_dtype: str | None = None,
    base_model: str | None = None,
    trust_remote_code: bool = False,
) -> Exported:
    output_dir = write_path(output_dir)
    # Config checks the name, and knows short ones such as bf16.
    dtype_name = Config(model=source, torch_dtype=torch_dtype).torch_dtype
    console.phase("loading the model")
    with writing(output_dir):
        trained = find_trained(source, base_model, trust_remote_code)
        if trained.kind == "model" and not trained.record:
            raise InputError(
                f"{source} is not a run, a checkpoint or an adapter, so there is nothing to export. "
                "Give the output_dir of `rayft train`."
            )
        _check_output_dir(output_dir)
        # The default is the precision of training. In a narrower one, rounding would undo small updates.
        kind = _save(trained, output_dir, merge, dtype_name or trained.config.torch_dtype, console)
    step = trained.record["result"]["step"] if trained.record else None
    return Exported(kind=kind, output_dir=output_dir, step=step)


def _check_output_dir(output_dir: str) -> None:
    # An export that was cut off has listed what it was writing.
    own = unfinished_files(output_dir)
    if own is None:
        is_empty = not storage.children(output_dir)
    else:
        is_empty = all(path in (*own, UNFINISHED_FILE) or is_partial(path) for path in storage.file_sizes(output_dir))
    if not is_empty:
        raise InputError(f"{output_dir} is not empty. Choose another --output_dir.")
    if os.path.ismount(os.path.realpath(output_dir)):
        raise InputError(f"{output_dir} is a mount point. Give a folder inside it as --output_dir.")


def _save(trained: TrainedModel, output_dir: str, merge: bool, dtype_name: str | None, console: Console) -> ExportKind:
    tokenizer = load_tokenizer(trained.config, trained.chat_template, trained.tokenizer_folder)[0]
    model = trained.load("eager")
    gather: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
    kind: ExportKind = "model"
    if isinstance(model, PeftModel) and merge:
        kind = "merged model"
        model, gather = merging(model)
        if trained.config.quant_bits:
            bits = trained.config.quant_bits
            console.warn(f"The adapter was trained on {bits}-bit weights, and is merged into the original ones.")
    elif isinstance(model, PeftModel):
        kind = "adapter"
        model.active_peft_config.base_model_name_or_path = storage.as_shipped(trained.config.model)
        model.active_peft_config.revision = trained.config.model_revision
        if getattr(model.active_peft_config, "trainable_token_indices", None):
            console.warn(MERGE_FOR_VLLM)
        # Exporter saves an adapter's trainable parameters, and this makes them trainable.
        model.set_adapter(model.active_adapter)

    dtype = getattr(torch, dtype_name) if dtype_name else model.dtype
    base = fetch_base_folder(trained.config, console.warn)
    settings = trained.config.processor_settings
    exporter = Exporter(model, dtype, must_change=False, base=base, processor_settings=settings)
    console.phase(f"writing the {kind}")
    with storage.staged_folder(output_dir) as folder:
        exporter.save(gather, folder, tokenizer, stop_ids=[])
        if trained.record:
            write_card(str(folder), trained.record)
            write_record(str(folder), trained.record)
    return kind
