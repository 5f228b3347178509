"""What a class's default processor and its tiny config leave open, or disagree about."""

from dataclasses import dataclass, field


@dataclass
class Repair:
    config: dict = field(default_factory=dict)
    processor: dict = field(default_factory=dict)
    image_processor: dict = field(default_factory=dict)
    named_tokens: dict = field(default_factory=dict)
    other_tokens: list = field(default_factory=list)
    # What the template writes for an image, if not the processor's `image_token`.
    placeholder: str = ""
    # What the template writes before all else.
    beginning: str = ""


# Releases of these types name the processor of a relative.
BORROWED = {
    "cosmos3_omni": "qwen3_vl",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "qwen3_vl_moe": "qwen3_vl",
}


def square(side):
    return {"height": side, "width": side}


def tower(**settings):
    return {"vision_config": settings}


CLIP = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
# Small, since the classes that cut an image into tiles would make thousands of tokens of it.
SMALL_CLIP = tower(image_size=56, patch_size=14) | {"vision_feature_layer": -1}
CLIP_PIXELS = {"size": {"shortest_edge": 56}, "crop_size": square(56)}
GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
LLAVA_NEXT = Repair(config=SMALL_CLIP | GRIDS, processor=CLIP, image_processor=CLIP_PIXELS | GRIDS)
DEEPSEEK_VL = {"config": tower(image_size=64), "processor": {"num_image_tokens": 16}}
INTERNVL = {"processor": {"image_seq_length": 16}, "image_processor": {"size": square(112)}}
QWEN_IMAGE = "<|vision_start|><image_token><|vision_end|>"
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>"]
QWEN3 = Repair(config=tower(deepstack_visual_indexes=[0]), placeholder=QWEN_IMAGE)
REPAIRS = {
    "aria": Repair(
        config=tower(image_size=980, patch_size=28) | {"projector_patch_to_query_dict": {1225: 256}},
        placeholder="<fim_prefix><image_token><fim_suffix>",
    ),
    "aya_vision": Repair(
        config=tower(image_size=56, patch_size=14), processor={"img_size": 56}, image_processor={"size": square(56)}
    ),
    "cohere_compass": Repair(named_tokens={"image_token": "<|IMAGE_PAD|>", "video_token": "<|VIDEO_PAD|>"}),
    "cosmos3_omni": QWEN3,
    "deepseek_ocr2": Repair(
        config=tower(encoder_config={"hidden_size": 896}, sam_config={"hidden_size": 32, "mlp_dim": 32})
    ),
    "deepseek_vl": Repair(**DEEPSEEK_VL, image_processor={"size": square(64)}),
    "deepseek_vl_hybrid": Repair(
        config=tower(image_size=64) | {"high_res_vision_config": {"image_size": 256}},
        processor={"num_image_tokens": 16},
        image_processor={"size": square(64), "high_res_size": square(256)},
    ),
    "dots3_note": Repair(image_processor={"temporal_patch_size": 1}),
    "emu3": Repair(
        config={
            "vq_config": {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "hidden_size": 32}
        },
        image_processor={"min_pixels": 32 * 32, "max_pixels": 32 * 32},
    ),
    "fuyu": Repair(other_tokens=["|SPEAKER|", "|NEWLINE|"]),
    "gemma3": Repair(config={"mm_tokens_per_image": 49}, processor={"image_seq_length": 49}),
    "gemma4": Repair(
        config=tower(
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=2,
            head_dim=16,
        ),
        image_processor={"max_soft_tokens": 70},
    ),
    "granite4_vision": Repair(
        config=SMALL_CLIP | GRIDS | {"spatial_target_layers": [1]},
        processor=CLIP | {"downsample_rate": "1/2"},
        image_processor=CLIP_PIXELS | GRIDS,
    ),
    "hunyuan_vl": Repair(placeholder="<image_start_token><image_token><image_end_token>"),
    # With the tiny window, the answer would not see the image.
    "idefics2": Repair(config={"text_config": {"sliding_window": None}}),
    "idefics3": Repair(
        config=tower(image_size=56, patch_size=14),
        processor={"image_seq_len": 4},
        image_processor={"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}},
    ),
    "internvl": Repair(**INTERNVL, config=tower(image_size=[112, 112])),
    "janus": Repair(config={"vq_config": {"base_channels": 32, "projection_dim": 32, "image_token_embed_dim": 32}}),
    "llava": Repair(config=SMALL_CLIP, processor=CLIP, image_processor=CLIP_PIXELS),
    "llava_next": LLAVA_NEXT,
    "llava_next_video": LLAVA_NEXT,
    "llava_onevision": Repair(
        config=SMALL_CLIP | GRIDS,
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        image_processor={"size": square(56)} | GRIDS,
    ),
    "llava_onevision1_5": Repair(image_processor={"temporal_patch_size": 1}),
    "mllama": Repair(
        beginning="{{ bos_token }}",
        config=tower(image_size=56, num_global_layers=1, intermediate_layers_indices=[0], vision_output_dim=320)
        | {"text_config": {"cross_attention_layers": [1]}},
        image_processor={"size": square(56)},
    ),
    "ovis2": Repair(
        config=tower(image_size=56, vocab_size=64, hidden_stride=1)
        | {"visual_indicator_token_ids": [380, 381, 382, 383, 384]},
        processor={"image_seq_length": 16},
        image_processor={"size": square(56)},
        placeholder="<image>",
    ),
    "ovis2_5": Repair(config=tower(vocab_size=64)),
    "paligemma": Repair(
        config=tower(projection_dim=512) | {"projection_dim": 512}, image_processor={"image_seq_length": 256}
    ),
    "qianfan_ocr": Repair(**INTERNVL, config=tower(image_size=[112, 112]), placeholder="<image>"),
    "qwen2_5_vl": Repair(placeholder=QWEN_IMAGE, other_tokens=QWEN_TOKENS),
    "qwen2_vl": Repair(config=tower(embed_dim=32, hidden_size=256), placeholder=QWEN_IMAGE, other_tokens=QWEN_TOKENS),
    "qwen3_vl": QWEN3,
    "qwen3_vl_moe": QWEN3,
    "video_llava": Repair(config={"vision_feature_layer": -1}),
    "vipllava": Repair(
        config=tower(image_size=56) | {"vision_feature_layers": [-2, -1]}, processor=CLIP, image_processor=CLIP_PIXELS
    ),
    "video_llama_3": Repair(image_processor={"merge_size": 1}),
}
