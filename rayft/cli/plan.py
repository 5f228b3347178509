"""`rayft plan`: what would run, and why. It needs a model's config.json, and no hardware."""

from __future__ import annotations

import json
from contextlib import closing, nullcontext
from dataclasses import asdict, replace

from rayft.cluster.connection import connect, find_head
from rayft.cluster.hardware import hardware_of
from rayft.config import Config
from rayft.data.startup import SHORTEST_DEFAULT, longest_allowed, open_data
from rayft.data.tokenizer_loading import load_model_config
from rayft.errors import InputError, first_line
from rayft.model.outline import check_model
from rayft.paths import with_absolute_paths
from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.run import preflight


def plan(config: Config, as_json: bool) -> None:
    config = with_absolute_paths(config)
    with captured_output() as log, closing(Console(log.errors if as_json else log.terminal)) as console:
        model_config = load_model_config(config)
        warnings: list[str] = []
        max_length, special_ids = longest_allowed(config, model_config.get_text_config(), warnings), []
        if config.max_length is None:
            max_length = min(max_length, SHORTEST_DEFAULT)
        size = None
        remarks: list[str] = []
        if config.dataset:
            try:
                data = open_data(config)
                max_length, special_ids = data.rules.max_length, data.special_ids
                size = data.size()
            except InputError as error:
                remark = f"The plan is for a max_length of {max_length:,}, without the data: {first_line(error)}"
                # Otherwise, only the estimate of the time needs the data.
                (warnings if config.max_length is None or config.train_special_tokens else remarks).append(remark)
        outline = check_model(config, model_config, max_length, special_ids)
        with nullcontext() if find_head(config.address) == "local" else connect(config.address) as cluster:
            hardware = hardware_of(cluster, config.accelerator)
        chosen = preflight.plan_for(config, outline, hardware, size)
        chosen = replace(chosen, reasons=chosen.reasons + remarks, warnings=warnings + chosen.warnings)
        if as_json:
            print(json.dumps(asdict(chosen), indent=2), file=log.terminal)
        else:
            console.explain_plan(chosen)
