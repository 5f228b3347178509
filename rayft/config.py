"""The settings: one flat set of names, each a YAML key, a flag and a field of `Config`."""

from __future__ import annotations

import difflib
import json
import os
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from rayft.errors import InputError
from rayft.switching import ALIASES, TRANSLATED, WITHOUT_EFFECT

PER_DEVICE = ("per_device_train_batch_size", "gradient_accumulation_steps")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "auto": None}


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike) else value


Location = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Locations = Annotated[list[Location], BeforeValidator(_as_list)]
Count = Annotated[int, Field(ge=1)]


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Config(BaseModel):
    """The settings of a run. A setting left at `None` is chosen at launch; the run's config.yaml has the choice."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: Location = Field(description="Hugging Face model id, or a folder")
    model_revision: Location | None = _setting(None, "branch, tag or commit of a model on the hub")
    dataset: Locations = _setting([], "training data: files, folders, patterns or hub ids; NAME#N takes N rows")
    val_dataset: Locations = _setting([], "validation data")
    split_dataset_ratio: float = _setting(0.0, "share of the rows to hold out for validation", ge=0, lt=1)
    output_dir: Location = _setting("output", "where the model and the records go")
    overwrite_output_dir: bool = _setting(False, "replace an earlier run in output_dir")
    trust_remote_code: bool = _setting(False, "run the Python code that comes with the model")
    train_type: Literal["lora", "full"] = _setting("lora", "train an adapter, or every weight")
    lora_rank: Count = _setting(8, "rank of the adapter")
    lora_alpha: Count = _setting(32, "the adapter is scaled by lora_alpha / lora_rank")
    lora_dropout: float = _setting(0.0, "dropout on the adapter's input", ge=0, lt=1)
    target_modules: Locations = _setting(["all-linear"], "names of the layers to adapt", min_length=1)
    train_special_tokens: bool = _setting(False, "with lora, also train the embeddings of the chat's special tokens")
    quant_bits: int | None = _setting(None, "4 keeps the frozen weights in four bits (QLoRA)", ge=4, le=4)

    max_length: int | None = _setting(None, "most tokens in an example (default: covers a sample of the data)", ge=2)
    truncation_strategy: Literal["delete", "left", "right"] = _setting(
        "delete", "reject a longer example, or cut tokens from its left or right"
    )
    shuffle: bool = _setting(True, "shuffle the rows in every epoch")
    seed: int = _setting(42, "fixes the order of the rows, the split and the adapter's start", ge=0, lt=2**32)
    columns: dict[str, str] = _setting({}, 'renames columns, as in {"dialogue": "prompt", "summary": "response"}')
    system: str | None = _setting(None, "system prompt for the rows that have none")
    chat_template: Location | None = _setting(None, "Jinja file to use instead of the model's chat template")
    max_rejected_ratio: float = _setting(0.2, "stop if a larger share of the rows is rejected", ge=0, le=1)
    strict: bool = _setting(False, "stop at the first rejected row")
    dataset_num_proc: Count | None = _setting(None, "tokenizer actors (default: a pool that grows as needed)")

    global_batch_size: Count | None = _setting(None, "examples in a step, over all workers (default: 32)")
    per_device_train_batch_size: Count | None = _setting(None, "sets the step's size, times the next and the workers")
    gradient_accumulation_steps: Count | None = _setting(None, "sets the step's size, with the one above")
    packing: bool = _setting(False, "fill each step to global_batch_size x max_length tokens")
    micro_batch_tokens: Count | None = _setting(None, "tokens in one forward pass; bounds memory, not the result")
    share_prefixes: bool = _setting(True, "compute the tokens that examples begin with alike only once, where exact")

    learning_rate: float | None = _setting(None, "peak rate (default: 1e-4 for lora, 1e-5 for full)", gt=0)
    weight_decay: float = _setting(0.0, "AdamW's decay, on matrices only", ge=0)
    max_grad_norm: float = _setting(1.0, "clip gradients to this norm; 0 turns clipping off", ge=0)
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = _setting(
        "cosine", "shape of the learning rate"
    )
    warmup_ratio: float = _setting(0.03, "share of the run spent warming up", ge=0, lt=1)
    warmup_steps: int = _setting(0, "steps of warm-up; if above 0, replaces warmup_ratio", ge=0)
    num_train_epochs: float = _setting(1.0, "passes over the data; may be fractional", gt=0)
    max_steps: Count | None = _setting(None, "run exactly this many steps; replaces num_train_epochs")

    num_workers: int | str | None = _setting(
        None, "workers, or MIN:MAX to be elastic (default: one per device; 1 on CPU)"
    )
    accelerator: Location | None = _setting(None, "device to plan for and to run on (default: the cluster's)")
    strategy: Literal["auto", "ddp", "zero1", "zero2", "zero3", "fsdp"] = _setting("auto", "how workers share the work")
    fsdp_shard_size: Count | None = _setting(
        None, "workers that share one copy of the model under fsdp (default: a node's or all, whichever is faster)"
    )
    offload: bool | None = _setting(None, "keep what is sharded in host memory (default: if nothing else fits)")
    torch_dtype: Literal["float32", "bfloat16", "float16"] | None = _setting(
        None, "precision of the computation (default: the device's best; float32 on CPU)"
    )
    gradient_checkpointing: bool | None = _setting(None, "recompute activations to save memory (default: if needed)")
    compile: bool | None = _setting(None, "auto | true | false: compile each layer (default: auto, where it pays)")
    sequence_parallel_size: Count | None = _setting(None, "workers that split each micro-batch (default: if needed)")
    address: Location | None = _setting(None, "Ray cluster to join, or `local` for a private one")
    wait_minutes: float = _setting(30.0, "give up if the cluster has no room for the run after this long", gt=0)

    logging_steps: Count | None = _setting(None, "steps between lines off a terminal (default: a line in 10 seconds)")
    eval_steps: Count | None = _setting(None, "steps between evaluations (default: after each epoch)")
    save_steps: Count | None = _setting(None, "steps between checkpoints")
    save_minutes: float = _setting(15.0, "most minutes between checkpoints", gt=0)
    save_total_limit: Count | None = _setting(None, "checkpoints to keep (default: all of save_steps, or else 2)")
    save_only_model: bool = _setting(False, "keep optimizer state only in the newest checkpoint, until the run ends")
    resume_from_checkpoint: Location | None = _setting(None, "checkpoint to go on from (default: the run's newest)")
    max_failures: int = _setting(3, "restarts after a worker, a tokenizer or a node has died", ge=0)
    stall_minutes: float = _setting(30.0, "a step that takes longer counts as a failure", gt=0)
    eval_on_start: bool = _setting(False, "also evaluate before the first step")
    load_best_model_at_end: bool = _setting(False, "keep the checkpoint of the lowest validation loss, as the result")
    early_stopping_patience: Count | None = _setting(None, "stop after this many evaluations without a lower loss")
    report_to: list[Literal["tensorboard", "wandb", "mlflow"]] = _setting([], "trackers that get the metrics")

    def __init__(self, /, **settings: Any) -> None:
        settings = {name.replace("-", "_"): value for name, value in settings.items()}
        for name in settings:
            check_name(name)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError("\n".join(map(_describe, error.errors()))) from None

    @field_validator("torch_dtype", mode="before")
    @classmethod
    def _short_dtype_names(cls, value: Any) -> Any:
        return _DTYPE_ALIASES.get(value, value) if isinstance(value, str) else value

    @field_validator("compile", mode="before")
    @classmethod
    def _auto_is_unset(cls, value: Any) -> Any:
        return None if str(value).lower() == "auto" else value

    @field_validator("num_workers", mode="before")
    @classmethod
    def _number_or_range(cls, value: Any) -> Any:
        if value is None:
            return None
        found = re.fullmatch(r"([1-9][0-9]*)(?::([1-9][0-9]*))?", str(value).strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError("must be a number above 0, or a range such as 2:8")
        return int(found[1]) if found[2] in (None, found[1]) else found[0]

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _true_is_the_newest(cls, value: Any) -> Any:
        return None if str(value).lower() == "true" else value

    @field_validator("max_steps", mode="before")
    @classmethod
    def _minus_one_is_unset(cls, value: Any) -> Any:
        return None if value in (-1, "-1") else value

    @field_validator("report_to", mode="before")
    @classmethod
    def _none_is_no_tracker(cls, value: Any) -> Any:
        value = _as_list(value)
        return [name for name in value if name != "none"] if isinstance(value, list) else value

    @field_validator("columns", mode="before")
    @classmethod
    def _columns_from_json(cls, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError("""must be JSON, as in '{"dialogue": "prompt", "summary": "response"}'""") from None

    @model_validator(mode="after")
    def _consistent(self) -> Config:
        if self.val_dataset and self.split_dataset_ratio:
            raise ValueError("val_dataset and split_dataset_ratio both give validation data: keep one.")
        if self.num_workers and any(count % (self.sequence_parallel_size or 1) for count in self.worker_range()):
            size = self.sequence_parallel_size
            raise ValueError(f"num_workers, {self.num_workers}, must be a multiple of sequence_parallel_size, {size}.")
        for location in [
            self.model,
            self.output_dir,
            self.resume_from_checkpoint or "",
            *self.dataset,
            *self.val_dataset,
        ]:
            # Locations are printed and saved, so they must not hold secrets.
            if re.match(r"\w+://[^/?]*:.*@", location):
                raise ValueError("A URI holds credentials. Remove them, and put them in the environment instead.")
        return self

    def worker_range(self, default: int = 1) -> tuple[int, int]:
        fewest, _, most = str(self.num_workers or default).partition(":")
        return int(fewest), int(most or fewest)

    @property
    def validates(self) -> bool:
        return bool(self.val_dataset or self.split_dataset_ratio)


def check_name(name: str) -> None:
    """Refuses a name that is no setting, with the nearest one that is."""
    if name in Config.model_fields:
        return
    if ours := (ALIASES | TRANSLATED).get(name):
        raise InputError(f"Outside the command line and recipes, give {ours} in place of {name}.")
    if name in WITHOUT_EFFECT:
        raise InputError(f"Leave {name} out: {WITHOUT_EFFECT[name]}.")
    nearest = difflib.get_close_matches(name, Config.model_fields, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else "`rayft train --help` lists the settings."
    raise InputError(f"Unknown setting {name!r}. {hint}")


def _describe(error: Any) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    name = error["loc"][0]
    if error["type"] == "missing":
        return f"{name} is required: give --{name}, or `{name}:` in a recipe."
    return f"{name}: {message} (got {error['input']!r})."
