"""Axolotl's keys and defaults, from its package `axolotl.utils.schemas`."""

from __future__ import annotations

from typing import Any

from rayft.recipes import axolotl_images, axolotl_objectives, trainer
from rayft.recipes.axolotl_data import read_datasets
from rayft.recipes.rules import (
    Draft,
    Rule,
    Settings,
    Tool,
    adds_to,
    as_list,
    as_mapping,
    as_number,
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
from rayft.recipes.trainer import EVALUATING, LAUNCHING, LOADING, LOGGING, OF_REFUSED, OTHER_TRACKER, SAVING, SPEED

# They change speed or logging, and not what is learned.
_HARMLESS_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "expert_parallel", "swanlab")


def _adapter(key: str, value: Any, draft: Draft) -> None:
    """In rayft, this setting names an adapter to continue."""
    if not is_on(value):
        return
    if str(value).lower() in ("llama-adapter", "mora"):
        raise refusal(key, value, trainer.ONLY_LORA)
    draft.fallbacks["train_type"] = "lora"
    if str(value).lower() not in ("lora", "qlora"):
        draft.set(key, adapter=value)


def _special_tokens(key: str, value: Any, draft: Draft) -> None:
    tokens = as_mapping(key, value)
    if "eos_token" in tokens:
        draft.set(key, eos_token=tokens.pop("eos_token"))
    if "additional_special_tokens" in tokens:
        draft.extend(key, "new_special_tokens", as_list(tokens.pop("additional_special_tokens")))
    if tokens.pop("pad_token", None):
        draft.unused["nothing is padded"].append(f"{key}: pad_token")
    if tokens:
        draft.differs(key, f"{', '.join(tokens)} stay the tokenizer's own")


def _tokens(key: str, value: Any, draft: Draft) -> None:
    if isinstance(value, dict):
        raise refusal(key, None, "it takes a list. Tokens with a role go under special_tokens")
    draft.extend(key, "new_tokens", as_list(value))


def _plugins(key: str, value: Any, draft: Draft) -> None:
    for plugin in map(str, as_list(value)):
        if not plugin.startswith(tuple(f"axolotl.integrations.{name}." for name in _HARMLESS_PLUGINS)):
            raise refusal(key, plugin, "it changes what is trained, and rayft runs no plugins")
    SPEED.apply(key, value, draft)


def _unfrozen(key: str, value: Any, draft: Draft) -> None:
    patterns = {str(pattern).lstrip("^").removesuffix(".*") for pattern in as_list(value)}
    if "model.language_model" not in patterns or patterns - {"model.language_model", "lm_head", "embed_tokens"}:
        raise refusal(key, None, trainer.NO_FREEZING)
    draft.unused["rayft trains only the language model by default"].append(key)


def _chat_template_file(key: str, value: Any, draft: Draft) -> None:
    if "{" in str(value):
        raise refusal(key, None, "save the template in a file, and give that as --chat_template")
    draft.set(key, chat_template=value)


def _model_config(key: str, value: Any, draft: Draft) -> None:
    changes = as_mapping(key, value)
    if "rope_scaling" in changes:
        draft.set(key, rope_scaling=changes.pop("rope_scaling"))
    if is_on(changes.pop("output_router_logits", None)):
        draft.differs(key, "the load-balancing loss is off, unless --router_aux_loss_coef gives its weight")
    if changes:
        raise refusal(key, None, f"rayft does not change {', '.join(changes)} in a model's config")


def _targets(key: str, value: Any, draft: Draft) -> None:
    if key == "lora_target_linear":
        value = ["all-linear"] if is_on(value) else []
    if value:
        draft.extend(key, "target_modules", as_list(value))
    if key == "lora_target_parameters":
        draft.fallbacks["adapt_experts"] = "all"


def _float16(key: str, value: Any, draft: Draft) -> None:
    if is_on(value) and not is_on(draft.given.get("bf16", "auto")):
        draft.set(key, torch_dtype="float16")
    else:
        draft.unused["bf16 comes first"].append(key)


def _hub(key: str, value: Any, draft: Draft) -> None:
    draft.set(key, hub_model_id=value)
    draft.fallbacks["push_to_hub"] = True


def _tracker(name: str) -> Rule:
    return Rule(lambda key, value, draft: draft.extend(key, "report_to", [name] if is_on(value) else []), "report_to")


def _wandb_project(key: str, value: Any, draft: Draft) -> None:
    if draft.given.get("wandb_mode") != "disabled":
        _tracker("wandb").apply(key, value, draft)
    draft.differs(key, "the project is that of WANDB_PROJECT")


def _finish(settings: Settings, draft: Draft) -> None:
    if trainer.has_new_adapter(settings):
        settings.setdefault("target_modules", ["peft-default"])
    if "warmup_steps" in settings:
        settings["warmup_ratio"] = 0.0
    if "batch_size" in draft.given and "gradient_accumulation_steps" not in draft.given:
        per_device = as_number("micro_batch_size", settings.get("per_device_train_batch_size") or 1)
        if "global_batch_size" not in settings:
            batch_size = as_number("batch_size", draft.given["batch_size"])
            settings["gradient_accumulation_steps"] = int(batch_size // max(1, per_device))
    if as_number("val_set_size", settings.get("split_dataset_ratio", 0)) == 0:
        settings.pop("split_dataset_ratio", None)
    trainer.leave_experts_out(settings)
    trainer.finish(settings, draft)
    axolotl_objectives.finish(settings, draft)
    axolotl_images.finish(settings, draft)


_SAME = """lora_alpha lora_dropout loraplus_lr_ratio dataset_num_proc chat_template_kwargs early_stopping_patience
    rope_scaling"""
_OTHER_METHOD = "rayft has no such way of training. It has plain lora, with rsLoRA or DoRA, and full"

RULES = (
    trainer.RULES
    | axolotl_objectives.RULES
    | axolotl_images.RULES
    | {name: to(name) for name in _SAME.split()}
    | table(
        ("base_model", to("model")),
        ("revision_of_model", to("model_revision")),
        ("model_config overrides_of_model_config", Rule(_model_config)),
        ("adapter", Rule(_adapter)),
        ("lora_model_dir", to("adapter")),
        ("lora_r", to("lora_rank")),
        ("lora_target_modules lora_target_linear lora_target_parameters", Rule(_targets, "target_modules")),
        ("lora_modules_to_save", adds_to("modules_to_save")),
        ("peft_use_dora", to("use_dora")),
        ("peft_use_rslora", to("use_rslora")),
        ("load_in_4bit", switch(quant_bits=4)),
        ("load_in_8bit", switch(quant_bits=8)),
        ("datasets pretraining_dataset", Rule(read_datasets, "dataset")),
        ("test_datasets", Rule(read_datasets, "val_dataset")),
        ("val_set_size", trainer.HELD_OUT),
        ("sequence_len", to("max_length")),
        (
            "excess_length_strategy",
            choice(
                "truncation_strategy",
                "it takes drop, truncate or raise",
                drop={},
                truncate={"truncation_strategy": "right"},
                **{"raise": {"strict": True}},
            ),
        ),
        ("sample_packing", to("packing")),
        ("train_on_inputs", to("train_on_prompt")),
        ("curriculum_sampling", switch(shuffle=False)),
        ("default_system_message", to("system")),
        ("chat_template_jinja", Rule(_chat_template_file, "chat_template")),
        ("special_tokens", Rule(_special_tokens)),
        ("tokens", Rule(_tokens, "new_tokens")),
        ("micro_batch_size", to("per_device_train_batch_size")),
        ("num_epochs", to("num_train_epochs")),
        ("optimizer", trainer.RULES["optim"]),
        ("lr_scheduler", trainer.RULES["lr_scheduler_type"]),
        ("cosine_min_lr_ratio", to("min_lr_ratio")),
        ("gradient_checkpointing", to("gradient_checkpointing", is_on)),
        ("bfloat16", switch(torch_dtype="bfloat16")),
        ("float16", Rule(_float16, "torch_dtype")),
        ("float32", switch(torch_dtype="float32")),
        ("context_parallel_size sequence_parallel_degree tensor_parallel_size", trainer.MODEL_PARALLEL),
        ("ray_num_workers", to("num_workers")),
        ("hub_model_id", Rule(_hub, "hub_model_id")),
        ("wandb_name mlflow_run_name", to("run_name")),
        ("wandb_project", Rule(_wandb_project, "report_to")),
        ("use_wandb", _tracker("wandb")),
        ("use_mlflow", _tracker("mlflow")),
        ("use_tensorboard", _tracker("tensorboard")),
        ("plugins", Rule(_plugins)),
        ("unfrozen_parameters", Rule(_unfrozen)),
        ("batch_size", trainer.READ_ELSEWHERE),
        ("chat_template", differs(trainer.OWN_TEMPLATE, unless=("tokenizer_default", "jinja"))),
        ("quantize_moe_experts", differs("routed experts stay in 16 bits")),
        ("bnb_config_kwargs", differs(trainer.ONLY_NF4)),
        ("resize_token_embeddings_to_32x", differs("the embeddings grow only by the new tokens")),
        ("fix_untrained_tokens", differs("rayft warns of them, and trains them with --train_special_tokens")),
        ("dataset_exact_deduplication", differs("repeated rows stay, and `rayft inspect` counts them")),
        ("shuffle_merged_datasets shuffle_before_merging_datasets", no_effect("all rows are shuffled in each epoch")),
        ("loss_watchdog_*", no_effect("a run stops only at a loss that is not finite")),
        (
            "qat quantization use_onebitllms llmcompressor nvfp4_merge_aware",
            refused("rayft has no quantization-aware or sparse training"),
        ),
        ("gptq", refused("rayft does not read GPTQ weights. Use the original model with load_in_4bit")),
        ("relora lisa_n_layers peft peft_layer_replication use_pose scaling_softmax", refused(_OTHER_METHOD)),
        ("peft_init_lora_weights", refused(trainer.PLAIN_INITIALIZATION, unless=("true",))),
        ("lora_rank_pattern lora_alpha_pattern", refused("a new adapter has one rank and one alpha")),
        ("peft_layers_to_transform", refused("give a regular expression for the layers as --target_modules")),
        ("peft_trainable_token_indices", refused("new tokens are trained, and --train_special_tokens adds the chat's")),
        ("use_eaft", refused(trainer.NO_SUCH_LOSS)),
        ("reinit_weights", trainer.FROM_SCRATCH),
        ("cosine_constant_lr_ratio jagged_restart_steps", refused("rayft has no such schedule")),
        ("embedding_lr embedding_lr_scale lr_groups", refused("all weights have one learning rate, but for LoRA+")),
        ("fp8", trainer.FP8),
        ("lr_quadratic_warmup", differs("the warm-up is linear")),
        ("min_sample_len", refused("rayft drops no row for being short", unless=("0", "1", "2"))),
        ("tokenizer_config base_model_config", refused("the tokenizer and the config are the model's own")),
        ("added_tokens_overrides shrink_embeddings", refused("rayft adds tokens, and changes none")),
        ("trainer_cls", trainer.NO_CODE),
        ("strict", no_effect("an unknown key is always an error")),
        ("eot_tokens", no_effect("the end of a turn is found from the chat template")),
        (
            "model_type tokenizer_* cls_model_config is_*_derived_model model_quantization_config*",
            trainer.FROM_THE_FILES,
        ),
        ("lora_fan_in_fan_out llama4_linearized_experts base_model_ignore_patterns", trainer.FROM_THE_FILES),
        ("loraplus_lr_embedding", no_effect("an adapter on the embeddings gets learning_rate")),
        (
            "adam_eps eta_min max_packed_sequence_len full_finetune",
            no_effect("Axolotl does not train differently for it either"),
        ),
        (
            "relora_* jagged_* lisa_* eaft_* fp8_* gptq_* dion_* qgalore_* pose_* dpo_* kto_* vllm",
            OF_REFUSED,
        ),
        ("attn_implementation *_attention flash_* flex_* *_kernel *_kernels liger_* *cross_entropy* tiled_mlp*", SPEED),
        ("experts_implementation use_scattermoe use_sonicmoe gemma4_* dsv4_* sdpa_varlen deepcompile gc_*", SPEED),
        ("activation_offloading layer_offloading selective_checkpointing low_cpu_mem_usage experimental_*", SPEED),
        (
            "lora_on_cpu qlora_sharded_model_loading embeddings_skip_upcast peft_autocast_adapter_dtype fp32_norm*",
            SPEED,
        ),
        (
            "pad_to_* eval_sample_packing sample_packing_* *multipack* batch_flattening",
            no_effect("nothing is padded, and examples never see each other"),
        ),
        ("dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset streaming", LOADING),
        (
            "ddp device device_map max_memory gpu_memory_limit dp_* expert_parallel_* heads_k_stride ring_attn_func",
            LAUNCHING,
        ),
        ("use_ray ray_run_name resources_per_worker", LAUNCHING),
        ("evals_per_epoch eval_batch_size eval_sequence_len eval_table_size eval_max_new_tokens", EVALUATING),
        (
            "do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_* generate_samples num_generation_samples",
            EVALUATING,
        ),
        ("saves_per_epoch save_first_step auto_resume_from_checkpoints dynamic_checkpoint merge_*", SAVING),
        ("wandb_* mlflow_* hf_mlflow_log_artifacts use_comet comet_* use_trackio *otel_* gradio_*", OTHER_TRACKER),
        ("profiler_*", LOGGING),
        ("hf_use_auth_token", trainer.SECRET),
    )
)

AXOLOTL = Tool(
    title="Axolotl",
    rules=RULES,
    model_key="base_model",
    defaults={
        "train_type": "full",
        "max_length": 512,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "output_dir": "model-out",
    },
    objective_of=axolotl_objectives.objective_of,
    objective_key="rl",
    objective_defaults=axolotl_objectives.DEFAULTS,
    finish=_finish,
    own_flags=("strict", "chat_template"),
)
