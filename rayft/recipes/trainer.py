"""The keys of transformers' `TrainingArguments`, which all four tools take."""

from __future__ import annotations

from typing import Any

from rayft.config.aliases import OPTIMIZER_ALIASES
from rayft.config.kinds import MOST_WORKERS
from rayft.config.metrics import BUILT_IN, FROM_THE_OBJECTIVE, parse_best_metric
from rayft.errors import InputError
from rayft.recipes import own
from rayft.recipes.rules import (
    Draft,
    Rule,
    Settings,
    as_list,
    as_mapping,
    as_number,
    choice,
    differs,
    is_on,
    is_true,
    no_effect,
    refusal,
    refused,
    table,
    to,
)

SPEED = no_effect("rayft chooses its own kernels and buffers")
LOADING = no_effect("the tokenizer actors stream the data, and nothing is cached")
LAUNCHING = no_effect("Ray starts and connects the workers")
LOGGING = no_effect("every step is in metrics.jsonl and report.html")
SAVING = no_effect("checkpoints follow save_steps and save_minutes, and results are safetensors")
EVALUATING = no_effect("validation gives loss, token accuracy and --metrics, every eval_steps or every epoch")
SECRET = no_effect("tokens come from the environment, such as HF_TOKEN")
OTHER_TRACKER = no_effect("the trackers are tensorboard, wandb and mlflow, set up by their own variables")
OF_REFUSED = no_effect("the method that they tune is off or refused")
FROM_THE_FILES = no_effect("classes and formats are found from the model's files")
NO_CODE = refused("rayft runs no code from a recipe")
FROM_SCRATCH = refused("rayft starts from a model's weights")
PLAIN_INITIALIZATION = "a new adapter has PEFT's plain initialization"
ONE_ADAPTER = "rayft continues one adapter. Merge the others first, with `rayft export --merge`"
ONLY_NF4 = "4-bit weights are bitsandbytes' NF4, with double quantization"
NO_SUCH_OPTIMIZER = "the optimizers are adamw, adamw_8bit, adafactor and muon"
NO_SUCH_LOSS = "the loss is plain cross-entropy"
NO_FREEZING = "rayft trains an adapter or every weight, and freezes none by name"
ONLY_LORA = "rayft trains lora or full"
ONLY_CAUSAL = "rayft trains a causal language model"
OWN_TEMPLATE = "the model's own chat template is used, or --chat_template FILE"
TRAIN_TYPE = choice("train_type", ONLY_LORA, lora={"train_type": "lora"}, full={"train_type": "full"})

DEFAULTS: Settings = {
    "learning_rate": 5e-5,
    "num_train_epochs": 3.0,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "lr_scheduler_type": "linear",
    "warmup_ratio": 0.0,
}
_TRACKERS = ("tensorboard", "wandb", "mlflow")
_SCHEDULES = {"cosine_with_min_lr": "cosine", "cosine_warmup_with_min_lr": "cosine"}


def _optimizer(key: str, value: Any, draft: Draft) -> None:
    name = OPTIMIZER_ALIASES.get(str(value), value)
    if name == "adamw_torch_4bit":
        draft.differs(key, "AdamW's state is kept in 8 bits, and not in 4")
        name = "adamw_8bit"
    if name not in ("adamw", "adamw_8bit", "adafactor", "muon"):
        raise refusal(key, value, NO_SUCH_OPTIMIZER)
    draft.set(key, optim=name)


def _report_to(key: str, value: Any, draft: Draft) -> None:
    names = [str(name) for name in as_list(value) if is_on(name)]
    draft.extend(key, "report_to", [name for name in names if name in _TRACKERS])
    for name in names:
        if name not in _TRACKERS:
            OTHER_TRACKER.apply(f"{key} {name}", name, draft)


def _interval(key: str, value: Any, draft: Draft) -> None:
    """A number below 1 is a fraction of the run, whose steps are known beforehand only from max_steps."""
    number = as_number(key, value)
    max_steps = as_number("max_steps", draft.given.get("max_steps", 0))
    strategy = draft.beside.get(key.replace("_steps", "_strategy"), "steps")
    if strategy != "steps" or number <= 0:
        draft.unused["the recipe's strategy does not count steps"].append(key)
    elif number >= 1:
        draft.set(key, **{key: value})
    elif max_steps > 0:
        draft.set(key, **{key: max(1, round(number * max_steps))})
    else:
        draft.differs(key, "rayft does not count the steps beforehand, so its default is used")


def _precision(key: str, value: Any, draft: Draft) -> None:
    if str(value).lower() == "auto":
        draft.unused["the device's best precision is the default"].append(key)
    elif value == "full" or is_true(key, value):
        if key == "bf16" or not is_on(draft.beside.get("bf16")):
            draft.set(key, torch_dtype="bfloat16" if key == "bf16" else "float16")
    elif key == "bf16" and not draft.is_on("fp16"):
        draft.fallbacks["torch_dtype"] = "float32"


def _fsdp(key: str, value: Any, draft: Draft) -> None:
    """The options of FSDP, in a text, a list or a mapping. Only offloading matters here."""
    if not is_on(value):
        return
    names_a_file = key == "fsdp_config" and isinstance(value, str) and not value.startswith("{")
    if names_a_file:
        if not draft.is_on("fsdp"):
            own.RULES[key].apply(key, value, draft)
        return
    draft.set(key, strategy="fsdp")
    if key == "fsdp_config":
        options = as_mapping(key, value)
        offloads = is_on(options.get("offload_params", options.get("fsdp_offload_params")))
    else:
        offloads = "offload" in " ".join(map(str, as_list(value))).split()
    if offloads:
        draft.set(key, offload=True)


def _deepspeed(key: str, value: Any, draft: Draft) -> None:
    if is_on(value):
        own.RULES[key].apply(key, value, draft)


def _resume(key: str, value: Any, draft: Draft) -> None:
    if is_on(value):
        draft.set(key, resume_from_checkpoint=value)


def _best_metric(key: str, value: Any, draft: Draft) -> None:
    """Also for greater_is_better, which is about that metric and no other."""
    picks_best = any(map(draft.is_on, ("load_best_model_at_end", "early_stopping_patience", "early_stop_interval")))
    metric = parse_best_metric(draft.given.get("metric_for_best_model", "loss"))
    if "metrics" in draft.given or metric in (*FROM_THE_OBJECTIVE, *BUILT_IN):
        draft.set(key, **{key: value})
    elif picks_best and key == "metric_for_best_model":
        raise refusal(key, value, "the best checkpoint is picked by loss, token_accuracy or one of --metrics")
    else:
        EVALUATING.apply(key, value, draft)


def _schedule_options(key: str, value: Any, draft: Draft) -> None:
    options = as_mapping(key, value)
    for name in ("min_lr_rate", "min_lr_ratio"):
        if name in options:
            draft.set(key, min_lr_ratio=options.pop(name))
    if "decay_type" in options:
        draft.set(key, decay_type=options.pop("decay_type"))
    # `finish` takes these, since they depend on other settings.
    others = options.keys() - {"min_lr", "num_decay_steps", "num_stable_steps"}
    if others:
        raise refusal(key, None, f"rayft's schedules have no {', '.join(sorted(others))}")


def _held_out(key: str, value: Any, draft: Draft) -> None:
    if as_number(key, value) >= 1:
        raise refusal(key, value, "rayft holds out a fraction of the rows. Give --split_dataset_ratio")
    draft.set(key, split_dataset_ratio=value)


def _group_size(key: str, value: Any) -> int:
    size = as_number(key, value)
    if not 1 <= size <= MOST_WORKERS or size % 1:
        raise InputError(f"{key} takes a whole number from 1 to {MOST_WORKERS:,} (got {value!r}).")
    return int(size)


def _model_parallel(key: str, value: Any, draft: Draft) -> None:
    """Workers that share their examples in any way become a sequence-parallel group, so a step keeps its size."""
    size = _group_size(key, value)
    so_far = _group_size("sequence_parallel_size", draft.settings.get("sequence_parallel_size", 1))
    draft.settings["sequence_parallel_size"] = so_far * size
    draft.given_as["sequence_parallel_size"] = key
    if size > 1 and not key.startswith(("context", "sequence")):
        draft.notes.append(f"{key} becomes sequence parallelism, so a step has as many examples as before.")


MODEL_PARALLEL = Rule(_model_parallel, "sequence_parallel_size")
FP8 = differs("rayft computes in 16 or 32 bits, and not in 8")
HELD_OUT = Rule(_held_out, "split_dataset_ratio")
# For a key that the rule of another one reads.
READ_ELSEWHERE = Rule(lambda key, value, draft: None)


def finish(settings: Settings, draft: Draft) -> None:
    _finish_schedule(settings, draft)
    strategy = str(settings.get("strategy"))
    if settings.get("optim", "adamw") != "adamw" and strategy.startswith("zero") and "strategy" not in draft.given:
        settings["strategy"] = "fsdp"
        draft.notes.append(f"fsdp takes the place of {strategy}, under which {settings['optim']} does not work.")
    if settings.get("quant_bits") and "offload" not in draft.given and settings.pop("offload", None):
        draft.notes.append("Nothing is offloaded, since quantized weights stay on the device.")
    has_validation = settings.get("val_dataset") or is_on(settings.get("split_dataset_ratio"))
    if not has_validation and settings.pop("eval_steps", None):
        draft.unused["there is no validation data"].append("eval_steps")


def has_new_adapter(settings: Settings) -> bool:
    return settings.get("train_type") == "lora" and "adapter" not in settings


def adapts_all_linear(settings: Settings) -> bool:
    return "all-linear" in as_list(settings.get("target_modules", "all-linear"))


def leave_experts_out(settings: Settings) -> None:
    """For a tool that takes all-linear to mean the `nn.Linear` layers. Routed experts are bare weights."""
    if has_new_adapter(settings) and adapts_all_linear(settings):
        settings.setdefault("adapt_experts", "none")


def _finish_schedule(settings: Settings, draft: Draft) -> None:
    options = as_mapping("lr_scheduler_kwargs", draft.given.get("lr_scheduler_kwargs") or {})
    if "min_lr" in options and "min_lr_ratio" not in settings:
        peak = as_number("learning_rate", settings.get("learning_rate"))
        settings["min_lr_ratio"] = as_number("min_lr", options["min_lr"]) / peak if peak > 0 else 0
    if "decay_ratio" in settings or not options.keys() & {"num_decay_steps", "num_stable_steps"}:
        return
    max_steps = as_number("max_steps", settings.get("max_steps") or 0)
    if max_steps <= 0 or "num_decay_steps" not in options:
        raise InputError(
            "lr_scheduler_kwargs is refused: rayft counts the decay as a fraction of the run. "
            "Give --decay_ratio, or max_steps and num_decay_steps."
        )
    settings["decay_ratio"] = as_number("num_decay_steps", options["num_decay_steps"]) / max_steps
    if "num_stable_steps" in options:
        draft.differs("num_stable_steps", "the decay ends with the run's last step")


_SAME = """output_dir overwrite_output_dir per_device_train_batch_size gradient_accumulation_steps num_train_epochs
    max_steps learning_rate warmup_ratio weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed run_name
    gradient_checkpointing neftune_noise_alpha eval_on_start save_only_model save_total_limit load_best_model_at_end
    push_to_hub hub_model_id hub_private_repo trust_remote_code model_revision"""

RULES = {name: to(name) for name in _SAME.split()} | table(
    ("optim", Rule(_optimizer, "optim")),
    ("lr_scheduler_type", to("lr_scheduler_type", lambda name: _SCHEDULES.get(str(name), name))),
    ("lr_scheduler_kwargs", Rule(_schedule_options)),
    ("warmup_steps", own.RULES["warmup_steps"]),
    ("bf16 fp16", Rule(_precision, "torch_dtype")),
    ("fsdp fsdp_config", Rule(_fsdp, "strategy")),
    ("deepspeed", Rule(_deepspeed, "strategy")),
    ("torch_compile", to("compile")),
    ("activation_checkpointing", to("gradient_checkpointing")),
    ("report_to", Rule(_report_to, "report_to")),
    ("logging_steps eval_steps save_steps", Rule(_interval)),
    ("resume_from_checkpoint", Rule(_resume, "resume_from_checkpoint")),
    ("metric_for_best_model", Rule(_best_metric, "metric_for_best_model")),
    ("greater_is_better", Rule(_best_metric, "greater_is_better")),
    ("use_cpu", choice("accelerator", "it takes true or false", true={"accelerator": "cpu"}, false={})),
    ("data_seed", differs("seed orders the rows, in rayft's own way")),
    ("dataloader_drop_last", differs("an epoch's last rows make a smaller step, and none is dropped")),
    ("group_by_length", differs("rows are in random order, since nothing is padded")),
    (
        "train_sampling_strategy",
        choice(
            "shuffle", "rows are in random order, or in that of the files", random={}, sequential={"shuffle": False}
        ),
    ),
    ("average_tokens_across_devices", differs("the loss is the mean over all label tokens of a step", ("true",))),
    ("do_train", refused("`rayft train` trains, and `rayft eval` evaluates", unless=("true",))),
    ("label_smoothing_factor", refused(NO_SUCH_LOSS)),
    ("optim_args optim_target_modules", refused("rayft's optimizers take no further arguments")),
    ("auto_find_batch_size", no_effect("micro-batches are sized to fit, and never change the step")),
    ("hub_revision", refused("the result is pushed to the main branch", unless=("main",))),
    ("hub_token", SECRET),
    ("hub_strategy hub_always_push", no_effect("the result is pushed once, at the end")),
    ("project trackio_* swanlab_* use_swanlab", OTHER_TRACKER),
    ("tf32 use_liger_kernel liger_kernel_config use_cache torch_compile_* torch_empty_cache_steps", SPEED),
    ("gradient_checkpointing_kwargs activation_checkpointing_kwargs full_determinism", SPEED),
    ("dataloader_* remove_unused_columns label_names length_column_name ignore_data_skip", LOADING),
    ("ddp_* local_rank accelerator_config parallelism_config fsdp_*", LAUNCHING),
    ("logging_* log_* disable_tqdm include_* skip_memory_metrics debug", LOGGING),
    ("save_strategy save_on_each_node save_safetensors enable_jit_checkpoint restore_callback_*", SAVING),
    ("eval_strategy evaluation_strategy eval_delay eval_accumulation_steps eval_do_concat_batches", EVALUATING),
    ("eval_use_gather_object per_device_eval_batch_size prediction_loss_only batch_eval_metrics", EVALUATING),
    (
        "do_eval do_predict predict_with_generate generation_* bf16_full_eval fp16_full_eval",
        EVALUATING,
    ),
)
