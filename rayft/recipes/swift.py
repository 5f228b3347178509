"""The flags and defaults of `swift sft`, which `swift rlhf` has too, from `swift.arguments` and `swift.trainers`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from rayft.config import PER_DEVICE
from rayft.errors import first_line
from rayft.recipes import own, swift_images, swift_objectives, trainer
from rayft.recipes.rules import (
    Draft,
    Rule,
    Settings,
    Tool,
    as_list,
    as_number,
    choice,
    differs,
    is_on,
    no_effect,
    refusal,
    refused,
    table,
    to,
)
from rayft.recipes.trainer import EVALUATING, LAUNCHING, LOADING, OF_REFUSED, READ_ELSEWHERE, SAVING, SPEED

# Without gradient_accumulation_steps, a step has at least this many examples.
_SMALLEST_BATCH = 16
_GROUPS_OF_MODULES = {"all-embedding": "embed_tokens", "all-norm": "norm"}
_LOSS_SCALES: dict[str, Settings] = {
    "default": {},
    "last_round": {"mask_history": True},
    "all": {"train_on_prompt": True},
}


def _datasets(key: str, value: Any, draft: Draft) -> None:
    """An entry is [HF::]owner/name[:subset[/subset ...]][#N], or a path."""
    entries = []
    for text in map(str, as_list(value)):
        text = text.removeprefix("HF::").removeprefix("MS::")
        name, sign, count = text.partition("#")
        repo, colon, subsets = name.partition(":")
        if colon and "://" not in name and not os.path.exists(name):
            entries += [f"{repo}:{subset}{sign}{count}" for subset in subsets.split("/")]
        else:
            entries.append(text)
    draft.set(key, **{key: entries})


def _self_cognition(key: str, value: Any, draft: Draft) -> None:
    """The copy on ModelScope is refused as it is opened, with how to get its files."""
    entries = [str(entry) for entry in as_list(draft.given.get("dataset", []))]
    if any("self-cognition" in entry and not entry.startswith("swift/self-cognition") for entry in entries):
        raise refusal(key, None, "rayft does not fill in {{NAME}} and {{AUTHOR}}. Replace them in the file")
    draft.unused["only ms-swift's self-cognition data has a place for them"].append(key)


def _read_text(key: str, path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise refusal(key, path, first_line(error)) from None


def _system(key: str, value: Any, draft: Draft) -> None:
    text = str(value)
    draft.set(key, system=_read_text(key, text) if text.endswith(".txt") else text.replace("\\n", "\n"))


def _new_special_tokens(key: str, value: Any, draft: Draft) -> None:
    for text in map(str, as_list(value)):
        draft.extend(key, key, _read_text(key, text).split() if text.endswith(".txt") else [text])


def _adapters(key: str, value: Any, draft: Draft) -> None:
    if len(as_list(value)) != 1:
        raise refusal(key, None, trainer.ONE_ADAPTER)
    draft.set(key, adapter=as_list(value)[0])


def _resume(key: str, value: Any, draft: Draft) -> None:
    if not draft.is_on("resume_only_model"):
        trainer.RULES[key].apply(key, value, draft)
    elif "full" in (draft.given.get("tuner_type"), draft.given.get("train_type")):
        raise refusal("resume_only_model", None, "give that checkpoint as --model")
    else:
        draft.set(key, adapter=value)


def _loss_scale(key: str, value: Any, draft: Draft) -> None:
    for part in str(value).split("+"):
        if part == "ignore_empty_think":
            draft.differs(key, "an empty <think> is part of the prompt only under --enable_thinking false")
        elif part in _LOSS_SCALES:
            draft.set(key, **_LOSS_SCALES[part])
        else:
            raise refusal(key, value, "rayft takes weights from the rows, and not from patterns in their text")


def _expanded(value: Any) -> list[Any]:
    return [_GROUPS_OF_MODULES.get(str(name), name) for name in as_list(value)]


def _targets(key: str, value: Any, draft: Draft) -> None:
    if key == "target_modules" and "target_regex" in draft.given:
        draft.unused["target_regex replaces it"].append(key)
        return
    draft.extend(key, "target_modules", _expanded(value))
    if key == "target_parameters":
        draft.fallbacks["adapt_experts"] = "all"
        if not draft.given.keys() & {"target_modules", "target_regex"}:
            draft.extend(key, "target_modules", ["all-linear"])


def _eval_dataset(key: str, value: Any, draft: Draft) -> None:
    """With EvalScope it names a benchmark. Otherwise it is rayft's other name for val_dataset."""
    rule = EVALUATING if draft.is_on("eval_use_evalscope") else own.RULES[key]
    rule.apply(key, value, draft)


def _fsdp(key: str, value: Any, draft: Draft) -> None:
    if is_on(value):
        draft.set(key, strategy="fsdp")


def _finish(settings: Settings, draft: Draft) -> None:
    if trainer.has_new_adapter(settings):
        settings.setdefault("lora_dropout", 0.05)
    settings.setdefault("learning_rate", 1e-5 if settings.get("train_type") == "full" else 1e-4)
    if not any(is_on(draft.given.get(name, True)) for name in ("dataset_shuffle", "train_dataloader_shuffle")):
        settings.setdefault("shuffle", False)
    if settings.get("val_dataset") and settings.pop("split_dataset_ratio", None):
        draft.unused["val_dataset replaces it"].append("split_dataset_ratio")
    if "global_batch_size" not in settings:
        _finish_batch_size(settings)
    trainer.leave_experts_out(settings)
    trainer.finish(settings, draft)
    swift_objectives.finish(settings, draft)
    swift_images.finish(settings, draft)


def _finish_batch_size(settings: Settings) -> None:
    """ms-swift runs one process unless NPROC_PER_NODE says otherwise, and rayft one for each device."""
    per_device = max(1, int(as_number("per_device_train_batch_size", settings["per_device_train_batch_size"])))
    workers = as_number("num_workers", str(settings.get("num_workers", 1)).rpartition(":")[2])
    accumulation = settings.setdefault(
        "gradient_accumulation_steps", math.ceil(_SMALLEST_BATCH / per_device / max(1, workers))
    )
    if "num_workers" not in settings:
        settings["global_batch_size"] = per_device * int(as_number("gradient_accumulation_steps", accumulation))
        for name in PER_DEVICE:
            del settings[name]


_SAME = """model lora_rank lora_alpha lora_dropout use_rslora use_dora quant_bits max_length columns
    split_dataset_ratio packing dataset_num_proc enable_thinking router_aux_loss_coef strict"""

RULES = (
    trainer.RULES
    | swift_objectives.RULES
    | swift_images.RULES
    | {name: to(name) for name in _SAME.split()}
    | table(
        ("tuner_type train_type sft_type", trainer.TRAIN_TYPE),
        ("adapters", Rule(_adapters, "adapter")),
        ("resume_from_checkpoint", Rule(_resume)),
        ("target_modules target_regex target_parameters", Rule(_targets, "target_modules")),
        ("modules_to_save", to("modules_to_save", _expanded)),
        ("lorap_lr_ratio", to("loraplus_lr_ratio")),
        ("torch_dtype", own.RULES["torch_dtype"]),
        ("dataset", Rule(_datasets, "dataset")),
        ("val_dataset", Rule(_datasets, "val_dataset")),
        ("eval_dataset", Rule(_eval_dataset)),
        ("model_name model_author", Rule(_self_cognition)),
        ("system", Rule(_system, "system")),
        (
            "truncation_strategy",
            choice(
                "truncation_strategy",
                "only documents are split",
                **{name: {"truncation_strategy": name} for name in ("delete", "left", "right")},
            ),
        ),
        ("loss_scale", Rule(_loss_scale)),
        ("new_special_tokens", Rule(_new_special_tokens, "new_special_tokens")),
        ("rope_scaling", to("rope_scaling")),
        ("optimizer", choice("optim", trainer.NO_SUCH_OPTIMIZER, muon={"optim": "muon"}, default={}, lorap={})),
        ("fsdp", Rule(_fsdp, "strategy")),
        ("early_stop_interval", to("early_stopping_patience")),
        ("resume_only_model dataset_shuffle train_dataloader_shuffle", READ_ELSEWHERE),
        ("template template_backend agent_template", differs(trainer.OWN_TEMPLATE, unless=("jinja",))),
        (
            "response_prefix add_non_thinking_prefix preserve_thinking disable_ignore_empty_think",
            differs("the chat template and --enable_thinking decide how an answer begins", unless=()),
        ),
        ("max_model_len", differs("rope_scaling stretches the context to max_length, or by its factor")),
        ("packing_length packing_strategy", differs("a step is filled to global_batch_size x max_length tokens")),
        ("max_epochs", differs("max_steps or num_train_epochs alone ends a run")),
        ("bnb_4bit_use_double_quant", differs(trainer.ONLY_NF4, unless=("true",))),
        ("bnb_4bit_quant_type", refused(trainer.ONLY_NF4, unless=("nf4",))),
        ("quant_method", refused(trainer.ONLY_NF4, unless=("bnb",))),
        ("task_type", refused(trainer.ONLY_CAUSAL, unless=("causal_lm",))),
        ("enable_dft_loss", refused(trainer.NO_SUCH_LOSS)),
        ("use_chat_template", refused("give the rows as raw text, which is read without a template", unless=("true",))),
        ("init_weights", refused(trainer.PLAIN_INITIALIZATION, unless=("true",))),
        ("init_strategy", trainer.FROM_SCRATCH),
        ("lora_bias", refused("a new adapter trains no bias")),
        ("use_galore", refused(trainer.NO_SUCH_OPTIMIZER)),
        ("lisa_activated_layers", refused(trainer.NO_FREEZING)),
        ("freeze_parameters* trainable_parameters*", refused(trainer.NO_FREEZING)),
        ("external_plugins custom_register_path callbacks", trainer.NO_CODE),
        ("custom_dataset_info", refused("give the files as --dataset, and their columns as --columns")),
        (
            "cached_dataset cached_val_dataset",
            refused("give the raw data as --dataset, or the output of `rayft prepare`"),
        ),
        ("interleave_prob", refused("give --dataset_weights, under which an epoch keeps its number of rows")),
        ("deepspeed_autotp_size sequence_parallel_size", trainer.MODEL_PARALLEL),
        ("use_hf", no_effect("models and data sets always come from the Hugging Face hub")),
        ("model_type local_repo_path check_model", trainer.FROM_THE_FILES),
        (
            "galore_* lisa_* lora_ga_* fourier_* boft_* vera_* adapter_* adalora_* llamapro_* reft_* hqq_axis",
            OF_REFUSED,
        ),
        ("num_labels problem_type mrl_dims stopping_strategy", OF_REFUSED),
        (
            "attn_impl experts_impl tuner_backend use_swift_lora use_logits_to_keep lora_dtype enable_npu_model_patch",
            SPEED,
        ),
        ("bnb_4bit_compute_dtype bnb_4bit_quant_storage is_binary_loss_scale", SPEED),
        ("padding_free padding_side", no_effect("nothing is padded")),
        ("load_from_cache_file lazy_tokenize streaming shuffle_buffer_size download_mode packing_num_proc", LOADING),
        ("val_dataset_shuffle disable_auto_column_mapping", LOADING),
        ("device_map max_memory zero_hpz_partition_size use_ray ray_exp_name device_groups", LAUNCHING),
        (
            "eval_use_evalscope eval_dataset_args eval_limit eval_generation_config extra_eval_args eval_metric",
            EVALUATING,
        ),
        ("max_new_tokens", to("max_new_tokens")),
        ("acc_strategy enable_channel_loss ds3_gather_for_generation", EVALUATING),
        ("add_version create_checkpoint_symlink safe_serialization max_shard_size use_flash_ckpt load_args", SAVING),
    )
)

SWIFT = Tool(
    title="ms-swift",
    rules=RULES,
    model_key="model",
    defaults={
        "train_type": "lora",
        "num_train_epochs": 3.0,
        "per_device_train_batch_size": 1,
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "warmup_ratio": 0.0,
    },
    objective_of=swift_objectives.objective_of,
    objective_key="rlhf_type",
    objective_defaults=swift_objectives.DEFAULTS,
    finish=_finish,
)
