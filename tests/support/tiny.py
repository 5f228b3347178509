"""Tiny random models, a byte-level tokenizer and made-up rows."""

import json
import random
import textwrap

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 261,
    "hidden_size": 32,
    "intermediate_size": 46,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
MIXED_LAYERS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"use_sliding_window": True, **MIXED_LAYERS},
    "mistral": {"sliding_window": 16},
    "gemma2": {**MIXED_LAYERS, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": MIXED_LAYERS,
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 1, "intermediate_size": 48},
    "granite": {"logits_scaling": 4.0},
    "phi": {},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "gpt_oss": {**MIXED_LAYERS, **EXPERTS},
    "granitemoe": EXPERTS,
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 16},
    "llama4_text": {
        **EXPERTS,
        "intermediate_size_mlp": 48,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 16,
        "floor_scale": 16,
    },
    "deepseek_v3": {
        **EXPERTS,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "num_key_value_heads": 4,
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def tokenizer(template=CHATML):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template)


def config(family, **changes):
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 8, "patch_size": 4}
        text = config("gemma3_text", **changes).to_dict()
        return AutoConfig.for_model(family, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | changes)


def save_model(folder, family, template=CHATML, **changes):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config(family, **changes)).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def pairs(lengths, seed=0):
    """Rows whose prompts and answers have these numbers of characters, and so of tokens."""
    rng = random.Random(seed)
    return [
        {"question": "".join(rng.choices("abcdefgh", k=prompt)), "answer": "".join(rng.choices("stuvwxyz", k=answer))}
        for prompt, answer in lengths
    ]


def numbered(count, padding=0):
    return [{"question": f"row {number} " + "x" * (padding + number % 7), "answer": "ok"} for number in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


# Three steps of five examples, the last of them short and with fewer rows than three ranks.
UNEQUAL = pairs(
    [(3, 1), (90, 2), (2, 120), (5, 5), (40, 40), (1, 1), (1, 200), (7, 3), (60, 1), (9, 9), (4, 30), (2, 2)]
)


def add_remote_code(folder, statements):
    """Turns the Llama in `folder` into a model with code of its own, which runs `statements` as it is built."""
    code = f"""
import os
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
{textwrap.indent(statements, " " * 8)}
        super().__init__(config)
"""
    (folder / "code.py").write_text(code)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "code.OwnConfig", "AutoModelForCausalLM": "code.Own"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
