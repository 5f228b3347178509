"""Tiny random models in the layouts of published MXFP4 and FP8 releases. It shares no code with rayft."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from support import tiny

# Not square, so that mixing up rows and columns shows.
BLOCK = [8, 16]
BLOCKWISE = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
LARGEST_FP8 = 448
# More than ten, so that the order of their names differs from the order of their numbers.
EXPERTS = 12
PROJECTION = re.compile(r"(?<!vision_tower\.transformer\.)layers\.\d+\..*proj\w*(?<!_bias)(\.weight)?$")


def fp8(name, weight, block=None, suffix="_scale_inv"):
    """With no `block`, the tensor has one scale."""
    if not block:
        scale = (weight.abs().max() / LARGEST_FP8).bfloat16()
        return {name: (weight / scale).to(torch.float8_e4m3fn), name + suffix: scale}
    if weight.ndim == 3:
        experts = [fp8(name, matrix, block, suffix) for matrix in weight]
        return {key: torch.stack([expert[key] for expert in experts]) for key in experts[0]}
    values = weight.float().clone()
    scales = []
    for band in values.split(block[0]):
        scales.append([])
        for tile in band.split(block[1], dim=1):
            scale = tile.abs().max().item() / LARGEST_FP8
            tile /= scale
            scales[-1].append(scale)
    return {name: values.to(torch.float8_e4m3fn), name + suffix: torch.tensor(scales)}


def blockwise(name, weight):
    return fp8(name, weight, BLOCK)


def per_tensor(name, weight):
    return fp8(name, weight) | {name.replace(".weight", ".activation_scale"): torch.tensor(0.5)}


def mxfp4(name, weight):
    """Random bytes, which use every code. Only the experts are quantized."""
    if weight.ndim != 3:
        return {name: weight}
    experts, inputs, outputs = weight.shape
    return {
        f"{name}_blocks": torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8),
    }


def fp4_experts(name, weight):
    """Packed 4-bit experts among FP8 layers, with the scales' names and dtype of DeepSeek-V4."""
    if ".experts." not in name:
        return blockwise(name, weight)
    rows, columns = weight.shape
    exponents = torch.randint(119, 123, (rows, columns // 32), dtype=torch.uint8)
    return {
        name: torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8),
        name.replace(".weight", ".scale"): exponents.view(torch.float8_e8m0fnu),
    }


def transposed_experts(name, weight):
    """Qwen3-VL stores each layer's experts as one tensor, with the inputs first."""
    if weight.ndim != 3:
        return blockwise(name, weight)
    return blockwise(name, weight.transpose(1, 2).contiguous())


def qwen3_moe(**changes):
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return tiny.config("qwen3_moe", **sizes | changes)


def gpt_oss(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 3, "num_experts_per_tok": 2}
    return tiny.config("gpt_oss", **sizes | changes)


def deepseek_v3():
    attention = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    experts = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    sizes = {"intermediate_size": 48, "moe_intermediate_size": 16, "num_key_value_heads": 4, "num_hidden_layers": 3}
    return tiny.config("deepseek_v3", first_k_dense_replace=1, **attention, **experts, **sizes)


def ministral3():
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    return AutoConfig.for_model("mistral3", text_config=tiny.config("ministral3").to_dict(), vision_config=vision)


def qwen3_vl_moe():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    text = tiny.config("qwen3_vl_moe_text", rope_parameters=rope, **experts).to_dict()
    return AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)


# The model, the stored form of a projection, and the quantization_config.
LAYOUTS = {
    "gpt_oss": (gpt_oss, mxfp4, {"quant_method": "mxfp4"}),
    "qwen3_moe": (qwen3_moe, blockwise, BLOCKWISE),
    "deepseek_v3": (deepseek_v3, blockwise, BLOCKWISE),
    "ministral3": (ministral3, per_tensor, PER_TENSOR),
    "qwen3_vl_moe": (qwen3_vl_moe, transposed_experts, BLOCKWISE),
    "fp4_experts": (qwen3_moe, fp4_experts, BLOCKWISE | {"expert_dtype": "fp4"}),
}


def loader(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def save(folder, config, quantize, quantization_config, dtype=torch.bfloat16):
    torch.manual_seed(0)
    loader(config).from_config(config, dtype=dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    tensors = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        tensors |= quantize(name, weight) if PROJECTION.search(name) else {name: weight}
    write_shards(folder, tensors)
    (folder / "model.safetensors").unlink()
    edit_config(folder, lambda settings: settings.update(quantization_config=quantization_config))
    return folder


def write_shards(folder, tensors):
    """In turns into two files, so that weights are apart from their scales, as some are in real releases."""
    files = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    weight_map = {name: files[number % 2] for number, name in enumerate(tensors)}
    for file in files:
        # Copies, since the tensors may be mapped from the file that is replaced.
        content = {name: tensor.clone() for name, tensor in tensors.items() if weight_map[name] == file}
        (folder / file).unlink(missing_ok=True)
        save_file(content, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def read_tensors(folder):
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def edit_config(folder, change):
    settings = json.loads((folder / "config.json").read_text())
    change(settings)
    (folder / "config.json").write_text(json.dumps(settings))


def dequantized_by_transformers(folder):
    config = AutoConfig.from_pretrained(folder)
    stored = getattr(config, "quantization_config", None) or config.text_config.quantization_config
    settings = Mxfp4Config if stored["quant_method"] == "mxfp4" else FineGrainedFP8Config
    return loader(config).from_pretrained(folder, quantization_config=settings(dequantize=True), use_kernels=False)


def save_dequantized(release, folder):
    """An ordinary model with the weights that transformers reads from `release`."""
    weights = dequantized_by_transformers(release).state_dict()
    config = AutoConfig.from_pretrained(release)
    del config.quantization_config
    model = loader(config).from_config(config)
    model.load_state_dict(weights)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
