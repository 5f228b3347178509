"""Tiny random vision-language models, in folders that look like their releases, and pictures of noise."""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    PreTrainedTokenizerFast,
    processing_utils,
)
from transformers.models.auto.processing_auto import processor_class_from_name
from transformers.video_processing_utils import VideoProcessorMixin

from support import tiny

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# As LLaVA-1.5's: no BOS, and a turn's images come before its text. The release writes no `</s>`.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role.upper() + ': ' }}{% endif %}"
    "{% for part in m.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{{ '</s>' if m.role == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
VOCAB_SIZE = 304
TEXT = tiny.SHAPE | {"vocab_size": VOCAB_SIZE}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.1}
VIT = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": TEXT["hidden_size"]}
# With a low base, each of the three axes turns enough that a wrong position shows.
QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
QWEN_IDS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
QWEN_TOKENS = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
# One token for each 8 x 8 pixels, and twelve at most.
QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 8 * 8, "longest_edge": 12 * 8 * 8},
}
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


@dataclass
class Family:
    end_of_turn: str
    # The tokenizer's special tokens: those with a name, and the others.
    named_tokens: dict
    other_tokens: list
    config: dict
    # The config's token ids, each given as its token.
    ids: dict
    processor: dict
    image_processor: dict
    video_processor: dict = field(default_factory=dict)
    adds_bos: bool = False


FAMILIES = {
    # Four tokens for each tile of 16 x 16 pixels. An image has two or four tiles, and one for the whole.
    "idefics3": Family(
        end_of_turn="<end_of_utterance>",
        named_tokens={"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"},
        other_tokens=["<image>", "<fake_token_around_image>", "<global-img>", *TILES],
        config={"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT | {"image_size": 16}},
        ids={"image_token_id": "<image>", "pad_token_id": "<|im_end|>"},
        processor={"processor_class": "Idefics3Processor", "image_seq_len": 4},
        image_processor={
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": True,
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
    ),
    "qwen2_5_vl": Family(
        end_of_turn="<|im_end|>",
        named_tokens=QWEN_TOKENS,
        other_tokens=["<|im_start|>", *QWEN_IDS.values()],
        config={
            "text_config": TEXT | {"rope_parameters": QWEN_ROPE},
            "vision_config": QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        },
        ids=QWEN_IDS,
        processor={"processor_class": "Qwen2_5_VLProcessor"},
        image_processor=QWEN_PIXELS,
    ),
    "qwen3_vl": Family(
        end_of_turn="<|im_end|>",
        named_tokens=QWEN_TOKENS,
        other_tokens=["<|im_start|>", *QWEN_IDS.values()],
        config={
            "text_config": TEXT | {"rope_parameters": QWEN_ROPE | {"mrope_interleaved": True}},
            "vision_config": QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
            "tie_word_embeddings": True,
        },
        ids=QWEN_IDS,
        processor={"processor_class": "Qwen3VLProcessor"},
        image_processor=QWEN_PIXELS | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        video_processor={"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 4},
    ),
    # Four tokens for each image.
    "gemma3": Family(
        end_of_turn="<end_of_turn>",
        named_tokens={
            "bos_token": "<bos>",
            "eos_token": "<eos>",
            "pad_token": "<pad>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        other_tokens=["<start_of_turn>", "<end_of_turn>"],
        config={
            "text_config": TEXT | tiny.MIXED_LAYERS | {"query_pre_attn_scalar": 8},
            "vision_config": VIT | {"image_size": 16, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        ids={
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        processor={"processor_class": "Gemma3Processor", "image_seq_length": 4},
        image_processor={"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        adds_bos=True,
    ),
    # Four tokens for each image, from the tower's last layer but one: the last is never used.
    "llava": Family(
        end_of_turn="</s>",
        named_tokens={"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "image_token": "<image>"},
        other_tokens=[],
        config={
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VIT | {"model_type": "clip_vision_model"},
            "image_seq_length": 4,
        },
        ids={"image_token_index": "<image>"},
        processor={
            "processor_class": "LlavaProcessor",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        image_processor={
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 8},
            "crop_size": {"height": 8, "width": 8},
        },
        adds_bos=True,
    ),
}


def tokenizer(named_tokens, other_tokens, adds_bos=False):
    """One token for each byte, and these special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*named_tokens.values(), *other_tokens])
    if adds_bos:
        bos = named_tokens["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named_tokens)


def chat_template(family):
    if family == "llava":
        return LLAVA_TEMPLATE
    name = "smolvlm" if family == "idefics3" else family
    return (TEMPLATES / f"{name}.jinja").read_text()


def save_vlm(folder, family, template=None, seed=0):
    folder = Path(folder)
    parts = FAMILIES[family]
    tokens = tokenizer(parts.named_tokens, parts.other_tokens, parts.adds_bos)
    tokens.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template or chat_template(family))
    _save_model(folder, family, tokens, seed)

    # Written by hand: without torchvision, transformers would save other names than a release has.
    files = {"preprocessor_config.json": parts.image_processor, "video_preprocessor_config.json": parts.video_processor}
    if len(parts.processor) > 1:
        files["processor_config.json"] = parts.processor
    for name, settings in files.items():
        if settings:
            (folder / name).write_text(json.dumps(settings | {"processor_class": parts.processor["processor_class"]}))
    return str(folder)


def _save_model(folder, family, tokens, seed):
    parts = FAMILIES[family]
    # A config keeps and changes the dictionaries that it is given.
    settings = json.loads(json.dumps(parts.config))
    settings |= {name: tokens.convert_tokens_to_ids(token) for name, token in parts.ids.items()}
    settings["text_config"] |= {
        name: getattr(tokens, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Gemma 3 starts this at zero, which would make all images equal.
            if name.endswith("mm_input_projection_weight"):
                weight.normal_(std=0.1)
    stops = {tokens.eos_token_id, tokens.convert_tokens_to_ids(parts.end_of_turn)}
    model.generation_config.eos_token_id = sorted(stops)
    model.save_pretrained(folder)


def load_processor(folder, **kwargs):
    """Video processors need torchvision, so a class that wants one gets an empty one."""
    files = [Path(folder) / name for name in ("processor_config.json", "preprocessor_config.json")]
    settings = json.loads(next(path for path in files if path.exists()).read_text())
    if "video_processor" in processor_class_from_name(settings["processor_class"]).get_attributes():
        kwargs["video_processor"] = VideoProcessorMixin()
    # The processor looks this class up by name, which fails without torchvision. Only here: rayft must cope alone.
    lookup = processing_utils.transformers_module
    with mock.patch.object(lookup, "VideoProcessorMixin", VideoProcessorMixin, create=True):
        return AutoProcessor.from_pretrained(folder, **kwargs)


def picture(seed, size=(16, 16)):
    """`size` is (width, height)."""
    width, height = size
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write_pictures(folder, sizes):
    """Writes picture number N with seed N. Returns the files' names."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    names = [f"{number}.png" for number in range(len(sizes))]
    for number, size in enumerate(sizes):
        picture(number, size).save(Path(folder) / names[number])
    return names
