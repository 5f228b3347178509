"""The published dimensions of real models."""

from transformers import AutoConfig

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_TIED = {"tie_word_embeddings": True}
_QWEN = {"vocab_size": 151936}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
_LATENT = {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "q_lora_rank": None}
_LATENT |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
SHAPES = {
    "0.5B": ("qwen2", (896, 4864, 24, 14, 2), _QWEN | _TIED),
    "3B": ("qwen2", (2048, 11008, 36, 16, 2), _QWEN | _TIED),
    "7B": ("qwen2", (3584, 18944, 28, 28, 4), {"vocab_size": 152064}),
    "32B": ("qwen3", (5120, 25600, 64, 64, 8), _QWEN | {"head_dim": 128}),
    "70B": ("llama", (8192, 28672, 80, 64, 8), {"vocab_size": 128256}),
    "Phi-4": ("phi3", (5120, 17920, 40, 40, 10), {"vocab_size": 100352}),
    "Gemma-3-1B": ("gemma3_text", (1152, 6912, 26, 4, 1), {"vocab_size": 262144, "sliding_window": 512}),
    "Gemma-3-4B": ("gemma3_text", (2560, 10240, 34, 8, 4), {"vocab_size": 262208, "sliding_window": 1024}),
    "Gemma-2-9B": ("gemma2", (3584, 14336, 42, 16, 8), {"vocab_size": 256000}),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), _QWEN | _EXPERTS),
    "Moonlight-16B-A3B": ("deepseek_v3", (2048, 11264, 27, 16, 16), {"vocab_size": 163840} | _LATENT),
    "Qwen3.5-9B": ("qwen3_5_text", (4096, 12288, 32, 16, 4), {"vocab_size": 248320}),
}


def config(name, **changes):
    family, sizes, rest = SHAPES[name]
    settings = dict(zip(_SIZES, sizes, strict=True), max_position_embeddings=32768) | rest
    return AutoConfig.for_model(family, **settings | changes)
