"""A tiny random model of any causal or image-text-to-text class in transformers."""

import copy
import re

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from rayft.model.small_copy import shrink, small_settings, soften_attention
from support import tiny

VOCAB_SIZE = 272
DEPTH = r"num_hidden_layers|num_layers|n_layers?|depth|layers|num_blocks"
ROPE = {"rope_type": "default", "rope_theta": 1e4}
FOUR_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
MAMBA_AND_ATTENTION = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
GLM_TEXT = {"text_config": {"rope_parameters": ROPE | {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}}}
COMPASS = {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [16, 24, 24]}}}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 270, "<|extra_200|>": 271}}
# What a class's default config leaves open, contradicts, or leaves out of its published models.
REPAIRS = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "chameleon": IMAGE_TOKENS,
    "cohere_compass": {"text_config": COMPASS},
    "cohere_compass_text": COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]} | FOUR_EXPERTS},
    "deepseek_v2": FOUR_EXPERTS,
    "dots1": FOUR_EXPERTS,
    "emu3": IMAGE_TOKENS,
    "gemma3n_text": SHARED_KEYS | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": SHARED_KEYS,
    "glm46v": GLM_TEXT,
    "glm4v": GLM_TEXT,
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "glmga": GLM_TEXT,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": MAMBA_AND_ATTENTION,
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4, "moe_topk": 2},
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": ROPE | {"mrope_section": [16] * 4}}},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER | {"indexer_compress_ratio": 2}},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "whisper": {"is_encoder_decoder": False},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
}
# With seed 0, two keys tie in its sparse attention, and rounding decides which one a token sees.
SEEDS = {"Kolibri1_1ForCausalLM": 1}


def all_classes():
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()})


def model_type_of(name):
    """A text-only class is published with its text config, where the mappings have one."""
    pairs = [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(), *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()]
    model_types = [model_type for model_type, class_name in pairs if class_name == name]
    own_type = getattr(transformers, name).config_class.model_type
    return own_type if own_type in model_types else model_types[0]


def published_config(name):
    """The class's default config, which is mostly that of a published model."""
    model_type = model_type_of(name)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(REPAIRS.get(model_type, {})))
    if not isinstance(config, getattr(transformers, name).config_class):
        config = config.get_text_config()
    config.architectures = [name]
    if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() and hasattr(config, "is_decoder"):
        # So an encoder such as BERT, or the decoder half of BART, is saved as a language model.
        config.is_decoder = True
        config.is_encoder_decoder = False
    return config


def tiny_config(name, shallow=True):
    return shrunk(published_config(name), shallow)


def shrunk(config, shallow=True, vocab_size=VOCAB_SIZE):
    text_config = config.get_text_config()
    # Such a config checks that its audio tokens are within the vocabulary.
    settings = small_settings(config, text_config.vocab_size if hasattr(config, "audio_token_offset") else vocab_size)
    if shallow and text_config is config:
        settings = _cut(settings, _enough_layers(settings))
    for part in config.sub_configs:
        if getattr(config, part, None) is text_config:
            settings[part] = _cut(settings[part], _enough_layers(settings[part])) if shallow else settings[part]
        elif settings.get(part):
            settings[part] = _small_tower(settings[part])
    return type(config).from_dict(_as_tested(settings))


def _depth(settings):
    return next((value for name, value in settings.items() if re.fullmatch(DEPTH, name) and type(value) is int), 0)


def _enough_layers(settings):
    """The fewest that have every kind of layer."""
    depth = _depth(settings)
    if settings.get("num_kv_shared_layers"):
        return depth
    lists = [value for value in settings.values() if isinstance(value, list) and len(value) == depth]
    kinds = [values for values in lists if len(set(map(str, values))) <= 3]
    firsts = [values.index(value) for values in kinds for value in values]
    dense = settings.get("first_k_dense_replace") or 0
    return min(depth, max([1, dense, settings.get("attn_layer_offset") or 0, *firsts]) + 1)


def _cut(settings, depth):
    whole = _depth(settings)
    cut = {}
    for name, value in settings.items():
        if re.fullmatch(DEPTH, name) and type(value) is int:
            value = min(value, depth)
        elif name == "per_layer_config" and value:
            value = {index: own for index, own in value.items() if int(index) < depth}
        elif _has_one_for_each_layer(name, value, whole) or (name == "depths" and "hidden_sizes" in settings and whole):
            value = value[:depth]
        elif name == "global_attn_indexes":
            value = [0]
        elif isinstance(value, list) and re.search("layer|idxs|indexes", name):
            value = [index for index in value if type(index) is not int or index < depth]
        cut[name] = value
    return cut


def _has_one_for_each_layer(name, value, depth):
    return isinstance(value, list) and len(value) == depth and re.search("layer|type|pattern|size|list", name)


def _small_tower(settings):
    linked = "(out|text)_hidden_size|adapter_out_dim|window|vocab"
    kept = {name: value for name, value in settings.items() if re.search(linked, name)}
    small = _cut(shrink(settings, VOCAB_SIZE), 1) | kept
    return {name: _small_tower(value) if name.endswith("_config") and value else value for name, value in small.items()}


def _as_tested(settings):
    """No dropout, and caps and scales that are far from having no effect."""
    tested = {}
    for name, value in settings.items():
        is_number = type(value) in (int, float)
        if isinstance(value, dict):
            value = _as_tested(value)
        elif is_number and re.search("dropout|pdrop|layerdrop|jitter", str(name)):
            value = 0 * value
        elif is_number and re.search("logits?_soft_?cap", str(name)):
            value = 2.0
        elif is_number and name in ("logit_scale", "logits_scaling", "lm_head_multiplier"):
            value = 1.5
        elif name == "rms_norm_eps" and "linear_num_value_heads" in settings:
            # Random linear attention gives outputs near zero, whose rounding a norm would blow up.
            value = 1e-3
        tested[name] = value
    return tested


def save_tiny(folder, name):
    """With few layers if the class allows it. Its weights are large enough that every layer matters."""
    model_class = getattr(transformers, name)
    torch.manual_seed(SEEDS.get(name, 0))
    try:
        model = build(model_class, tiny_config(name))
    except Exception:
        model = build(model_class, tiny_config(name, shallow=False))
    randomize(model)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def randomize(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(std=0.7 * max(weight.shape[-1], 1) ** -0.5)
            elif weight.is_floating_point():
                weight.mul_(torch.empty_like(weight).uniform_(0.9, 1.1))
        for module in model.modules():
            soften_attention(module)


def build(model_class, config):
    with torch.device("meta"):
        size = model_class(copy.deepcopy(config)).num_parameters()
    assert size < 400e6, f"{size:,} parameters"
    return model_class(config)
