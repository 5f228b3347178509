"""LLaMA-Factory's keys and defaults, from its package `llamafactory.hparams`."""

from __future__ import annotations

from typing import Any

from rayft.recipes import llamafactory_images, llamafactory_objectives, own, trainer
from rayft.recipes.llamafactory_data import ignore_unnamed_columns, read_datasets
from rayft.recipes.rules import (
    Draft,
    Rule,
    Settings,
    Tool,
    adds_to,
    as_names,
    as_number,
    choice,
    differs,
    is_true,
    no_effect,
    refusal,
    refused,
    switch,
    table,
    to,
)
from rayft.recipes.trainer import LOADING, LOGGING, OF_REFUSED, SPEED


def _adapter(key: str, value: Any, draft: Draft) -> None:
    names = as_names(value)
    if len(names) != 1 or draft.is_on("create_new_adapter"):
        raise refusal(key, None, trainer.ONE_ADAPTER)
    folder = draft.given.get("adapter_folder")
    draft.set(key, adapter=f"{names[0]}/{folder}" if folder else names[0])


def _checkpointing(key: str, value: Any, draft: Draft) -> None:
    draft.fallbacks["gradient_checkpointing"] = not is_true(key, value)


def _finish(settings: Settings, draft: Draft) -> None:
    if trainer.has_new_adapter(settings):
        settings.setdefault("lora_alpha", 2 * int(as_number("lora_rank", settings.get("lora_rank", 8))))
        if any(map(draft.is_on, ("resize_vocab", "add_tokens", "add_special_tokens"))):
            settings.setdefault("modules_to_save", ["embed_tokens", "lm_head"])
    if draft.given.get("stage") == "pt":
        settings.setdefault("packing", True)
    counts_steps = "num_" in str(draft.given.get("lr_scheduler_kwargs"))
    if settings.get("lr_scheduler_type") == "warmup_stable_decay" and not counts_steps:
        after_warmup = 1 - as_number("warmup_ratio", settings.get("warmup_ratio", 0))
        settings.setdefault("decay_ratio", after_warmup * 2 / 3)
    ignore_unnamed_columns(settings, draft)
    trainer.leave_experts_out(settings)
    trainer.finish(settings, draft)
    llamafactory_objectives.finish(settings, draft)
    llamafactory_images.finish(settings, draft)


_SAME = """lora_rank lora_alpha lora_dropout loraplus_lr_ratio use_rslora use_dora max_samples train_on_prompt
    mask_history packing enable_thinking rope_scaling"""
_OTHER_METHOD = "rayft has no such way of training. It has lora and full, with adamw, adamw_8bit, adafactor or muon"

RULES = (
    trainer.RULES
    | llamafactory_objectives.RULES
    | llamafactory_images.RULES
    | {name: to(name) for name in _SAME.split()}
    | table(
        ("model_name_or_path", to("model")),
        ("adapter_name_or_path", Rule(_adapter, "adapter")),
        ("finetuning_type", trainer.TRAIN_TYPE),
        ("lora_target", own.RULES["lora_target"]),
        ("additional_target", adds_to("modules_to_save")),
        ("dataset", Rule(read_datasets, "dataset")),
        ("eval_dataset", Rule(read_datasets, "val_dataset")),
        ("val_size", trainer.HELD_OUT),
        ("cutoff_len", to("max_length")),
        ("default_system", to("system")),
        ("preprocessing_num_workers", to("dataset_num_proc")),
        ("neat_packing", switch(packing=True)),
        ("disable_shuffling", switch(shuffle=False)),
        ("add_tokens", adds_to("new_tokens")),
        ("add_special_tokens new_special_tokens", adds_to("new_special_tokens")),
        ("quantization_bit", to("quant_bits")),
        ("moe_aux_loss_coef", to("router_aux_loss_coef")),
        ("use_muon", switch(optim="muon")),
        ("disable_gradient_checkpointing", Rule(_checkpointing, "gradient_checkpointing")),
        ("early_stopping_steps", to("early_stopping_patience")),
        ("ray_num_workers", to("num_workers")),
        # Other rules read these.
        ("dataset_dir adapter_folder create_new_adapter resize_vocab", trainer.READ_ELSEWHERE),
        ("template tool_format", differs(trainer.OWN_TEMPLATE, unless=())),
        ("preserve_thinking", differs("the chat template decides what becomes of earlier reasoning")),
        ("pure_bf16", differs("master weights and optimizer state stay in float32")),
        ("init_special_tokens", differs("a new token starts as the mean of the others")),
        ("double_quantization", differs(trainer.ONLY_NF4, unless=("true",))),
        ("quantization_type", refused(trainer.ONLY_NF4, unless=("nf4",))),
        ("quantization_method", refused(trainer.ONLY_NF4, unless=("bnb", "bitsandbytes"))),
        (
            "mix_strategy",
            refused("an epoch has every row, unless --dataset_weights says otherwise", unless=("concat",)),
        ),
        ("interleave_probs", refused("give --dataset_weights, under which an epoch keeps its number of rows")),
        (
            "use_galore use_apollo use_badam use_adam_mini use_llama_pro mixture_of_depths shift_attn",
            refused(_OTHER_METHOD),
        ),
        ("pissa_init", refused(trainer.PLAIN_INITIALIZATION)),
        ("use_dft_loss use_asft_loss use_eaft_loss", refused(trainer.NO_SUCH_LOSS)),
        ("use_kt", no_effect("the planner decides where the weights are kept")),
        ("kt_use_lora_experts", refused(_OTHER_METHOD)),
        ("kt_weight_path", differs("the experts come from the model's own files, in 16 bits")),
        ("fp8", trainer.FP8),
        ("use_mca use_megatron_bridge use_hyper_parallel expert_model_parallel_size", trainer.LAUNCHING),
        ("tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size", trainer.MODEL_PARALLEL),
        ("hyper_parallel_cp_size", trainer.MODEL_PARALLEL),
        ("use_packed_sequences", to("packing")),
        (
            "mixed_precision",
            choice(
                "torch_dtype",
                "it takes bf16_mixed or fp16_mixed",
                bf16_mixed={"torch_dtype": "bfloat16"},
                fp16_mixed={"torch_dtype": "float16"},
            ),
        ),
        ("train_from_scratch", trainer.FROM_SCRATCH),
        (
            "split_special_tokens new_special_tokens_config",
            refused("special tokens are matched whole, and take no file"),
        ),
        (
            "galore_* apollo_* badam_* pissa_* oft_* module_dropout asft_alpha eaft_alpha freeze_*",
            OF_REFUSED,
        ),
        ("pref_* dpo_* kto_* simpo_* ppo_* ref_model* reward_model*", OF_REFUSED),
        ("sequence_parallel use_distributed_optimizer *_fusion overlap_* moe_* recompute_* megatron_* hyper_*", SPEED),
        ("loraplus_lr_embedding", no_effect("an adapter on the embeddings gets learning_rate")),
        ("flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels use_reentrant_gc upcast_*", SPEED),
        ("kt_* fp8_* low_cpu_mem_usage use_fast_tokenizer offload_folder quantization_device_map", SPEED),
        ("cache_dir overwrite_cache preprocessing_batch_size streaming buffer_size tokenized_path", LOADING),
        ("data_shared_file_system ignore_pad_token_for_loss", LOADING),
        ("ray_* resources_per_worker placement_strategy master_addr master_port", trainer.LAUNCHING),
        ("plot_loss print_param_status enable_torch_profiler profile*", LOGGING),
        ("compute_accuracy eval_on_each_dataset eval_num_beams", trainer.EVALUATING),
        (
            "max_length do_sample temperature top_p top_k num_beams *_penalty skip_special_tokens",
            no_effect("they are for generating"),
        ),
        ("infer_* vllm_* sglang_* use_kv_cache export_*", no_effect("they are for generating or exporting")),
        ("max_new_tokens", to("max_new_tokens")),
        ("*_hub_token", trainer.SECRET),
    )
)

LLAMA_FACTORY = Tool(
    title="LLaMA-Factory",
    rules=RULES,
    model_key="model_name_or_path",
    defaults=trainer.DEFAULTS | {"train_type": "lora", "max_length": 2048, "truncation_strategy": "proportional"},
    objective_of=llamafactory_objectives.objective_of,
    objective_key="stage",
    objective_defaults=llamafactory_objectives.DEFAULTS,
    finish=_finish,
    own_flags=("max_length",),
)
