"""The keys and defaults of `trl sft`, from TRL's `SFTConfig`, `ModelConfig` and `ScriptArguments`."""

from __future__ import annotations

from typing import Any

from rayft.errors import InputError
from rayft.recipes import images, trainer, trl_objectives
from rayft.recipes.datasets import entries_of, name_column
from rayft.recipes.files import read_recipe
from rayft.recipes.first_rows import read_first_rows
from rayft.recipes.objectives import WITH_REFERENCE
from rayft.recipes.rules import (
    Draft,
    Rule,
    Settings,
    Tool,
    adds_to,
    as_list,
    as_mapping,
    choice,
    differs,
    is_on,
    no_effect,
    refusal,
    refused,
    switch,
    table,
    to,
)
from rayft.recipes.trainer import LOADING, READ_ELSEWHERE, SPEED

_LORA_DEFAULTS = {"lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": ["peft-default"]}
# The presets of accelerate_config.
_STRATEGIES = {
    "zero1": "zero1",
    "zero2": "zero2",
    "zero3": "zero3",
    "fsdp1": "fsdp",
    "fsdp2": "fsdp",
    "multi_gpu": "ddp",
    "single_gpu": "ddp",
}


def _evaluates(draft: Draft) -> bool:
    return draft.is_on("eval_strategy")


def _dataset_name(key: str, value: Any, draft: Draft) -> None:
    if draft.is_on("datasets"):
        draft.unused["datasets replaces it"].append(key)
        return
    _prefer_text(draft)
    subset = draft.given.get("dataset_config")
    try:
        draft.set(key, dataset=entries_of(value, subset, draft.given.get("dataset_train_split")))
        if _evaluates(draft) and not draft.given.keys() & {"val_dataset", "split_dataset_ratio"}:
            validation = entries_of(value, subset, draft.given.get("dataset_test_split", "test"))
            if validation == draft.settings["dataset"]:
                raise InputError("eval_strategy asks for a second split, and it has one. Give --val_dataset")
            draft.fallbacks["val_dataset"] = validation
    except InputError as error:
        raise refusal(key, value, str(error)) from None


def _datasets(key: str, value: Any, draft: Draft) -> None:
    _prefer_text(draft)
    for item in as_list(value):
        entry = as_mapping(key, item)
        path = entry.pop("path", None)
        arguments = [entry.pop(name, None) for name in ("name", "split", "data_files", "data_dir")]
        if entry.pop("columns", None):
            draft.differs(f"{key}: columns", "all columns stay. --columns can set one to ignore")
        try:
            if entry:
                raise InputError(f"rayft has nothing for its {', '.join(entry)}. NAME#N takes N random rows")
            draft.extend(key, "dataset", entries_of(path, *arguments))
        except InputError as error:
            raise refusal(f"{key}:", path, str(error)) from None


def _text_field(key: str, value: Any, draft: Draft) -> None:
    name_column(draft, value, "text")


def _prefer_text(draft: Draft) -> None:
    """TRL knows no Alpaca columns, so beside them it reads the text."""
    if draft.objective != "sft" or "dataset_text_field" in draft.given or draft.is_on("assistant_only_loss"):
        return
    columns = as_mapping("columns", draft.given.get("columns") or {})
    if "text" not in columns and all(purpose == "ignore" for purpose in columns.values()):
        name_column(draft, "text", "text")


def _accelerate_config(key: str, value: Any, draft: Draft) -> None:
    if str(value) in _STRATEGIES:
        draft.fallbacks["strategy"] = _STRATEGIES[value]
        return
    content = read_recipe(str(value))
    kind = str(content.get("distributed_type")).upper()
    stage = as_mapping(key, content.get("deepspeed_config") or {}).get("zero_stage")
    if kind == "FSDP":
        draft.fallbacks["strategy"] = "fsdp"
    elif is_on(stage):
        draft.fallbacks["strategy"] = f"zero{stage}"
    if content.get("num_processes"):
        draft.fallbacks["num_workers"] = content["num_processes"]
    draft.notes.append(f"Of {value}, only the kind of sharding and num_processes are used.")


def _template_file(key: str, value: Any, draft: Draft) -> None:
    if not str(value).endswith((".jinja", ".j2")):
        raise refusal(
            key, value, "save that tokenizer's template in a .jinja file, and give its tokens as --new_special_tokens"
        )
    draft.set(key, chat_template=value)


def _finish(settings: Settings, draft: Draft) -> None:
    if settings.get("train_type") == "full":
        # Without use_peft, TRL does not read them.
        unread = [name for name in (*_LORA_DEFAULTS, "modules_to_save", "use_rslora", "use_dora") if name in settings]
        for name in unread:
            del settings[name]
            draft.unused["use_peft is off"].append(name)
    elif "adapter" not in settings:
        for name, value in _LORA_DEFAULTS.items():
            settings.setdefault(name, value)
    if "max_length" in draft.empty_keys and "max_length" not in draft.given:
        del settings["max_length"]
    if draft.objective == "sft":
        _finish_supervised(settings, draft)
    elif draft.objective in WITH_REFERENCE:
        draft.notes.append("For a mixture of experts, TRL adds the routers' loss, and rayft does not.")
    trainer.finish(settings, draft)
    trl_objectives.finish(settings, draft)
    _finish_images(settings, draft)


def _finish_images(settings: Settings, draft: Draft) -> None:
    """TRL has no key for images. It looks at the data, and freezes no part of the model."""
    rows = read_first_rows(settings)
    if images.has_images(settings, rows.has_images):
        images.train_all_parts(settings, draft)
        images.read_rows_leniently(settings, rows)
    elif rows.is_partial and not settings.keys() & {"use_images", images.TOWER, images.PROJECTOR}:
        draft.notes.append("If the data has images, add --use_images, so that the vision tower trains as in TRL.")


def _finish_supervised(settings: Settings, draft: Draft) -> None:
    learns_only_answers = draft.is_on("assistant_only_loss") or is_on(settings.get("mask_history"))
    if not learns_only_answers:
        learns_prompts = "completion_only_loss" in draft.given and not draft.is_on("completion_only_loss")
        settings.setdefault("train_on_prompt", learns_prompts or "messages")
    if "router_aux_loss_coef" not in settings:
        draft.notes.append(
            "For a mixture of experts, TRL adds the routers' loss. Here that takes router_aux_loss_coef."
        )


_SAME = "lora_alpha lora_dropout use_rslora use_dora packing dataset_num_proc eos_token router_aux_loss_coef"

RULES = (
    trainer.RULES
    | trl_objectives.RULES
    | {name: to(name) for name in _SAME.split()}
    | table(
        ("model_name_or_path", to("model")),
        ("use_peft", switch(train_type="lora")),
        ("lora_r", to("lora_rank")),
        ("lora_target_modules lora_target_parameters", adds_to("target_modules")),
        ("lora_modules_to_save", adds_to("modules_to_save")),
        ("load_in_4bit", switch(quant_bits=4)),
        ("load_in_8bit", switch(quant_bits=8)),
        ("dataset_name", Rule(_dataset_name, "dataset")),
        ("datasets", Rule(_datasets, "dataset")),
        ("test_split_size", trainer.HELD_OUT),
        ("dataset_text_field", Rule(_text_field, "columns")),
        ("max_length max_seq_length", to("max_length")),
        (
            "truncation_mode",
            choice(
                "truncation_strategy",
                "it takes keep_start or keep_end",
                keep_start={},
                keep_end={"truncation_strategy": "left"},
            ),
        ),
        ("chat_template_path", Rule(_template_file, "chat_template")),
        ("num_processes", to("num_workers")),
        ("accelerate_config", Rule(_accelerate_config, "strategy")),
        (
            "dataset_config dataset_train_split dataset_test_split assistant_only_loss completion_only_loss",
            READ_ELSEWHERE,
        ),
        (
            "dtype torch_dtype",
            differs("master weights are float32, and bf16 or fp16 sets the precision", ("float32", "auto")),
        ),
        ("packing_strategy", differs("a step is filled with whole examples in their order", unless=())),
        ("use_bnb_nested_quant", differs(trainer.ONLY_NF4, unless=("true",))),
        ("bnb_4bit_quant_type", refused(trainer.ONLY_NF4, unless=("nf4",))),
        ("lora_task_type", refused(trainer.ONLY_CAUSAL, unless=("causal_lm",))),
        ("model_init_kwargs", refused("rayft loads the model as its files describe it")),
        ("attn_implementation activation_offloading bnb_4bit_quant_storage ignore_bias_buffers", SPEED),
        ("padding_free pad_token padding_value pad_to_multiple_of eval_packing", no_effect("nothing is padded")),
        ("dataset_streaming streaming dataset_kwargs shuffle_dataset", LOADING),
        ("env", no_effect("rayft sets no variables. Export them in the shell")),
    )
)

TRL = Tool(
    title="TRL",
    rules=RULES,
    model_key="model_name_or_path",
    defaults=trainer.DEFAULTS
    | {
        "train_type": "full",
        "learning_rate": 2e-5,
        "max_length": 1024,
        "truncation_strategy": "right",
        "raw_completions": True,
    },
    objective_of=trl_objectives.objective_of,
    objective_defaults=trl_objectives.DEFAULTS,
    finish=_finish,
    own_flags=("torch_dtype", "label_smoothing"),
)
