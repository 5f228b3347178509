"""`rayft export`: a checkpoint becomes what `model/` would have been at its step."""

from __future__ import annotations

import os
import tempfile
from contextlib import closing
from pathlib import Path

import torch
import yaml
from safetensors import safe_open

from rayft import storage
from rayft.config import Config
from rayft.data.vocabulary import load_tokenizer
from rayft.errors import InputError, first_line
from rayft.launch.output import findable, lasting, with_absolute_paths, writing
from rayft.launch.resume import model_digest, read_checkpoint
from rayft.loop.checkpoint import fetch_file
from rayft.model.export import Exporter
from rayft.model.loading import load_model
from rayft.model.loss import Route
from rayft.report.console import Console
from rayft.report.logs import captured_output


def export(checkpoint: str, output_dir: str, model: str | None, trust_remote_code: bool) -> None:
    """`model` is the base model, if it has moved since the run."""
    checkpoint, output_dir = findable(checkpoint), lasting(output_dir)
    with captured_output() as log, closing(Console(log.terminal)) as console, writing(output_dir):
        index = read_checkpoint(checkpoint)
        if storage.children(output_dir):
            raise InputError(f"{output_dir} is not empty. Choose another --output_dir.")
        if not storage.exists(storage.join(checkpoint, "config.yaml")):
            raise InputError(f"The checkpoint {checkpoint} is damaged: config.yaml is missing.")
        settings = yaml.safe_load(storage.read(storage.join(checkpoint, "config.yaml")))
        # A checkpoint's own settings cannot allow code to run.
        settings |= {"model": model or settings["model"], "chat_template": None, "trust_remote_code": trust_remote_code}
        config = with_absolute_paths(Config(**settings))
        moved = config.model.startswith(("/", ".")) and not os.path.isdir(config.model)
        if moved or model_digest(config.model, config.model_revision) != index.run.identity["model"]:
            raise InputError(f"{config.model} is not the model that this run started from. Give that as --model.")
        console.phase("exporting")
        tokenizer, lm = load_tokenizer(config)[0], load_model(config, Route("eager"), index.run.special_ids)
        tokenizer.chat_template = index.run.chat_template
        names = {parameter: name for name, parameter in lm.named_parameters()}
        with tempfile.TemporaryDirectory(prefix="rayft-") as scratch, storage.staged_folder(output_dir) as folder:
            paths: dict[str, Path] = {}
            for shard in index.shards:
                try:
                    path = fetch_file(checkpoint, *next(iter(shard.files.items())), Path(scratch))
                except (FileNotFoundError, ValueError) as error:
                    raise InputError(f"The checkpoint {checkpoint} is damaged: {first_line(error)}") from None
                paths |= dict.fromkeys(shard.parameters, path)

            def trained(parameter: torch.Tensor) -> torch.Tensor:
                if not parameter.requires_grad:
                    return parameter
                with safe_open(paths[names[parameter]], "pt") as file:
                    return file.get_tensor(names[parameter])

            exporter = Exporter(lm, getattr(torch, str(config.torch_dtype)), writes=True)
            exporter.save(trained, folder, tokenizer, index.run.stop_ids)
        console.say(f"The model of step {index.state.cursor.step} is in {output_dir}")
