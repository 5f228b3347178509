"""`rayft export`: a run, a checkpoint or an adapter becomes a folder for plain transformers and PEFT."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing

import torch
from peft import PeftModel

from rayft import storage
from rayft.checkpoint.locate import find_trained
from rayft.checkpoint.training_record import write_record
from rayft.config import Config
from rayft.data.tokenizer_loading import load_tokenizer
from rayft.errors import InputError
from rayft.model.export import Exporter
from rayft.model.merging import merging
from rayft.paths import write_path, writing
from rayft.report.card import write_card
from rayft.report.console import Console
from rayft.report.logs import captured_output


def export(
    source: str, output_dir: str, merge: bool, torch_dtype: str | None, base_model: str | None, trust_remote_code: bool
) -> None:
    output_dir, asked = write_path(output_dir), Config(model=source, torch_dtype=torch_dtype).torch_dtype
    with captured_output() as log, closing(Console(log.terminal)) as console, writing(output_dir):
        console.phase("exporting")
        trained = find_trained(source, base_model, trust_remote_code)
        if trained.kind == "model" and not trained.record:
            raise InputError(f"{source} is no run, checkpoint or adapter, so there is nothing to export.")
        if storage.children(output_dir):
            raise InputError(f"{output_dir} is not empty. Choose another --output_dir.")
        if os.path.ismount(os.path.realpath(output_dir)):
            raise InputError(f"{output_dir} is a mount point. Give a folder inside it as --output_dir.")
        tokenizer, lm = load_tokenizer(trained.base, trained.chat_template)[0], trained.load("eager")
        is_adapter = isinstance(lm, PeftModel)
        gather: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
        if is_adapter and merge:
            lm, gather = merging(lm)
            if trained.config.quant_bits:
                console.warn("The adapter was trained on 4-bit weights, and is merged into the original ones.")
        elif is_adapter:
            lm.active_peft_config.base_model_name_or_path = storage.as_shipped(trained.config.model)
            # Exporter takes an adapter to be what is trained.
            lm.set_adapter(lm.active_adapter)
        # In a narrower type than that of training, rounding would undo small updates.
        name = asked or trained.config.torch_dtype
        exporter = Exporter(lm, getattr(torch, name) if name else lm.dtype, must_change=False)
        with storage.staged_folder(output_dir) as folder:
            exporter.save(gather, folder, tokenizer, stop_ids=[])
            if trained.record:
                write_card(str(folder), trained.record)
                write_record(str(folder), trained.record)
        kind = "adapter" if exporter.is_adapter else "merged model" if is_adapter else "model"
        step = f" of step {trained.record['result']['step']}" if trained.record else ""
        console.say(f"The {kind}{step} is in {output_dir}")
